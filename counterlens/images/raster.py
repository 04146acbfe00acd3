"""Decodes raster image files to upright sRGB pixels."""

import math
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from counterlens.images.color_profiles import convert_to_srgb

# EPS and similar formats are excluded, because Pillow passes them to external programs.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM", "JPEG2000")
JPEG_FORMATS = ("JPEG", "MPO")  # Pillow names a JPEG that has a preview or a depth map MPO
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_THUMBNAIL_OR_MASK_FLAGS = 0b101  # in a TIFF frame's NewSubfileType


def open_raster_file(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Parse the header in `stream` without decoding it. HEIF is opened without registering a Pillow plugin."""
    try:
        return Image.open(stream, formats=PILLOW_FORMATS)
    except UnidentifiedImageError:
        stream.seek(0)
        if not pillow_heif.is_supported(stream.read(16)):
            raise
    stream.seek(0)
    return pillow_heif.HeifImageFile(stream)


def find_page_frames(file: Image.Image, max_count: int) -> list[int]:
    """Return the frame numbers of up to `max_count` pages of `file`. Only TIFF has more than one; animations do not."""
    initial_frame = file.tell()
    if file.format != "TIFF":
        return [initial_frame]
    frames: list[int] = []
    try:
        for frame in range(2 * max_count):  # each page may have a thumbnail
            file.seek(frame)
            if not file.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK_FLAGS:
                frames.append(frame)
    except EOFError:
        pass
    file.seek(initial_frame)
    return frames[:max_count] or [initial_frame]


def get_orientation(file: Image.Image) -> int:
    """Return the EXIF orientation in the header of `file`."""
    return Image.Image.getexif(file).get(ExifTags.Base.Orientation, 1)  # PNG's override would decode the pixels


def get_upright_size(file: Image.Image) -> tuple[int, int]:
    """Return the size of the current frame of `file` after its EXIF orientation is applied."""
    if file.format != "TIFF" and get_orientation(file) in _TRANSPOSED_ORIENTATIONS:  # Pillow orients TIFF itself
        return file.height, file.width
    return file.size


def decode_frame(file: Image.Image, min_edge: int | None = None) -> Image.Image:
    """Decode the current frame of `file`, which is consumed, to upright sRGB.

    Args:
        file: An open image. It is modified in place, which saves copies of its pixels.
        min_edge: A JPEG is decoded at the smallest DCT scale whose longest edge is at least this.
    """
    if min_edge and file.format in JPEG_FORMATS:
        scale = min_edge / max(file.size)
        file.draft(None, (math.ceil(file.width * scale), math.ceil(file.height * scale)))
    ImageOps.exif_transpose(file, in_place=True)
    image = convert_to_srgb(_convert_to_opaque_8_bit(file), file.info)
    if image is file:
        image = file._new(file.im)  # shares the pixels, but not the file's stream and metadata
    image.info.clear()
    return image


def _convert_to_opaque_8_bit(image: Image.Image) -> Image.Image:
    """Return `image` in the mode L, RGB or CMYK, whichever its color profile would describe."""
    if image.mode == "CMYK":
        return image
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these modes at 255
        pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white_level = 65535 if image.mode.startswith("I;16") else _infer_white_level(float(pixels.max()))
        image = Image.fromarray((pixels.clip(0) * (255 / white_level)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = _flatten_alpha(image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _infer_white_level(max_value: float) -> float:
    return next((white_level for white_level in (1, 255, 65535) if max_value <= white_level), max_value)


def _flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite `image` on white, or on black if its opaque pixels are nearly all white."""
    histogram = image.convert("L").histogram(mask=image.getchannel("A"))
    is_foreground_white = sum(histogram[:224]) < 0.02 * sum(histogram)
    background = Image.new("RGBA", image.size, "black" if is_foreground_white else "white")
    return Image.alpha_composite(background, image)
