"""The part of input processing that both engine cores share."""

from abc import ABC, abstractmethod
from typing import Any

from PIL import Image

from counterlens.decoders.messages import Prompt, create_user_prompt, get_prompt_images
from counterlens.decoders.models.loaded_model import LoadedModel
from counterlens.decoders.prompting.context_window import (
    check_context_length,
    get_config_context_length,
    get_prompt_budget,
    reduce_images_to_fit,
)
from counterlens.images.loading import ImageInput

_MAX_ASPECT_TOKEN_RATIO = 2  # how many more tokens than a square an image of another shape may take


class BaseInputProcessor(ABC):
    """Converts prompts to the inputs of an engine core, within the context of `loaded_model`.

    Attributes:
        context_length: The maximum number of prompt and output tokens.
    """

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.context_length = get_config_context_length(loaded_model.model.config)
        self._renderer = loaded_model.renderer
        self._resizer = loaded_model.image_resizer
        self._square_token_counts: dict[int, int] = {}

    def process(self, prompt: Prompt, thinking: bool = False) -> Any:
        """Return the inputs for the answer to `prompt` or, if `thinking`, for its thought.

        Any thread but the compute thread may call it. Raise `ContextLengthError` if `prompt` cannot be made to fit.
        """
        # An exact count preprocesses each image once more, so it is made only if the limit is in reach.
        if self._estimate_max_tokens(prompt) > get_prompt_budget(self.context_length):
            prompt = reduce_images_to_fit(prompt, self.count_tokens, self.context_length, self._resizer)
        inputs = self.create_inputs(prompt, thinking)
        check_context_length(len(inputs.token_ids), self.context_length)
        return inputs

    @abstractmethod
    def create_inputs(self, prompt: Prompt, thinking: bool = False) -> Any:
        """Return the inputs for `prompt`, which have `token_ids`, with its images at their requested edges."""

    @abstractmethod
    def count_tokens(self, prompt: Prompt) -> int:
        """Return the number of tokens that `create_inputs` gives for `prompt`, without running the vision encoder."""

    def clear_caches(self) -> None:  # noqa: B027
        """Empty the in-memory cache of image features, if this processor holds it."""

    def get_encoder_stats(self) -> dict[str, int]:
        """Return the fields of `EngineStats` that describe the image features, if this processor holds them."""
        return {}

    def _estimate_max_tokens(self, prompt: Prompt) -> int:
        texts = [part for message in prompt for part in message.parts if isinstance(part, str)]
        text_length = sum(len(text.encode(errors="replace")) for text in texts)  # a token has at least one byte
        edges = [image.edge or self._resizer.default_edge for image in get_prompt_images(prompt)]
        return text_length + _MAX_ASPECT_TOKEN_RATIO * sum(map(self._count_square_tokens, edges))

    def _count_square_tokens(self, edge: int) -> int:
        """Return the number of tokens in a prompt of one square image whose edge is `edge`."""
        if edge not in self._square_token_counts:
            side = min(edge, self._resizer.max_edge)
            square = ImageInput(ImageInput.from_pil(Image.new("RGB", (side, side))).data, edge=edge)
            self._square_token_counts[edge] = self.count_tokens(create_user_prompt(square))
        return self._square_token_counts[edge]
