"""Labels the color of a masked region, and recolors it, for counterfactual pairs."""

import numpy as np
from PIL import Image

COLOR_RGB = {
    "red": (205, 30, 35),
    "orange": (250, 135, 20),
    "yellow": (245, 220, 30),
    "green": (40, 160, 55),
    "blue": (35, 85, 215),
    "purple": (130, 50, 185),
    "pink": (250, 125, 185),
}
_HUE_RANGES = {"red": (345, 372), "orange": (18, 38), "yellow": (45, 66), "green": (72, 165), "blue": (190, 250),
         "purple": (262, 295), "pink": (310, 345)}  # fmt: skip


def compute_color_fractions(image: Image.Image, mask: np.ndarray) -> dict[str, float]:
    """The fraction of the region that plainly has each color. Pixels between two names count for neither."""
    hue, saturation, value = _sample_hsv(image, mask)
    is_saturated = (saturation > 0.38) & (value > 0.25)
    pixels = {name: is_saturated & ((hue - start) % 360 < end - start) for name, (start, end) in _HUE_RANGES.items()}
    pixels["brown"] = is_saturated & (hue > 12) & (hue < 40) & (value < 0.55)
    for name in ("red", "orange", "yellow"):
        pixels[name] &= (saturation > 0.55) & (value > (0.35 if name == "red" else 0.65))
    pixels["white"] = (saturation < 0.14) & (value > 0.74)
    pixels["black"] = (value < 0.17) & (saturation * value < 0.07)  # not a color in deep shading
    return {name: float(is_match.mean()) if is_match.size else 0.0 for name, is_match in pixels.items()}


def _sample_hsv(image: Image.Image, mask: np.ndarray) -> np.ndarray:
    """Hue in degrees, saturation and value."""
    sample = np.asarray(image)[::3, ::3][mask[::3, ::3]]
    hsv = np.asarray(Image.fromarray(sample[None]).convert("HSV"))[0] if len(sample) else sample
    return (hsv / [255 / 360, 255, 255]).T


def find_dominant_color(image: Image.Image, mask: np.ndarray) -> str | None:
    """Return the unambiguous color of `mask` in `image`, if there is one."""
    name, fraction = max(compute_color_fractions(image, mask).items(), key=lambda item: item[1])
    return name if fraction >= 0.62 else None


def recolor_image(image: Image.Image, mask: np.ndarray, color: str) -> Image.Image:
    """Return `image` in `color`, shaded so that the region in `mask` keeps its lighting and texture."""
    luminance = np.asarray(image.convert("L"), dtype=np.float32)
    shading = ((luminance - luminance[mask].mean()) / max(float(luminance[mask].std()), 24.0)).clip(-2.5, 2)[..., None]
    target_rgb = np.array(COLOR_RGB[color], dtype=np.float32)
    return Image.fromarray(
        (target_rgb * (1 + 0.22 * shading.clip(max=0)) + (255 - target_rgb) * 0.16 * shading.clip(min=0)).astype(
            np.uint8
        )
    )
