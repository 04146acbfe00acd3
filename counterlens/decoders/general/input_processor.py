"""Converts a prompt to model inputs with the checkpoint's own processor."""

import inspect
import threading
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from counterlens.decoders.messages import Prompt, get_prompt_images
from counterlens.decoders.models.loaded_model import LoadedModel
from counterlens.decoders.prompting.input_processor import BaseInputProcessor
from counterlens.errors import InputError, format_error
from counterlens.images.loading import ImageInput

_BLANK_IMAGE_SIZE = (64, 64)
_MAX_CONCURRENT_PROMPTS = 2  # each holds its images at full resolution


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """A processed prompt.

    Attributes:
        token_ids: Its tokens.
        tensors: The keyword arguments of the model's `generate`.
        image_key: Identifies its images and their resolutions.
    """

    token_ids: list[int]
    tensors: dict[str, Any]
    image_key: tuple[Hashable, ...]


class GeneralInputProcessor(BaseInputProcessor):
    """Prepares the inputs of `loaded_model`, whatever its architecture."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        super().__init__(loaded_model)
        self._processor = loaded_model.processor
        self._in_flight_limit = threading.Semaphore(_MAX_CONCURRENT_PROMPTS)
        needs_token_types = "mm_token_type_ids" in inspect.signature(loaded_model.model.forward).parameters
        self._processor_kwargs = {"return_mm_token_type_ids": True} if needs_token_types else {}

    def count_tokens(self, prompt: Prompt) -> int:
        return len(self.create_inputs(prompt).token_ids)

    def create_inputs(self, prompt: Prompt, thinking: bool = False) -> ModelInputs:
        if self._renderer.template.is_plain and not get_prompt_images(prompt):
            prompt = _insert_blank_image(prompt)
        text = self._renderer.render(prompt, thinking)
        images = get_prompt_images(prompt)
        if not images:
            token_ids = self._renderer.tokenize_rendered_prompt(text)
            input_ids = torch.tensor([token_ids])
            return ModelInputs(token_ids, {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}, ())
        edges = [image.edge or self._resizer.default_edge for image in images]
        with self._in_flight_limit:
            pixels = [self._resizer.resize(image.decode(), edge) for image, edge in zip(images, edges, strict=True)]
            tensors = self._run_processor(text, pixels, max(edges))
        image_key = tuple((image.digest, edge) for image, edge in zip(images, edges, strict=True))
        tensors.pop("labels", None)
        input_ids = tensors.get("input_ids", tensors.get("decoder_input_ids"))
        if input_ids is None:
            raise InputError("the model's processor takes no text, so the model cannot be asked a question")
        return ModelInputs(input_ids[0].tolist(), dict(tensors), image_key)

    def _run_processor(self, text: str, images: list[Image.Image], max_edge: int) -> Any:
        try:
            return self._processor(
                text=[text],
                images=[images] if len(images) > 1 else images,
                add_special_tokens=self._renderer.needs_bos_token(text),
                images_kwargs=self._resizer.get_processor_kwargs(max_edge),
                return_tensors="pt",
                **self._processor_kwargs,
            )
        except ValueError as error:
            raise InputError(f"the model's processor rejects this prompt ({format_error(error)})") from error


def _insert_blank_image(prompt: Prompt) -> Prompt:
    """Models without a chat template were never trained on text alone, and most of them reject it."""
    blank_image = ImageInput.from_pil(Image.new("RGB", _BLANK_IMAGE_SIZE, "gray"))
    return (replace(prompt[0], parts=(blank_image, *prompt[0].parts)), *prompt[1:])
