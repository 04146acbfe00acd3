"""The operations that render a scene graph edit in the image, and the editor that needs no model."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from counterlens.images.colors import recolor_image
from counterlens.programs.scene_graph import Entity
from counterlens.synthesis.editing.canvas import Canvas, get_box, matches_annotated_color


@dataclass(frozen=True)
class Erase:
    """Remove `entity` and inpaint its region."""

    entity: Entity


@dataclass(frozen=True)
class Insert:
    """Add `entity` in its box. `cutout` is an RGBA instance of its class from some image."""

    entity: Entity
    cutout: Image.Image


@dataclass(frozen=True)
class Recolor:
    """Change the color of `entity` to `color`."""

    entity: Entity
    color: str


@dataclass(frozen=True)
class Mirror:
    """Flip the image horizontally."""


EditOperation = Erase | Insert | Recolor | Mirror


class ImageEditor(Protocol):
    """Renders edit operations."""

    def apply_operation(self, canvas: Canvas, operation: EditOperation, seed: int) -> Canvas | None:
        """Return `canvas` after `operation`, or None if it cannot be rendered. `seed` makes it reproducible."""


class PixelEditor:
    """An `ImageEditor` without weights: it inpaints by interpolation, pastes, recolors and mirrors."""

    def apply_operation(self, canvas: Canvas, operation: EditOperation, seed: int) -> Canvas | None:
        """Return `canvas` after `operation`, or None if it cannot be rendered. `seed` is unused."""
        match operation:
            case Erase(entity):
                return replace(
                    canvas, image=inpaint_region(canvas.image, dilate_mask(canvas.get_covering_mask(entity)))
                )
            case Insert(entity, cutout):
                left, top, right, bottom = get_box(entity).to_pixels(canvas.image.size)
                cutout = cutout.resize((right - left, bottom - top), Image.Resampling.LANCZOS)
                image = canvas.image.copy()
                image.paste(cutout, (left, top), cutout)
                return replace(canvas, image=image)
            case Recolor(entity, color):
                mask = canvas.get_mask(entity)
                if mask is None or not matches_annotated_color(canvas, entity, mask):
                    return None
                image = Image.composite(recolor_image(canvas.image, mask, color), canvas.image, blur_mask(mask, 1))
                return replace(canvas, image=image)
            case Mirror():
                masks = {entity_id: mask[:, ::-1] for entity_id, mask in canvas.masks.items()}
                return replace(canvas, image=ImageOps.mirror(canvas.image), masks=masks)


def blur_mask(mask: np.ndarray, radius: int) -> Image.Image:
    """Return the boolean `mask` as a grayscale image, box-blurred by `radius` pixels."""
    return Image.fromarray(np.ascontiguousarray(mask)).convert("L").filter(ImageFilter.BoxBlur(radius))


def dilate_mask(mask: np.ndarray) -> Image.Image:
    """Dilate `mask`. Annotated masks are tight, so erasing only the mask would leave the entity's border."""
    return blur_mask(mask, 6).point(lambda level: 255 * (level > 0))


def inpaint_region(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Inpaint `image` under `mask` by push-pull interpolation of the surrounding pixels."""
    masked_image = image.convert("RGBA")
    masked_image.putalpha(ImageOps.invert(mask))
    return Image.composite(_interpolate_transparent_pixels(masked_image), image, mask.filter(ImageFilter.BoxBlur(2)))


def _interpolate_transparent_pixels(image: Image.Image) -> Image.Image:
    if max(image.size) == 1:
        return image.convert("RGB")
    coarse_image = _interpolate_transparent_pixels(image.reduce(2)).resize(image.size, Image.Resampling.BILINEAR)
    alpha = image.getchannel("A").point(lambda level: min(255, 2 * level))
    return Image.composite(image.convert("RGB"), coarse_image, alpha)
