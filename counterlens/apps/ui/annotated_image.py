"""Draw evidence boxes and their labels into an image file."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from counterlens.apps.ui.evidence import Annotation, Figure

_MAX_EDGE = 2048
_MIN_FONT_SIZE = 12
_FIGURE_GAP = 16


def encode_annotated_image(figures: Sequence[Figure], image_format: str = "PNG") -> bytes:
    """Return `figures` side by side with their annotations, encoded in the Pillow format `image_format`."""
    panels = [_draw_figure(figure) for figure in figures]
    width = sum(panel.width for panel in panels) + _FIGURE_GAP * (len(panels) - 1)
    canvas = Image.new("RGB", (width, max(panel.height for panel in panels)), "white")
    offset = 0
    for panel in panels:
        canvas.paste(panel, (offset, 0))
        offset += panel.width + _FIGURE_GAP
    buffer = io.BytesIO()
    canvas.save(buffer, image_format, quality=92)
    return buffer.getvalue()


def _draw_figure(figure: Figure) -> Image.Image:
    panel = figure.image.decode(_MAX_EDGE).copy()
    draw = ImageDraw.Draw(panel)
    font_size = max(_MIN_FONT_SIZE, max(panel.size) // 48)
    for annotation in figure.annotations:
        edges = annotation.box.to_pixels(panel.size)
        draw.rectangle(edges, outline=annotation.steps[0].color, width=max(2, font_size // 7))
    for annotation in figure.annotations:  # A second pass, so that no outline crosses a label.
        _draw_label(draw, annotation, panel.size, font_size)
    return panel


def _draw_label(draw: ImageDraw.ImageDraw, annotation: Annotation, image_size: tuple[int, int], font_size: int) -> None:
    """Draw the label at the top-left corner of the box, shifted as needed to stay inside the image."""
    font = ImageFont.load_default(font_size)
    padding = font_size // 3
    width = draw.textlength(annotation.label, font) + 2 * padding
    height = font_size + 2 * padding
    box_left, box_top, _, _ = annotation.box.to_pixels(image_size)
    left, top = (box_left - width, box_top) if annotation.has_side_label else (box_left, box_top - height)
    left = max(0, min(left, image_size[0] - width))
    top = max(0, top)
    draw.rectangle((left, top, left + width, top + height), fill=annotation.steps[0].color)
    draw.text((left + padding, top + height / 2), annotation.label, fill="black", font=font, anchor="lm")
