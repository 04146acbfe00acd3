"""Converts a prompt to the token ids, position ids and image features of one stream."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from counterlens.decoders.engine.encoder_cache import EncoderCache
from counterlens.decoders.messages import Prompt, get_prompt_images
from counterlens.decoders.prompting.input_processor import BaseInputProcessor
from counterlens.errors import InputError
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB, MemoryCache

_PLACEHOLDER_CACHE_BYTES = 8 * MIB


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image in a prompt.

    Attributes:
        key: Identifies its features.
        tensors: As in `EncodedImage`.
        token_indices: The ascending index in the prompt of each of its image tokens.
    """

    key: str
    tensors: dict[str, Tensor]
    token_indices: np.ndarray


@dataclass(frozen=True, eq=False)
class ProcessedPrompt:
    """The model's inputs for one stream.

    Attributes:
        token_ids: The prompt's tokens, which end in text.
        position_ids: Their positions, [..., 1, tokens], on the CPU.
        images: The images among them, in order.
    """

    token_ids: list[int]
    position_ids: Tensor
    images: list[PromptImage]


class InputProcessor(BaseInputProcessor):
    """Applies the chat template, encodes the images and tokenizes.

    Args:
        encoder_cache: Supplies the image features and the model adapter.
    """

    def __init__(self, encoder_cache: EncoderCache) -> None:
        super().__init__(encoder_cache.adapter)
        self.encoder_cache = encoder_cache
        self._adapter = encoder_cache.adapter
        self._placeholders: MemoryCache[str] = MemoryCache(_PLACEHOLDER_CACHE_BYTES)

    def create_inputs(self, prompt: Prompt, thinking: bool = False) -> ProcessedPrompt:
        images = get_prompt_images(prompt)
        encoded_images = [self.encoder_cache.get_image(image) for image in images]
        token_ids = self._tokenize(prompt, [image.placeholder for image in encoded_images], thinking)
        position_ids = self._adapter.compute_position_ids(torch.tensor(token_ids), encoded_images)
        image_token_indices = np.flatnonzero(np.array(token_ids) == self._adapter.model.config.image_token_id)
        prompt_images = []
        for image, encoded_image in zip(images, encoded_images, strict=True):
            indices, image_token_indices = np.split(image_token_indices, [len(encoded_image.tensors["features"])])
            prompt_images.append(PromptImage(self.encoder_cache.get_key(image), encoded_image.tensors, indices))
        return ProcessedPrompt(token_ids, position_ids, prompt_images)

    def count_tokens(self, prompt: Prompt) -> int:
        return len(self._tokenize(prompt, [self._get_placeholder(image) for image in get_prompt_images(prompt)]))

    def clear_caches(self) -> None:
        self.encoder_cache.memory_cache.clear()

    def get_encoder_stats(self) -> dict[str, int]:
        return {
            "encoder_cache_bytes": self.encoder_cache.memory_cache.size,
            "encoded_images_total": self.encoder_cache.num_encoded_images,
        }

    def _tokenize(self, prompt: Prompt, placeholders: list[str], thinking: bool = False) -> list[int]:
        text, *text_segments = self._renderer.render(prompt, thinking).split(self._adapter.processor.image_token)
        if len(text_segments) != len(placeholders):
            raise InputError(f"the model's chat template shows {len(text_segments)} of {len(placeholders)} images")
        for placeholder, text_segment in zip(placeholders, text_segments, strict=True):
            text += placeholder + text_segment
        return self._renderer.tokenize_rendered_prompt(text)

    def _get_placeholder(self, image: ImageInput) -> str:
        """Return the tokens of `image`, which depend only on its size and edge."""
        key = image.size, image.edge
        placeholder = self._placeholders.get(key)
        if placeholder is None:
            placeholder = self.encoder_cache.compute_placeholder(image)
            self._placeholders.put(key, placeholder, len(placeholder))
        return placeholder
