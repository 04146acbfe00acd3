"""PDFs and multi-page TIFFs."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageColor, ImageOps, TiffImagePlugin

from counterlens.errors import InputError
from counterlens.images.boxes import Box
from counterlens.images.loading import MAX_PAGES, ImageInput, locate_page
from counterlens.images.pdf import MAX_RENDERED_PIXELS
from tests.image_files import create_document, create_text_pdf, encode_image

COLORS = ["red", "lime", "blue"]
document_formats = pytest.mark.parametrize("image_format", ["PDF", "TIFF"])


@document_formats
def test_each_page_has_its_own_pixels_and_digest(image_format, tmp_path):
    path = tmp_path / "document"
    path.write_bytes(create_document(COLORS, image_format))
    pages = ImageInput.open(path).split_pages()
    with ThreadPoolExecutor(3) as executor:
        decoded_pages = list(executor.map(ImageInput.decode, pages))
    assert [page.size for page in pages] == [pixels.size for pixels in decoded_pages]
    colors = [pixels.getpixel((30, 30)) for pixels in decoded_pages]
    np.testing.assert_allclose(colors, list(map(ImageColor.getrgb, COLORS)), atol=4)
    assert len({page.digest for page in pages}) == 3
    assert pages[1].split_pages() == [pages[1]]


@document_formats
def test_multi_page_file_is_never_decoded_as_its_first_page(image_format):
    with pytest.raises(InputError, match="scan: has 3 pages"):
        ImageInput(create_document(COLORS, image_format), "scan").decode()


def test_multi_page_pil_image_is_rejected_but_its_copy_is_a_page():
    image = Image.open(io.BytesIO(create_document(COLORS, "TIFF")))
    with pytest.raises(InputError, match="pass its path or bytes"):
        ImageInput.read(image)
    assert ImageInput.read(image.copy()).decode().getpixel((0, 0)) == (255, 0, 0)


def test_tiff_thumbnail_is_not_a_page():
    buffer = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(buffer) as writer:
        Image.new("RGB", (8, 8)).save(writer, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: 1})
        writer.newFrame()
        Image.new("RGB", (64, 64)).save(writer, "TIFF")
        writer.newFrame()
    assert ImageInput(buffer.getvalue()).decode().size == (64, 64)


@document_formats
def test_page_limit(image_format):
    assert ImageInput(create_document(["red"] * MAX_PAGES, image_format, (2, 2))).page_count == MAX_PAGES
    with pytest.raises(InputError, match="limit of 100 pages"):
        ImageInput(create_document(["red"] * (MAX_PAGES + 1), image_format, (2, 2))).validate()


def test_huge_pdf_page_is_rendered_within_the_pixel_limit():
    width, height = ImageInput(encode_image(Image.new("RGB", (200, 100)), "PDF", resolution=1)).size
    assert width * height == pytest.approx(MAX_RENDERED_PIXELS, rel=0.001)


@document_formats
def test_truncated_document_raises(image_format):
    data = create_document(COLORS, image_format)
    with pytest.raises(InputError, match=r"scan.*cut off or damaged"):
        for page in ImageInput(data[: len(data) // 2], "scan").split_pages():
            page.decode()


def test_password_protected_pdf_raises():
    key = b"<" + b"00" * 32 + b">"
    encryption = b"/Encrypt<</Filter/Standard/V 1/R 2/P -1/O%b/U%b>>/ID[%b%b]" % (key, key, key, key)
    with pytest.raises(InputError, match="password-protected"):
        ImageInput(create_text_pdf(["Total"]).replace(b"/Root", encryption + b"/Root")).validate()


@pytest.mark.parametrize("rotation", [0, 90, 180])
def test_text_layer_box_matches_the_rendered_text(rotation):
    page = ImageInput(create_text_pdf(["Cover", "Total 12.50"], rotation)).get_page(1)
    [(text, box)] = page.extract_text_lines()
    left, top, right, bottom = ImageOps.invert(page.decode()).getbbox()
    assert text == "Total 12.50"
    assert box == pytest.approx(Box.from_pixels(left, top, right - left, bottom - top, page.size), abs=0.01)


@document_formats
def test_scan_has_no_text_layer(image_format):
    assert ImageInput(create_document(["white"], image_format)).extract_text_lines() == []


def test_locate_page_returns_the_file_index_and_page_number():
    document = ImageInput(create_document(COLORS[:2], "TIFF"))
    photo = ImageInput(create_document(["red"], "TIFF"))
    pages = [page for image in (photo, photo, document, document, photo) for page in image.split_pages()]
    locations = [locate_page(pages, index) for index in range(len(pages))]
    assert locations == [(0, None), (1, None), (2, 1), (2, 2), (3, 1), (3, 2), (4, None)]
