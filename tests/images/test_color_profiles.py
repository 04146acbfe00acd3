import io

import numpy as np
import pytest
from PIL import Image

from counterlens.images.loading import ImageInput
from tests.image_files import create_icc_profile, encode_image

RED = (205, 30, 35)
# The published RGB to XYZ matrices, adapted to D50.
SRGB_TO_XYZ = [[0.43607, 0.38506, 0.14308], [0.22250, 0.71688, 0.06062], [0.01393, 0.09710, 0.71417]]
COLOR_SPACES = {
    "ProPhoto": ([[0.79767, 0.13519, 0.03135], [0.28804, 0.71187, 0.00009], [0, 0, 0.82521]], 1.8),
    "Display P3": ([[0.51512, 0.29198, 0.15710], [0.24120, 0.69225, 0.06657], [-0.00105, 0.04189, 0.78407]], 2.2),
    "Adobe RGB": ([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]], 2.2),
}


def convert_from_srgb(color, rgb_to_xyz, gamma):
    linear_color = ((np.array(color) / 255 + 0.055) / 1.055) ** 2.4
    encoded_color = np.linalg.solve(rgb_to_xyz, np.array(SRGB_TO_XYZ) @ linear_color) ** (1 / gamma)
    return tuple(round(255 * value) for value in encoded_color)


def assert_decodes_to(source, expected_color, tolerance=5):
    np.testing.assert_allclose(ImageInput.read(source).decode().getpixel((8, 8)), expected_color, atol=tolerance)


@pytest.mark.parametrize("color_space", COLOR_SPACES)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_icc_profile_is_converted_to_srgb(color_space, image_format):
    image = Image.new("RGB", (32, 32), convert_from_srgb(RED, *COLOR_SPACES[color_space]))
    image.info["icc_profile"] = icc_profile = create_icc_profile(*COLOR_SPACES[color_space])
    assert_decodes_to(encode_image(image, image_format, icc_profile=icc_profile), RED, tolerance=8)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_icc_profile_applies_to_pil_images_of_each_mode(mode):
    image = Image.new("RGB", (32, 32), convert_from_srgb(RED, *COLOR_SPACES["ProPhoto"]))
    image = image.convert(mode, palette=Image.Palette.ADAPTIVE)
    data = encode_image(image, "PNG", icc_profile=create_icc_profile(*COLOR_SPACES["ProPhoto"]))
    assert_decodes_to(Image.open(io.BytesIO(data)), RED)


def test_heif_primaries_are_converted_without_an_icc_profile():
    image = Image.new("RGB", (32, 32), (188, 50, 45))  # RED in Display P3
    data = encode_image(image, "HEIF", quality=95, color_primaries=12, transfer_characteristics=13)
    assert_decodes_to(data, RED)


@pytest.mark.parametrize("icc_profile", [b"not a profile", create_icc_profile(*COLOR_SPACES["ProPhoto"])])
def test_damaged_or_mismatched_profile_is_ignored(icc_profile):
    assert_decodes_to(encode_image(Image.new("L", (32, 32), 90), "PNG", icc_profile=icc_profile), (90, 90, 90), 0)
