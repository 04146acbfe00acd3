import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from counterlens.images.loading import ImageInput
from counterlens.images.metadata import strip_metadata
from tests.image_files import LOCATION_MARKER, create_icc_profile, create_location_exif, encode_image

XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">' + LOCATION_MARKER + b"</x:xmpmeta>"
ICC_PROFILE = create_icc_profile([[0.8, 0.13, 0.03], [0.29, 0.71, 0], [0, 0, 0.82]], 1.8)


def create_noise_image(seed):
    return Image.frombytes("RGB", (48, 32), random.Random(seed).randbytes(48 * 32 * 3))


def decode_pages(data):
    return [(page.size, page.decode().tobytes()) for page in ImageInput(data).split_pages()]


def assert_stripped_losslessly(data):
    stripped_data = strip_metadata(ImageInput(data))
    assert LOCATION_MARKER in data
    assert LOCATION_MARKER not in stripped_data
    assert decode_pages(stripped_data) == decode_pages(data)


@settings(max_examples=30)
@given(st.integers(0, 99), st.integers(1, 8), st.sampled_from(["RGB", "L", "CMYK"]), st.booleans(), st.integers(0, 2))
def test_jpeg_loses_its_metadata_and_trailer_and_keeps_its_pixels(seed, orientation, mode, progressive, restart_rows):
    data = encode_image(
        create_noise_image(seed).convert(mode),
        "JPEG",
        exif=create_location_exif(orientation),
        xmp=XMP,
        comment=LOCATION_MARKER,
        icc_profile=ICC_PROFILE,
        progressive=progressive,
        restart_marker_rows=restart_rows,
    )
    assert_stripped_losslessly(data + LOCATION_MARKER)  # a motion photo appends a video


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_other_formats_lose_their_metadata_and_keep_their_pixels(image_format):
    assert_stripped_losslessly(encode_image(create_noise_image(0), image_format, exif=create_location_exif(6), xmp=XMP))


@pytest.mark.parametrize("image_format", ["TIFF", "PDF", "MPO"])
def test_multi_frame_file_loses_its_metadata_and_keeps_its_pages(image_format):
    options = {"save_all": True, "append_images": [create_noise_image(1)], "exif": create_location_exif(), "xmp": XMP}
    assert_stripped_losslessly(encode_image(create_noise_image(0), image_format, **options))


def test_stripped_copy_under_the_original_digest_has_its_own_header():
    original = ImageInput(encode_image(create_noise_image(0), "WEBP"))
    stripped_copy = ImageInput(strip_metadata(original), file_digest=original.digest)
    assert (original.mime_type, stripped_copy.mime_type) == ("image/webp", "image/png")
