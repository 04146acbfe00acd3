import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from counterlens.errors import InputError
from counterlens.images import loading
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput, run_pixel_task
from counterlens.images.transforms import resize_to_fit
from tests.image_files import encode_image


def create_test_image():
    image = Image.new("RGB", (32, 64), "red")
    image.paste("blue", (0, 32, 32, 64))
    return image


def assert_decodes_to_test_image(source):
    pixels = ImageInput.read(source).decode()
    assert (pixels.mode, pixels.size) == ("RGB", (32, 64))
    np.testing.assert_allclose(
        [pixels.getpixel((16, 8)), pixels.getpixel((16, 56))], [(255, 0, 0), (0, 0, 255)], atol=12
    )


def test_exif_orientation_is_applied_for_every_source_type(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode_image(create_test_image().rotate(90, expand=True), "JPEG", exif=exif)
    path = tmp_path / "phone.jpg"
    path.write_bytes(data)
    for source in (path, str(path), data, Image.open(path)):
        assert_decodes_to_test_image(source)


@pytest.mark.parametrize(("mode", "image_format"), [("CMYK", "JPEG"), ("RGB", "HEIF"), ("RGB", "WEBP"), ("P", "BMP")])
def test_format_is_detected_from_content_and_colors_are_preserved(mode, image_format, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(encode_image(create_test_image().convert(mode), image_format))
    assert_decodes_to_test_image(tmp_path / "photo.jpg")


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "MPO"])
def test_first_frame_of_an_animation_is_decoded(image_format):
    assert_decodes_to_test_image(
        encode_image(create_test_image(), image_format, save_all=True, append_images=[Image.new("RGB", (32, 64))])
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("foreground", ["black", "white"])
def test_transparent_background_contrasts_with_the_foreground(mode, foreground):
    image = Image.new("RGBA", (40, 20), (0, 0, 0, 0) if foreground == "black" else (255, 255, 255, 0))
    ImageDraw.Draw(image).rectangle((10, 5, 30, 15), fill=foreground)
    pixels = ImageInput(encode_image(image.convert(mode), "PNG")).decode().convert("L")
    assert abs(pixels.getpixel((20, 10)) - pixels.getpixel((1, 1))) > 200


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_16_bit_gradient_keeps_its_levels(image_format):
    gradient = Image.fromarray(np.linspace(0, 65535, 256).astype(np.uint16)[None])
    assert np.asarray(ImageInput(encode_image(gradient, image_format)).decode())[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_truncated_file_raises(image_format):
    data = encode_image(Image.effect_noise((128, 128), 60), image_format)
    with pytest.raises(InputError, match=r"photo: .*cut off"):
        ImageInput(data[: len(data) // 2], "photo").decode()


def test_invalid_sources_raise_errors_that_name_the_cause(tmp_path, monkeypatch):
    for source, message in [
        (tmp_path / "gone.png", "No such file"),
        (tmp_path, "directory"),
        (b"hello", "not an image"),
    ]:
        with pytest.raises(InputError, match=message):
            ImageInput.read(source).decode()
    monkeypatch.setattr(loading, "MAX_PIXELS", 1_000_000)
    with pytest.raises(InputError, match="limit of 1 megapixels"):
        ImageInput(encode_image(Image.new("1", (1001, 1000)), "PNG")).decode()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_header_size_equals_decoded_size(image_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = ImageInput(encode_image(create_test_image(), image_format, exif=exif.tobytes()))
    assert image.size == image.decode().size == ((64, 32) if orientation == 6 else (32, 64))


def test_reading_a_pil_image_does_not_modify_it():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    source = Image.open(io.BytesIO(encode_image(create_test_image(), "JPEG", exif=exif)))
    assert ImageInput.read(source).size == (64, 32)
    assert source.size == (32, 64)
    assert source.getexif()[ExifTags.Base.Orientation] == 6


def test_reduced_decode_and_crop_of_a_large_jpeg_match_the_full_decode():
    image = ImageInput(encode_image(create_test_image().resize((1200, 2400)), "JPEG"))
    reduced_pixels = np.asarray(image.decode(max_edge=200), dtype=int)
    assert reduced_pixels.shape == (200, 100, 3)
    assert np.abs(reduced_pixels - np.asarray(resize_to_fit(image.decode(), 200))).mean() < 1
    crop = image.crop(Box(0, 0.75, 1, 1), max_edge=100)
    assert crop.size == (100, 50)
    np.testing.assert_allclose(crop.getpixel((50, 25)), (0, 0, 255), atol=4)


def test_opened_file_stays_on_disk_and_is_never_decoded_under_a_stale_digest(tmp_path):
    path = tmp_path / "photo.png"
    Image.effect_noise((64, 64), 50).save(path)
    image = ImageInput.open(path)
    assert image == ImageInput.read(path)
    assert len(pickle.dumps(image)) < path.stat().st_size
    create_test_image().save(path)
    with pytest.raises(InputError, match=r"photo\.png: the file changed"):
        image.decode()


def test_loading_heif_registers_no_pillow_plugin():
    assert ImageInput(encode_image(create_test_image(), "HEIF")).mime_type == "image/heic"
    assert "HEIF" not in Image.OPEN


def test_at_most_two_large_images_are_processed_at_once():
    def get_thread_id(_):
        return run_pixel_task(threading.get_ident, (4000, 3000))

    with ThreadPoolExecutor(16) as executor:
        thread_ids = set(executor.map(get_thread_id, range(64)))
    assert len(thread_ids) <= 2
    assert get_thread_id(None) != threading.get_ident()
