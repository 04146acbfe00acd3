"""Keeps a prompt within the model's context, by reducing the resolution of its images."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from counterlens.decoders.messages import ContentPart, Message, Prompt, get_prompt_images
from counterlens.decoders.models.image_resizer import ImageResizer
from counterlens.errors import ContextLengthError
from counterlens.images.loading import ImageInput

logger = logging.getLogger(__name__)

_DEFAULT_CONTEXT_LENGTH = 2048  # for a configuration that states none
_MAX_RESERVED_OUTPUT_TOKENS = 256


def get_config_context_length(config: Any) -> int:
    """Return the maximum number of prompt and output tokens of a model with the transformers `config`."""
    text_config = config.get_text_config(decoder=True)
    return getattr(text_config, "max_position_embeddings", None) or _DEFAULT_CONTEXT_LENGTH


def get_prompt_budget(context_length: int) -> int:
    """Return the number of prompt tokens that leaves room for a typical output within `context_length`."""
    return context_length - min(_MAX_RESERVED_OUTPUT_TOKENS, context_length // 8)


def check_context_length(token_count: int, context_length: int) -> None:
    """Raise `ContextLengthError` unless a prompt of `token_count` tokens leaves room for one output token."""
    if token_count >= context_length:
        raise ContextLengthError(
            f"this model's maximum context length is {context_length} tokens, and the prompt has {token_count}; "
            "shorten the text, or use fewer images or fewer shots"
        )


def reduce_images_to_fit(
    prompt: Prompt, count_tokens: Callable[[Prompt], int], context_length: int, resizer: ImageResizer
) -> Prompt:
    """Return `prompt` with its images reduced as far as is needed to leave room for an output.

    The last image keeps its tiles until the others, such as those of examples, have lost theirs. If the prompt exceeds
    the context even with the smallest images, raise `ContextLengthError`.

    Args:
        prompt: The prompt.
        count_tokens: Returns the number of tokens in a prompt, with its images at their requested edges.
        context_length: The maximum number of prompt and output tokens.
        resizer: Supplies the model's default and minimum edges.
    """
    token_count = count_tokens(prompt)
    while token_count > get_prompt_budget(context_length):
        images = get_prompt_images(prompt)
        reduced_images = _halve_edges(images[:-1], resizer) or _halve_edges(images[-1:], resizer)
        if not reduced_images:
            break
        logger.info("The prompt has %d tokens; reducing %d images", token_count, len(reduced_images))
        prompt = tuple(
            Message(message.role, tuple(reduced_images.get(part, part) for part in message.parts)) for message in prompt
        )
        token_count = count_tokens(prompt)
    check_context_length(token_count, context_length)
    return prompt


def _halve_edges(images: list[ImageInput], resizer: ImageResizer) -> dict[ContentPart, ImageInput]:
    """Map each of `images` whose edge exceeds the minimum to a copy with half the edge."""
    reduced_images: dict[ContentPart, ImageInput] = {}
    for image in images:
        edge = image.edge or resizer.default_edge
        if edge > resizer.min_edge:
            reduced_images[image] = replace(image, edge=max(min(edge, resizer.max_edge) // 2, resizer.min_edge))
    return reduced_images
