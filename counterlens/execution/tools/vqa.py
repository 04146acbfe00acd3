"""Small questions to the answering model about an image or a close-up."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import softmax

from counterlens.decoders.base import LocalModel
from counterlens.decoders.messages import create_user_prompt
from counterlens.decoders.types import SamplingParams
from counterlens.execution.values import normalize_weights
from counterlens.images.loading import ImageInput
from counterlens.programs.ontology import get_synonyms
from counterlens.runtime.caches import MemoryCache

MAX_CACHED_ANSWERS = 4096
MAX_ANSWER_TOKENS = 12


class QuestionTool:
    """Asks `model` short questions, with the prompt templates that `fill_prompt(name, **values)` fills."""

    def __init__(self, model: LocalModel, fill_prompt: Callable[..., str]) -> None:
        self._model = model
        self._fill_prompt = fill_prompt
        self._cache: MemoryCache[list[float]] = MemoryCache(MAX_CACHED_ANSWERS)

    def get_image_edge(self, image: ImageInput) -> int:
        """Return the longest edge at which the model sees `image`."""
        return image.edge or self._model.default_image_edge

    def ask_yes_no(self, image: ImageInput, question: str) -> float:
        """Return the probability that the model answers `question` about `image` with yes."""
        text = self._fill_prompt("probe", question=question, first="yes", second="no")
        return float(softmax(self._score_first_tokens(image, text, ("yes", "no")))[0])

    def ask_choice(self, image: ImageInput, question: str, options: Sequence[str]) -> dict[str, float]:
        """Return the probability of each of `options` as the answer to `question`. Synonyms count together."""
        spellings = [(option, word) for option in options for word in get_synonyms(option)]
        text = self._fill_prompt("brief", question=question)
        logprobs = self._score_first_tokens(image, text, tuple(word for _, word in spellings))
        return normalize_weights(zip((option for option, _ in spellings), softmax(logprobs).tolist(), strict=True))

    def ask_open(self, image: ImageInput, question: str) -> tuple[str, float]:
        """Return the model's short answer to `question` about `image`, and its probability."""
        prompt = create_user_prompt(image, self._fill_prompt("brief", question=question))
        output = self._model.generate(prompt, SamplingParams(MAX_ANSWER_TOKENS))
        return output.text.lower().rstrip("."), float(np.exp(sum(token.logprob for token in output.tokens)))

    def _score_first_tokens(self, image: ImageInput, text: str, candidates: tuple[str, ...]) -> list[float]:
        key = image.digest, image.edge, text, candidates
        logprobs = self._cache.get(key)
        if logprobs is None:
            request = create_user_prompt(image, text), candidates
            logprobs = self._model.score_candidates([request], first_token_only=True)[0]
            self._cache.put(key, logprobs, 1)
        return logprobs
