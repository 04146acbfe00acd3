"""JPEG thumbnails for HTML pages."""

import base64

from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB, MemoryCache

_thumbnail_cache: MemoryCache[bytes] = MemoryCache(32 * MIB)


def create_thumbnail(image: ImageInput, max_edge: int, region: Box | None = None) -> bytes:
    """Return a JPEG of `image`, or of its `region`, at most `max_edge` pixels on its longer side.

    A multi-page file gives its first page.
    It is encoded from the decoded pixels, so it is upright and has no metadata, whatever the source format.
    """
    cache_key = (image.digest, max_edge, region)
    thumbnail = _thumbnail_cache.get(cache_key)
    if thumbnail is None:
        page = image.split_pages()[0]
        pixels = page.crop(region, max_edge) if region else page.decode(max_edge)
        thumbnail = ImageInput.from_pil(pixels, lossless=False).data
        _thumbnail_cache.put(cache_key, thumbnail, len(thumbnail))
    return thumbnail


def encode_thumbnail(image: ImageInput, max_edge: int, region: Box | None = None) -> str:
    """Return the result of `create_thumbnail` as a data URL, for a self-contained page."""
    return f"data:image/jpeg;base64,{base64.b64encode(create_thumbnail(image, max_edge, region)).decode()}"
