"""Whole-image pixel operations."""

import numpy as np
from PIL import Image


def resize_to_fit(image: Image.Image, edge: int) -> Image.Image:
    """Downscale `image` until its longest edge is at most `edge` pixels."""
    scale = edge / max(image.size)
    if scale >= 1:
        return image
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.LANCZOS)


def add_diffusion_noise(image: Image.Image, alpha_bar: float = 0.5) -> Image.Image:
    """Return VCD's corrupted `image`: √ᾱ·x + √(1-ᾱ)·ε, with x in [-1, 1] and ᾱ = `alpha_bar`. The noise is seeded."""
    pixels = np.asarray(image, dtype=np.float32) / 127.5 - 1
    noise = np.random.default_rng(0).standard_normal(pixels.shape, dtype=np.float32)
    noisy_pixels = alpha_bar**0.5 * pixels + (1 - alpha_bar) ** 0.5 * noise
    return Image.fromarray(((noisy_pixels.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8))
