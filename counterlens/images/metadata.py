"""Removes location and other metadata from an image file without changing its decoded pixels."""

import io
import re
from dataclasses import replace

from PIL import ExifTags, Image, TiffImagePlugin

from counterlens.images.loading import JPEG_MIME_TYPES, PDF_MIME_TYPE, ImageInput, run_pixel_task
from counterlens.images.raster import get_orientation, open_raster_file

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # excludes stuffed bytes, restart markers and padding
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_APP1_MARKER = b"\xff\xe1"
_METADATA_MARKER_CODES = {*range(0xE0, 0xF0), 0xFE}  # APP0 to APP15, and comments
_COLOR_SEGMENT_PREFIXES = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")
_EMBEDDED_EXIF_SEGMENT = re.compile(rb"\xff\xe1(..)Exif\0\0", re.DOTALL)


def strip_metadata(image: ImageInput) -> bytes:
    """Return a file with the pages of the file of `image`, without EXIF, XMP, IPTC, comments or embedded media."""
    if image.mime_type == PDF_MIME_TYPE:
        return _blank_pdf_metadata(image.data)
    if image.mime_type in JPEG_MIME_TYPES:
        return _strip_jpeg_segments(image.data)
    return run_pixel_task(lambda: _encode_pages(replace(image, page_index=None).split_pages()), image.size)


def _encode_pages(pages: list[ImageInput]) -> bytes:
    if len(pages) == 1:
        return ImageInput.from_pil(pages[0].decode()).data
    buffer = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(buffer) as writer:
        for page in pages:
            page.decode().copy().save(writer, "TIFF", compression="tiff_adobe_deflate")
            writer.newFrame()
    return buffer.getvalue()


def _strip_jpeg_segments(data: bytes) -> bytes:
    """Keep the compressed pixels, the color space and the orientation. Drop the rest, and all that follows the end."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = get_orientation(open_raster_file(io.BytesIO(data)))
    exif_payload = exif.tobytes()
    segments = [_START_OF_IMAGE, _APP1_MARKER, (len(exif_payload) + 2).to_bytes(2), exif_payload]
    offset = len(_START_OF_IMAGE)
    while marker := _JPEG_MARKER.search(data, offset):
        segments.append(data[offset : marker.start()])  # entropy-coded data, after a scan header
        if marker[0] == _END_OF_IMAGE:
            return b"".join([*segments, _END_OF_IMAGE])
        payload_offset = marker.end() + 2
        offset = marker.end() + int.from_bytes(data[marker.end() : payload_offset])
        if marker[0][1] not in _METADATA_MARKER_CODES or data.startswith(_COLOR_SEGMENT_PREFIXES, payload_offset):
            segments.append(data[marker.start() : offset])
    return b"".join([*segments, data[offset:]])


def _blank_pdf_metadata(data: bytes) -> bytes:
    """Overwrite the EXIF of embedded JPEGs, and XMP packets, in place, so that the file's offsets stay valid."""
    output = bytearray(data)
    for match in _EMBEDDED_EXIF_SEGMENT.finditer(data):
        start = match.end(1)
        end = min(match.start(1) + int.from_bytes(match[1]), len(data))
        output[start:end] = bytes(max(end - start, 0))
    start = data.find(b"<x:xmpmeta")
    while start >= 0 and (end := data.find(b"</x:xmpmeta>", start)) >= 0:
        end += len(b"</x:xmpmeta>")
        output[start:end] = b" " * (end - start)
        start = data.find(b"<x:xmpmeta", end)
    return bytes(output)
