"""Renders PDF pages and reads their text layers, one page at a time."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any, NamedTuple

from PIL import Image

from counterlens.errors import InputError
from counterlens.images.boxes import Box

RENDER_DPI = 200
MAX_RENDERED_PIXELS = 12_000_000  # a page of A2 size or more is rendered at a lower resolution
MAX_RENDERED_EDGE = 16_000
_POINTS_PER_INCH = 72

_pdfium_lock = threading.Lock()  # PDFium is not thread-safe, even across documents


class TextLine(NamedTuple):
    """A run of `text` on one line of a page, with its `box` on the rendered page."""

    text: str
    box: Box


def is_pdf(stream: IO[bytes]) -> bool:
    """Return whether `stream` has a PDF header, which may follow up to 1 kB of other bytes."""
    stream.seek(0)
    return b"%PDF-" in stream.read(1024)


def read_page_sizes(stream: IO[bytes], max_count: int) -> list[tuple[int, int]]:
    """Return the rendered size, in pixels, of each of the first `max_count` pages in `stream`."""
    with _open_document(stream) as document:
        page_sizes = [document.get_page_size(index) for index in range(min(len(document), max_count))]
    return [_compute_rendered_size(width, height) for width, height in page_sizes]


def render_page(stream: IO[bytes], page_index: int) -> Image.Image:
    """Render the page `page_index` in `stream` as RGB, with its annotations and form values."""
    with _open_document(stream) as document:
        document.init_forms()
        page = document[page_index]
        with closing(page.render(_compute_scale(*page.get_size()))) as bitmap:
            return bitmap.to_pil().convert("RGB")


def extract_text_lines(stream: IO[bytes], page_index: int) -> list[TextLine]:
    """Return the text layer of the page `page_index` in `stream`, in content order. A scan usually has none."""
    import pypdfium2

    lines = []
    with _open_document(stream) as document:
        page = document[page_index]
        size = _compute_rendered_size(*page.get_size())
        converter = pypdfium2.PdfPosConv(page, (0, 0, *size, 0))  # applies the page's rotation and crop box
        text_page = page.get_textpage()
        for index in range(text_page.count_rects()):
            left, bottom, right, top = text_page.get_rect(index)
            text = " ".join(text_page.get_text_bounded(left, bottom, right, top).split())
            x0, y0 = converter.to_bitmap(left, top)
            x1, y1 = converter.to_bitmap(right, bottom)
            box = Box.from_pixels(min(x0, x1), min(y0, y1), abs(x1 - x0), abs(y1 - y0), size)
            if text and box.area > 0:  # text outside the crop box has an empty box
                lines.append(TextLine(text, box))
    return lines


@contextmanager
def _open_document(stream: IO[bytes]) -> Iterator[Any]:
    import pypdfium2  # its import initializes PDFium

    stream.seek(0)
    try:
        with _pdfium_lock, closing(pypdfium2.PdfDocument(stream)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise InputError("the PDF is password-protected; save a copy without the password") from error
        raise InputError("the PDF is cut off or damaged; copy the file again") from error


def _compute_scale(width: float, height: float) -> float:
    """Return the pixels per point for a page of `width` by `height` points."""
    max_area_scale = math.sqrt(MAX_RENDERED_PIXELS / (width * height))
    return min(RENDER_DPI / _POINTS_PER_INCH, max_area_scale, MAX_RENDERED_EDGE / max(width, height))


def _compute_rendered_size(width: float, height: float) -> tuple[int, int]:
    scale = _compute_scale(width, height)
    return math.ceil(width * scale), math.ceil(height * scale)
