"""`ImageInput`: an image file, or a page of one, that is decoded only when its pixels are needed."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import IO, NamedTuple

from PIL import Image, UnidentifiedImageError

from counterlens.errors import InputError
from counterlens.images import pdf, raster
from counterlens.images.boxes import Box
from counterlens.images.files import FileHandle, check_file_size, read_image_file
from counterlens.images.transforms import resize_to_fit
from counterlens.runtime.caches import MIB, MemoryCache
from counterlens.runtime.compute_thread import is_compute_thread
from counterlens.runtime.executors import ProcessLocalExecutor

MAX_PIXELS = 80_000_000
MAX_PAGES = 100
JPEG_MIME_TYPES = ("image/jpeg", "image/mpo")
PDF_MIME_TYPE = "application/pdf"
_LARGE_IMAGE_PIXELS = 2_000_000
_DECODED_CACHE_BYTES = 128 * MIB
_MIN_DECODED_ENTRY_BYTES = 4 * MIB  # small images are cheap to decode again, so few are kept


class _Header(NamedTuple):
    mime_type: str
    page_sizes: list[tuple[int, int]]
    page_frames: list[int]  # a raster file's frame number of each page


_headers: MemoryCache[_Header] = MemoryCache(4096)  # sizes are page counts
_decoded_images: MemoryCache[Image.Image] = MemoryCache(_DECODED_CACHE_BYTES)
_decode_executor = ProcessLocalExecutor(2, "counterlens-decode")


@dataclass(frozen=True)
class ImageInput:
    """An encoded image or document. Caches key it by `digest`, so most uses never decode it.

    Attributes:
        content: The bytes of the file, or a handle to it on disk.
        name: The name in error messages.
        edge: The longest edge, in pixels, at which a model receives the image. None is the model's default.
        persist_features: Whether the image recurs in later runs, so that its features are cached on disk.
        page_index: The page, from 0, if this is one page of a multi-page file.
        file_digest: The SHA-256 of the file, in hexadecimal. It is computed from `content` by default.
    """

    content: bytes | FileHandle = field(repr=False, compare=False)
    name: str = "image"
    edge: int | None = None
    persist_features: bool = False
    page_index: int | None = None
    file_digest: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        if not self.file_digest:
            content = self.content
            digest = content.digest if isinstance(content, FileHandle) else hashlib.sha256(content).hexdigest()
            object.__setattr__(self, "file_digest", digest)

    @classmethod
    def read(cls, source: ImageSource) -> ImageInput:
        """Read `source` into memory. It is a path, the bytes of a file, a PIL image or an `ImageInput`."""
        if isinstance(source, ImageInput):
            return source
        if isinstance(source, Image.Image):
            return run_pixel_task(lambda: cls.from_pil(_normalize_pil_image(source)), source.size)
        if isinstance(source, bytes):
            check_file_size(len(source), "image")
            return cls(source)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"an image is a path, bytes or a PIL image, not {type(source).__name__}")
        return cls(read_image_file(source), str(source))

    @classmethod
    def open(cls, source: ImageSource) -> ImageInput:
        """Like `read`, but if `source` is the path of a regular file, its bytes stay on disk."""
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113
            return cls(FileHandle.from_path(source), str(source))
        return cls.read(source)

    @classmethod
    def from_pil(cls, image: Image.Image, *, lossless: bool = True) -> ImageInput:
        """Encode `image` as PNG if `lossless`, else as JPEG."""
        buffer = io.BytesIO()
        if lossless:
            image.save(buffer, "PNG", compress_level=1)
        else:
            image.save(buffer, "JPEG", quality=92)
        return cls(buffer.getvalue())

    @property
    def data(self) -> bytes:
        """The bytes of the whole file, even for a page."""
        if isinstance(self.content, bytes):
            return self.content
        with self._open_stream() as stream:
            return stream.read()

    @property
    def digest(self) -> str:
        """Identifies the pixels: `file_digest`, or for a page a hash of it and `page_index`."""
        if self.page_index is None:
            return self.file_digest
        return hashlib.sha256(f"{self.file_digest} page {self.page_index}".encode()).hexdigest()

    @property
    def mime_type(self) -> str:
        """The media type of the file, detected from its content."""
        return self._get_header().mime_type

    @property
    def size(self) -> tuple[int, int]:
        """The upright width and height of the page, or of the first page, from the file's header."""
        return self._get_header().page_sizes[self.page_index or 0]

    @property
    def page_count(self) -> int:
        """The number of pages of a PDF or TIFF file. It is 1 for other formats, and for a page."""
        return len(self._get_header().page_sizes) if self.page_index is None else 1

    def validate(self) -> None:
        """Raise `InputError` if the file's header is invalid or exceeds a limit. No pixels are decoded."""
        self._get_header()

    def get_page(self, page_index: int) -> ImageInput:
        """Return the page `page_index`, from 0. A single page returns itself."""
        if not 0 <= page_index < self.page_count:
            raise InputError(f"{self.name}: has no page {page_index + 1}; its last page is {self.page_count}")
        if self.page_count == 1:
            return self
        return replace(self, name=f"{self.name}, page {page_index + 1}", page_index=page_index)

    def split_pages(self) -> list[ImageInput]:
        """Return every page. They share `content`, and none is decoded."""
        return [self.get_page(page_index) for page_index in range(self.page_count)]

    def decode(self, max_edge: int | None = None) -> Image.Image:
        """Return the pixels, upright and in 8-bit sRGB. The result is cached: copy it before modifying it.

        Args:
            max_edge: Downscale until the longest edge is at most this. A large JPEG then decodes several times faster.
        """
        self._check_single_page()
        if max_edge is not None and max_edge >= max(self.size):
            max_edge = None
        image = _decoded_images.get((self.digest, max_edge))
        return run_pixel_task(lambda: self._decode_and_cache(max_edge), self.size) if image is None else image

    def crop(self, box: Box, max_edge: int | None = None) -> Image.Image:
        """Return the pixels in `box`, downscaled until their longest edge is at most `max_edge`."""

        def crop_pixels() -> Image.Image:
            image = self.decode()
            region = image.crop(box.to_pixels(image.size))
            return resize_to_fit(region, max_edge) if max_edge else region

        return run_pixel_task(crop_pixels, self.size)

    def extract_text_lines(self) -> list[pdf.TextLine]:
        """Return the text layer of a PDF page. It is empty for a scan, and for any other format."""
        self._check_single_page()
        if self.mime_type != PDF_MIME_TYPE:
            return []
        with self._open_stream() as stream:
            return pdf.extract_text_lines(stream, self.page_index or 0)

    def _check_single_page(self) -> None:
        if self.page_count > 1:
            raise InputError(f"{self.name}: has {self.page_count} pages, and only one can be used here")

    def _decode_and_cache(self, max_edge: int | None) -> Image.Image:
        key = self.digest, max_edge
        image = _decoded_images.get(key)  # another caller may have decoded it while this one was queued
        if image is not None:
            return image
        if max_edge is None:
            image = self._decode_page(None)
        elif _is_large(self.size) and self.mime_type in JPEG_MIME_TYPES:
            image = resize_to_fit(self._decode_page(min_edge=max_edge), max_edge)
        else:
            image = resize_to_fit(self.decode(), max_edge)
        byte_count = max(4 * image.width * image.height, _MIN_DECODED_ENTRY_BYTES)
        _decoded_images.put(key, image, min(byte_count, _DECODED_CACHE_BYTES))  # the largest image evicts all others
        return image

    def _decode_page(self, min_edge: int | None) -> Image.Image:
        header = self._get_header()
        with self._open_stream() as stream:
            if header.mime_type == PDF_MIME_TYPE:
                return pdf.render_page(stream, self.page_index or 0)
            file = raster.open_raster_file(stream)
            file.seek(header.page_frames[self.page_index or 0])
            return raster.decode_frame(file, min_edge)

    def _get_header(self) -> _Header:
        # A thread's stripped copy of a file keeps the original's digest, but has a header of its own.
        key = self.file_digest, len(self.content) if isinstance(self.content, bytes) else None
        header = _headers.get(key)
        if header is None:
            with self._open_stream() as stream:
                header = _read_header(stream)
            _headers.put(key, header, len(header.page_sizes))
        return header

    @contextmanager
    def _open_stream(self) -> Iterator[IO[bytes]]:
        with _translate_errors(self.name):
            stream = io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open_stream()
            with stream:
                yield stream


