"""Converts a prompt to LangChain messages whose images fit a provider's documented limits."""

import base64
from dataclasses import dataclass
from typing import Any

from counterlens.decoders.messages import ContentPart, Prompt, get_prompt_images
from counterlens.errors import InputError
from counterlens.images.loading import ImageInput
from counterlens.images.transforms import resize_to_fit

MB = 10**6
_RESERVED_TEXT_BYTES = 2 * MB


@dataclass(frozen=True)
class ProviderLimits:
    """A provider's limits on images. Sizes in bytes are of the base64 encoding."""

    max_edge: int
    max_image_bytes: int
    max_request_bytes: int
    max_images: int


PROVIDER_LIMITS = {
    "anthropic": ProviderLimits(1568, 5 * MB, 32 * MB, 100),
    "google": ProviderLimits(3072, 7 * MB, 20 * MB, 3000),
    "openai": ProviderLimits(2048, 20 * MB, 50 * MB, 500),
}
DEFAULT_LIMITS = ProviderLimits(1568, 5 * MB, 20 * MB, 100)  # the minimum of each documented limit


def convert_prompt_to_messages(prompt: Prompt, limits: ProviderLimits) -> list[dict[str, Any]]:
    """Convert `prompt`, and fit the images of every turn to `limits`: one oversized image fails the request."""
    image_count = len(get_prompt_images(prompt))
    if image_count > limits.max_images:
        raise InputError(
            f"{image_count} images are over the remote model's limit of {limits.max_images}; use fewer shots"
        )
    bytes_per_image = (limits.max_request_bytes - _RESERVED_TEXT_BYTES) // max(image_count, 1)
    max_bytes = min(limits.max_image_bytes, bytes_per_image)
    messages = []
    for message in prompt:
        content = [_convert_part(part, limits.max_edge, max_bytes) for part in message.parts if part]
        if content:
            messages.append({"role": message.role, "content": content})
    return messages


def mark_image_positions(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put Ollama's `[img]` marker before each image that follows text. It moves unmarked images to the front.

    A marker in the text itself is escaped with a zero-width space.
    """
    marked_messages = []
    for message in messages:
        block_types = [block["type"] for block in message["content"]]
        needs_markers = "text" in block_types and "image" in block_types[block_types.index("text") :]
        content = []
        for block in message["content"]:
            if block["type"] == "text":
                block = block | {"text": block["text"].replace("[img", "[\u200bimg")}
            elif needs_markers:
                content.append({"type": "text", "text": "[img]"})
            content.append(block)
        marked_messages.append(message | {"content": content})
    return marked_messages


def _convert_part(part: ContentPart, max_edge: int, max_bytes: int) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    pixels = part.decode(min(max_edge, part.edge or max_edge))
    while True:
        encoded = base64.b64encode(ImageInput.from_pil(pixels, lossless=False).data)  # re-encoding drops EXIF data
        if len(encoded) <= max_bytes:
            return {"type": "image", "base64": encoded.decode(), "mime_type": "image/jpeg"}
        pixels = resize_to_fit(pixels, max(pixels.size) * 3 // 4)
