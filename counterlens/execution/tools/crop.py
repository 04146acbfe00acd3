"""Close-ups of a region, cut from the image at its full resolution."""

from dataclasses import replace

import numpy as np

from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput

MIN_CROP_PIXELS = 96
MIN_VISIBLE_PIXELS = 96  # an object that the model sees smaller than this has lost detail
MIN_RESOLUTION_GAIN = 1.5


def crop_image(image: ImageInput, box: Box, margin: float, edge: int) -> ImageInput:
    """Return `box` of `image` with `margin`, a fraction of the box's size, for a model to see at `edge` pixels."""
    sizes = np.array([box.width, box.height]) * (1 + 2 * margin)
    sizes = np.minimum(np.maximum(sizes, MIN_CROP_PIXELS / np.array(image.size)), 1)
    corner = np.clip(np.array(box.center) - sizes / 2, 0, 1 - sizes)
    region = Box(*corner, *(corner + sizes))
    return replace(ImageInput.from_pil(image.crop(region, edge)), edge=edge)


def has_hidden_detail(image: ImageInput, box: Box, edge: int) -> bool:
    """Return whether shrinking `image` to `edge` pixels leaves the object in `box` too small to judge."""
    width, height = image.size
    scale = edge / max(width, height)
    visible_pixels = max(box.width * width, box.height * height) * scale
    return scale < 1 / MIN_RESOLUTION_GAIN and visible_pixels < MIN_VISIBLE_PIXELS
