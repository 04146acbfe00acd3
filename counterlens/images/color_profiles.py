"""Converts pixels from an image's embedded color space to sRGB, which is what models were trained on."""

import io
import logging
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFilter

logger = logging.getLogger(__name__)

_MODES_BY_COLOR_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
# The xy chromaticities of red, green and blue, by their code in ITU-T H.273. All have the D65 white point.
_SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_WIDE_GAMUT_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_D65_XYZ = (0.9505, 1.0, 1.0891)
_LUT_SIZE = 33


def convert_to_srgb(image: Image.Image, file_info: dict[Any, Any]) -> Image.Image:
    """Return the opaque L, RGB or CMYK `image` in sRGB, by the color profile in Pillow's `file_info`, if any."""
    if icc_profile := file_info.get("icc_profile"):
        transform = _create_icc_transform(icc_profile, image.mode)
        if transform:
            return transform.apply(image)
    if image.mode != "RGB":
        return image.convert("RGB")
    primaries_code = _get_primaries_code(file_info)
    if primaries_code in _WIDE_GAMUT_PRIMARIES and not icc_profile:
        return image.filter(_create_primaries_lut(primaries_code))
    return image


@lru_cache(maxsize=8)
def _create_icc_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is sRGB, is for another `mode`, or is damaged. Image viewers ignore those too."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if _MODES_BY_COLOR_SPACE.get(profile.profile.xcolor_space.strip()) != mode:
            return None
        if mode == "RGB" and (profile.profile.profile_description or "").startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        logger.info("Ignoring an unusable ICC profile: %s", error)
        return None


def _get_primaries_code(file_info: dict[Any, Any]) -> int | None:
    """HEIF may name its primaries by a code instead of an ICC profile."""
    return file_info.get("nclx_profile", {}).get("color_primaries")


@lru_cache
def _create_primaries_lut(primaries_code: int) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _LUT_SIZE)
    linear_levels = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    blue, green, red = np.meshgrid(linear_levels, linear_levels, linear_levels, indexing="ij")
    source_to_xyz = _compute_rgb_to_xyz_matrix(_WIDE_GAMUT_PRIMARIES[primaries_code])
    source_to_srgb = np.linalg.solve(_compute_rgb_to_xyz_matrix(_SRGB_PRIMARIES), source_to_xyz)
    linear_srgb = (np.stack([red, green, blue], axis=-1) @ source_to_srgb.T).clip(0, 1)
    srgb = np.where(linear_srgb <= 0.0031308, 12.92 * linear_srgb, 1.055 * linear_srgb ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_LUT_SIZE, srgb.astype(np.float32))


def _compute_rgb_to_xyz_matrix(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    chromaticities = np.array([(x, y, 1 - x - y) for x, y in primaries]).T
    return chromaticities * np.linalg.solve(chromaticities, _D65_XYZ)
