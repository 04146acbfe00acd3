"""A cache through which several methods, or several values of λ, share their common model calls."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_protocol_members

from torch import Tensor

from counterlens.decoders.base import LocalModel, TextGenerator, TokenCallback
from counterlens.decoders.combiners import LogitsCombiner, select_single_stream
from counterlens.decoders.messages import Prompt
from counterlens.decoders.types import CompletionOutput, OutputToken, SamplingParams
from counterlens.runtime.caches import MIB, MemoryCache

logger = logging.getLogger(__name__)

_BYTES_PER_REPR_CHARACTER = 4  # an estimate of a response's size in memory


class ResponseCache:
    """Completions and candidate scores by request. Pass `wrap_model` to each `GraphContext` that is to share them.

    Args:
        swept_combiners: Combiners that will be requested for the same streams, such as RED at each λ of a sweep.
    """

    def __init__(self, swept_combiners: tuple[LogitsCombiner, ...] = ()) -> None:
        self.swept_combiners = swept_combiners
        self._responses: MemoryCache[Any] = MemoryCache(128 * MIB)

    def wrap_model(self, model: TextGenerator, name: Hashable) -> TextGenerator:
        """Return `model` with its completions cached under `name`."""
        if isinstance(model, LocalModel):
            return _CachedLocalModel(model, name, self)
        return _CachedTextGenerator(model, name, self)

    def get_or_compute[Response](self, key: Hashable, compute: Callable[[], Response]) -> Response:
        """Return the response cached under `key`. On a miss, call `compute` and cache its result."""
        response = self._responses.get(key)
        logger.debug("Response cache %s", "miss" if response is None else "hit")
        if response is None:
            response = compute()
            self.put(key, response)
        return response

    def put(self, key: Hashable, response: Any) -> None:
        """Cache `response` under `key`."""
        self._responses.put(key, response, _BYTES_PER_REPR_CHARACTER * len(repr(response)) + len(repr(key)))


@dataclass(frozen=True)
class _CachedTextGenerator:
    model: TextGenerator
    name: Hashable
    cache: ResponseCache

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams, on_token: TokenCallback | None = None
    ) -> CompletionOutput:
        key = _create_cache_key(self.name, (prompt,), select_single_stream, repr(sampling_params))
        return self.cache.get_or_compute(key, lambda: self.model.generate(prompt, sampling_params, on_token))


class _CachedLocalModel:
    """A proxy that caches greedy completions and scores, and delegates the rest of `LocalModel` to `model`."""

    def __init__(self, model: LocalModel, name: Hashable, cache: ResponseCache) -> None:
        self._model = model
        self._name = name
        self._cache = cache
        # isinstance() against a protocol ignores __getattr__, so its members must be real attributes.
        for member in get_protocol_members(LocalModel) - {"generate", "generate_combined", "score_candidates"}:
            setattr(self, member, getattr(model, member))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams, on_token: TokenCallback | None = None
    ) -> CompletionOutput:
        if sampling_params.temperature:
            return self._model.generate(prompt, sampling_params, on_token)
        return _CachedTextGenerator(self._model, self._name, self._cache).generate(prompt, sampling_params, on_token)

    def generate_combined(
        self,
        streams: tuple[Prompt, ...],
        combiner: LogitsCombiner,
        sampling_params: SamplingParams,
        on_token: TokenCallback | None = None,
    ) -> CompletionOutput:
        """Also cache the completion for each swept combiner that selects the same token at every step."""
        if sampling_params.temperature:
            return self._model.generate_combined(streams, combiner, sampling_params, on_token)
        swept_combiners = []
        if combiner in self._cache.swept_combiners and sampling_params.is_unconstrained_greedy:
            swept_combiners = [other for other in self._cache.swept_combiners if other is not combiner]
        recorder = _SweepRecorder(combiner, swept_combiners)
        step_combiner = recorder.combine if swept_combiners else combiner
        completion = self._cache.get_or_compute(
            _create_cache_key(self._name, streams, combiner, repr(sampling_params)),
            lambda: self._model.generate_combined(streams, step_combiner, sampling_params, on_token),
        )
        for other in swept_combiners:
            if tokens := recorder.rescore_tokens(other, completion.tokens):
                key = _create_cache_key(self._name, streams, other, repr(sampling_params))
                self._cache.put(key, replace(completion, tokens=tokens))
        return completion

    def score_candidates(
        self, requests: Sequence[tuple[Prompt, Sequence[str]]], first_token_only: bool = False
    ) -> list[list[float]]:
        prompts = tuple(prompt for prompt, _ in requests)
        candidates = tuple(tuple(texts) for _, texts in requests)
        key = _create_cache_key(self._name, prompts, candidates, first_token_only)
        scores = self._cache.get_or_compute(key, lambda: self._model.score_candidates(requests, first_token_only))
        return [list(row) for row in scores]


class _SweepRecorder:
    """Combines with `combiner`, and records the positions at which each of `others` selects the same token."""

    def __init__(self, combiner: LogitsCombiner, others: Sequence[LogitsCombiner]) -> None:
        self._combiner = combiner
        # A position is identified by its token and that token's log-probabilities, whatever the order of the calls.
        self._logprobs: dict[LogitsCombiner, dict[tuple[float, ...], float]] = {other: {} for other in others}

    def combine(self, stream_logprobs: Tensor) -> Tensor:
        for position in stream_logprobs.reshape(len(stream_logprobs), -1, stream_logprobs.shape[-1]).unbind(1):
            token_id = int(self._combiner(position).argmax())
            key = token_id, *position[:, token_id].tolist()
            for other, logprobs in self._logprobs.items():
                best = other(position).log_softmax(0).max(0)
                if best.indices == token_id:
                    logprobs[key] = float(best.values)
        return self._combiner(stream_logprobs)

    def rescore_tokens(self, other: LogitsCombiner, tokens: Sequence[OutputToken]) -> tuple[OutputToken, ...]:
        """Return `tokens` with their log-probabilities under `other`, or nothing unless it selects all of them."""
        try:
            logprobs = self._logprobs[other]
            return tuple(replace(token, logprob=logprobs[token.id, *token.stream_logprobs]) for token in tokens)
        except KeyError:
            return ()


def _create_cache_key(model_name: Hashable, prompts: tuple[Prompt, ...], *parameters: Hashable) -> Hashable:
    """Images enter by digest, so that the cache does not keep their bytes alive."""
    messages = [
        [
            (message.role, [part if isinstance(part, str) else (part.digest, part.edge) for part in message.parts])
            for message in prompt
        ]
        for prompt in prompts
    ]
    return model_name, repr(messages), *parameters
