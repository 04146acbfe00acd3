"""Names the color of a region from its pixels alone, so that what the object usually looks like has no say."""

from functools import cache

import numpy as np
from PIL import Image
from scipy.special import softmax

from counterlens.execution.tools.calibration import TOOL_CALIBRATION
from counterlens.images.boxes import Box
from counterlens.programs.ontology import canonicalize_word

# sRGB samples of each name, from shadow to highlight.
COLOR_PROTOTYPES = {
    "red": [(120, 20, 25), (175, 30, 35), (220, 45, 45), (190, 70, 65)],
    "orange": [(200, 95, 25), (245, 130, 30), (245, 160, 70), (230, 100, 50)],
    "yellow": [(200, 188, 35), (245, 215, 40), (245, 230, 120)],
    "green": [(35, 65, 35), (75, 105, 50), (50, 150, 70), (125, 150, 70), (150, 200, 110), (40, 115, 100)],
    "blue": [(25, 35, 85), (35, 80, 185), (70, 105, 150), (80, 155, 215), (155, 190, 230), (60, 165, 180)],
    "purple": [(70, 35, 100), (130, 60, 180), (160, 125, 200), (120, 55, 115)],
    "pink": [(215, 60, 135), (245, 130, 180), (240, 185, 200), (195, 120, 135)],
    "brown": [(65, 42, 28), (105, 68, 40), (145, 95, 55), (115, 92, 70)],
    "tan": [(165, 140, 105), (200, 170, 130), (225, 205, 170)],
    "gold": [(160, 125, 45), (210, 172, 58)],
    "black": [(10, 10, 10), (38, 38, 42)],
    "gray": [(80, 80, 82), (115, 115, 115), (145, 145, 145)],
    "silver": [(172, 175, 180), (190, 191, 194)],
    "white": [(218, 218, 216), (234, 230, 228), (252, 252, 252)],
}
COLOR_NAMES = tuple(COLOR_PROTOTYPES)
# Other color words, and the name whose pixels they share.
SIMILAR_COLORS = {
    "beige": "tan", "khaki": "tan", "cream": "tan", "blond": "gold", "blonde": "gold",
    "maroon": "red", "teal": "blue", "turquoise": "blue", "cyan": "blue", "violet": "purple",
    "brunette": "brown",
}  # fmt: skip
SAMPLE_EDGE = 48
CONTEXT_MARGIN = 0.25
PROTOTYPE_BANDWIDTH = 0.03  # in Oklab units

_LINEAR_RGB_TO_LMS = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
_LMS_TO_OKLAB = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])


def predict_color(image: Image.Image, box: Box) -> dict[str, float]:
    """Return the probability of each of `COLOR_NAMES` for the object in `box` of `image`, under a uniform prior."""
    calibration = TOOL_CALIBRATION["color"]
    logits = np.array(calibration["weights"]) @ compute_color_features(image, box) + calibration["bias"]
    return dict(zip(COLOR_NAMES, softmax(logits).tolist(), strict=True))


def get_base_colors(text: str) -> list[str]:
    """Return the `COLOR_NAMES` that `text` mentions: ["blue", "white"] for "navy and white"."""
    words = (canonicalize_word(word).split()[-1] for word in text.lower().replace(",", " ").replace("-", " ").split())
    names = (SIMILAR_COLORS.get(word, word) for word in words)
    return list(dict.fromkeys(name for name in names if name in COLOR_PROTOTYPES))


def compute_color_features(image: Image.Image, box: Box) -> np.ndarray:
    """Return the square root of each color's share of the object in `box`, [len(COLOR_NAMES)].

    A box also holds background. A pixel counts by its distance from the box's edge, and a color by how much rarer it
    is around the box.
    """
    context = box.expand(CONTEXT_MARGIN)
    sample = image.resize((SAMPLE_EDGE, SAMPLE_EDGE), Image.Resampling.NEAREST, context.to_pixels(image.size))
    memberships = _compute_memberships(np.asarray(sample))
    offsets = (np.arange(SAMPLE_EDGE) + 0.5) / SAMPLE_EDGE
    x = 2 * (context.left + offsets * context.width - box.center[0]) / max(box.width, 1e-6)
    y = 2 * (context.top + offsets * context.height - box.center[1]) / max(box.height, 1e-6)
    is_inside = (np.abs(y) <= 1)[:, None] & (np.abs(x) <= 1)
    weights = is_inside * np.exp(-1.5 * (y[:, None] ** 2 + x**2))
    inside = np.tensordot(weights, memberships, 2) / max(weights.sum(), 1e-9)
    outside = memberships[~is_inside].sum(0) / max((~is_inside).sum(), 1)
    shares = inside * inside / (inside + outside + 1e-6)
    return np.sqrt(shares / max(shares.sum(), 1e-9))


def _compute_memberships(rgb: np.ndarray) -> np.ndarray:
    """Return each pixel's soft assignment to `COLOR_NAMES`, [..., len(COLOR_NAMES)]."""
    prototypes, prototype_names = _get_prototypes()
    squared_distances = np.square(_convert_to_oklab(rgb)[..., None, :] - prototypes).sum(-1)
    return softmax(-squared_distances / (2 * PROTOTYPE_BANDWIDTH**2), axis=-1) @ prototype_names


@cache
def _get_prototypes() -> tuple[np.ndarray, np.ndarray]:
    """Return the prototypes in Oklab [prototypes, 3], and their names one-hot [prototypes, names]."""
    samples = [sample for name in COLOR_NAMES for sample in COLOR_PROTOTYPES[name]]
    indices = [index for index, name in enumerate(COLOR_NAMES) for _ in COLOR_PROTOTYPES[name]]
    return _convert_to_oklab(np.array(samples)), np.eye(len(COLOR_NAMES))[indices]


def _convert_to_oklab(rgb: np.ndarray) -> np.ndarray:
    """Convert 8-bit sRGB to Oklab (Ottosson, 2020), with lightness halved because illumination changes it most."""
    linear_rgb = (rgb / 255) ** 2.2
    return np.cbrt(linear_rgb @ _LINEAR_RGB_TO_LMS.T) @ _LMS_TO_OKLAB.T * [0.5, 1, 1]