ImageSource = str | os.PathLike[str] | bytes | Image.Image | ImageInput


def locate_page(pages: Sequence[ImageInput], index: int) -> tuple[int, int | None]:
    """Return the index of the file that `pages[index]` was split from, and its page number, from 1, if it has one."""
    page_index = pages[index].page_index
    file_index = 0
    for previous_page, page in pairwise(pages[: index + 1]):
        if page.file_digest != previous_page.file_digest or not page.page_index:
            file_index += 1
    return file_index, None if page_index is None else page_index + 1


def run_pixel_task[Result](function: Callable[[], Result], image_size: tuple[int, int]) -> Result:
    """Run `function`, which holds the pixels of an image of `image_size`. Only two large ones run at a time."""
    if _is_large(image_size) and not (_decode_executor.is_worker_thread or is_compute_thread()):
        return _decode_executor.submit(function).result()
    return function()


def _is_large(image_size: tuple[int, int]) -> bool:
    return image_size[0] * image_size[1] > _LARGE_IMAGE_PIXELS


def _read_header(stream: IO[bytes]) -> _Header:
    try:
        file = raster.open_raster_file(stream)
    except UnidentifiedImageError:
        if not pdf.is_pdf(stream):
            raise
        header = _Header(PDF_MIME_TYPE, pdf.read_page_sizes(stream, MAX_PAGES + 1), [])
    else:
        header = _Header(file.get_format_mimetype() or "", [], raster.find_page_frames(file, MAX_PAGES + 1))
        for frame in header.page_frames:
            file.seek(frame)
            _check_pixel_count(file)
            header.page_sizes.append(raster.get_upright_size(file))
    if len(header.page_sizes) > MAX_PAGES:
        raise InputError(f"over the limit of {MAX_PAGES} pages; split the file")
    return header


def _normalize_pil_image(image: Image.Image) -> Image.Image:
    with _translate_errors("image"):
        _check_pixel_count(image)
        if image.tell() == 0 and getattr(image, "is_animated", False) and len(raster.find_page_frames(image, 2)) > 1:
            raise InputError("a PIL image shows one page of this TIFF; pass its path or bytes, or image.copy()")
        return raster.decode_frame(image.copy())


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Convert the decoders' errors to an `InputError` that names the image."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{name}: over the limit of {MAX_PIXELS // 10**6} megapixels; save a smaller copy") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name}: not an image; use JPEG, PNG, WebP, HEIC, AVIF, GIF, TIFF, BMP or PDF") from error
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"{name}: the image is cut off or damaged; copy the file again") from error
