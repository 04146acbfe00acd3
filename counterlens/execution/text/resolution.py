"""Chooses the resolution at which a model receives an image, or a close-up of its text."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from counterlens.decoders.base import LocalModel
from counterlens.execution.text.layout import merge_boxes
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput

LEGIBLE_LINE_HEIGHT = 16  # pixels
CLOSE_UP_MARGIN = 0.04
MAX_CLOSE_UP_SCALE = 2  # times the model's default edge


def select_image_edge(size: tuple[int, int], model: LocalModel) -> int:
    """Return the multiple of the default edge of `model` that is nearest to the longest of `size`, up to its limit."""
    multiple = max(1, math.floor(max(size) / model.default_image_edge + 0.5))
    return min(multiple * model.default_image_edge, model.max_image_edge)


def get_close_up_edge(model: LocalModel) -> int:
    """Return the largest edge at which `model` receives a close-up."""
    return min(MAX_CLOSE_UP_SCALE * model.default_image_edge, model.max_image_edge)


def compute_legible_edge(image: ImageInput, region: Box, line_boxes: Sequence[Box]) -> float:
    """Return the longest edge to which `region` of `image` can shrink while the text in `line_boxes` stays legible."""
    width, height = image.size
    line_height = max(statistics.median(box.height for box in line_boxes) * height, 1)
    return max(region.width * width, region.height * height) * LEGIBLE_LINE_HEIGHT / line_height


def crop_lines(image: ImageInput, line_boxes: Sequence[Box], model: LocalModel) -> ImageInput:
    """Return the region of `image` around `line_boxes`, with the smallest edge at which they are legible to `model`."""
    region = merge_boxes(line_boxes).expand(CLOSE_UP_MARGIN)
    is_legible = compute_legible_edge(image, region, line_boxes) <= model.default_image_edge
    edge = model.default_image_edge if is_legible else get_close_up_edge(model)
    return replace(ImageInput.from_pil(image.crop(region, edge)), edge=edge)
