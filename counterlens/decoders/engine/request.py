"""The state of a request after the logits. It is independent of the KV cache, so any engine core can drive it."""

import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np
import torch

from counterlens.decoders.base import TokenCallback
from counterlens.decoders.combiners import LogitsCombiner
from counterlens.decoders.engine.detokenizer import Detokenizer
from counterlens.decoders.engine.grammar import Grammar
from counterlens.decoders.engine.input_processor import ProcessedPrompt
from counterlens.decoders.engine.ngram_proposer import propose_continuation
from counterlens.decoders.types import EngineOutput, OutputToken, SamplingParams, TokenLogprob
from counterlens.errors import DecodingError

_MIN_TEMPERATURE = 1e-5  # lower temperatures are greedy; dividing by them would overflow
_MAX_NUM_FORCED_DRAFT_TOKENS = 32


class Request(ABC):
    """Streams that share their output tokens.

    An engine core runs each of `prompts`, followed by `output_token_ids` and any draft tokens, and passes the logits
    of the last `num_logits` positions to `process_logits`. It repeats that until `is_finished`.

    Attributes:
        prompts: One prompt for each stream.
        combiner: Maps the streams' log-probabilities to one set of scores.
        output_token_ids: The tokens that follow every prompt.
        is_finished: Whether the request has completed, failed or been cancelled.
    """

    def __init__(self, prompts: Sequence[ProcessedPrompt], combiner: LogitsCombiner) -> None:
        self.prompts = prompts
        self.combiner = combiner
        self.output_token_ids: list[int] = []
        self.is_finished = False
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()  # text deltas, then a result or an exception

    @property
    @abstractmethod
    def num_logits(self) -> int:
        """The number of final positions whose logits the next step must return, in each stream."""

    @abstractmethod
    def limit_output_length(self, max_num_tokens: int) -> None:
        """Make at most `max_num_tokens` follow the prompts, or raise `DecodingError` if the request needs more."""

    def propose_draft_tokens(self, max_num_tokens: int) -> list[int]:
        """Return tokens for the next step to compute after `output_token_ids`. Calling this is optional."""
        return []

    def finish(self, result: Any) -> None:
        """End the request with `result`. If that is an exception, `wait_for_result` raises it."""
        self.is_finished = True
        self._events.put(result)

    def wait_for_result(self, on_token: TokenCallback | None = None) -> Any:
        """Block until the request ends, and pass each text delta to `on_token` on the calling thread."""
        event = self._events.get()
        while isinstance(event, str):
            if on_token:
                on_token(event)
            event = self._events.get()
        if isinstance(event, Exception):
            raise event
        return event


class ScoringState(Request):
    """Reads log-probabilities along one continuation of the prompts, in one forward pass.

    The result is a list with the log-probabilities of each of `target_token_ids`.

    Args:
        prompts: One prompt for each stream.
        combiner: Maps the streams' log-probabilities to one set of scores.
        continuation: The tokens that follow the prompts.
        target_token_ids: For each of the last positions, the next tokens to score.
    """

    def __init__(
        self,
        prompts: Sequence[ProcessedPrompt],
        combiner: LogitsCombiner,
        continuation: Sequence[int],
        target_token_ids: list[list[int]],
    ) -> None:
        super().__init__(prompts, combiner)
        self.output_token_ids = list(continuation)
        self.target_token_ids = target_token_ids

    @property
    def num_logits(self) -> int:
        return len(self.target_token_ids)

    def limit_output_length(self, max_num_tokens: int) -> None:
        if len(self.output_token_ids) >= max_num_tokens:
            raise DecodingError(
                f"the prompt and a candidate together exceed the context: the candidate has "
                f"{len(self.output_token_ids) + 1} tokens, and there is room for {max_num_tokens}"
            )


class GenerationState(Request):
    """Generates an `EngineOutput`.

    Args:
        prompts: One prompt for each stream.
        combiner: Maps the streams' log-probabilities to the scores that tokens are sampled from.
        sampling_params: How tokens are sampled.
        detokenizer: Decodes the output and finds the stop strings.
        eos_token_ids: The tokens that end the output.
        grammar: Constrains the output, if it is not None.
        forced_token_ids: The first output tokens, which are not sampled.
        is_streaming: Whether text deltas are reported.
    """

    def __init__(
        self,
        prompts: Sequence[ProcessedPrompt],
        combiner: LogitsCombiner,
        sampling_params: SamplingParams,
        detokenizer: Detokenizer,
        eos_token_ids: Collection[int],
        grammar: Grammar | None = None,
        forced_token_ids: Sequence[int] = (),
        is_streaming: bool = False,
    ) -> None:
        super().__init__(prompts, combiner)
        self.sampling_params = sampling_params
        self.grammar = grammar
        self.forced_token_ids = forced_token_ids
        self.draft_token_ids: list[int] = []
        self.num_draft_tokens = 0
        self.num_accepted_draft_tokens = 0
        self.first_token_time: float | None = None
        self.is_greedy = sampling_params.temperature < _MIN_TEMPERATURE
        self.has_repetition_penalty = sampling_params.repetition_penalty not in (None, 1)
        self.has_output_penalties = bool(sampling_params.frequency_penalty or sampling_params.presence_penalty)
        self.generator = torch.Generator()  # on the CPU and private, so that a seed gives the same draws in any batch
        self.generator.manual_seed(self.generator.seed() if sampling_params.seed is None else sampling_params.seed)
        self._detokenizer = detokenizer
        self._eos_token_ids = {*eos_token_ids, *sampling_params.stop_token_ids}
        self._is_streaming = is_streaming
        self._max_tokens = sampling_params.max_tokens
        self._output_tokens: list[OutputToken] = []
        self._draft_source = np.array(prompts[-1].token_ids)  # RED's last stream holds the rationale

    @property
    def num_logits(self) -> int:
        return 1 + len(self.draft_token_ids)

    def limit_output_length(self, max_num_tokens: int) -> None:
        self._max_tokens = min(self._max_tokens, max_num_tokens)

    def propose_draft_tokens(self, max_num_tokens: int) -> list[int]:
        """Return the remaining forced tokens, or else at most `max_num_tokens` that continue a copy of the prompt."""
        num_output_tokens = len(self.output_token_ids)
        draft_token_ids = []
        # The sampler would need the state after each draft token for any of these.
        if self.is_greedy and not (self.grammar or self.has_repetition_penalty or self.has_output_penalties):
            draft_token_ids = list(self.forced_token_ids[num_output_tokens:][:_MAX_NUM_FORCED_DRAFT_TOKENS])
            if max_num_tokens and not draft_token_ids:
                draft_token_ids = propose_continuation(self._draft_source, self.output_token_ids, max_num_tokens)
        self.draft_token_ids = draft_token_ids[: max(0, self._max_tokens - num_output_tokens - 1)]
        return self.draft_token_ids

    def accept_tokens(self, samples: Sequence[tuple[int, float, list[float], list[tuple[int, float]]]]) -> None:
        """Append the token sampled at each of `num_logits` positions, up to the first that contradicts the draft.

        Each of `samples` is a token id, its log-probability, that in each stream, and the most probable alternatives.
        """
        draft_token_ids, self.draft_token_ids = self.draft_token_ids, []
        self.num_draft_tokens += len(draft_token_ids)
        self.first_token_time = self.first_token_time or time.monotonic()
        for index, (token_id, logprob, stream_logprobs, alternatives) in enumerate(samples):
            finish_reason = self._append_token(token_id, logprob, stream_logprobs, alternatives)
            is_draft_accepted = draft_token_ids[index : index + 1] == [token_id]
            self.num_accepted_draft_tokens += is_draft_accepted
            if self._is_streaming and (delta := self._detokenizer.get_next_delta(is_final=bool(finish_reason))):
                self._events.put(delta)
            if finish_reason:
                num_prompt_tokens = max(len(prompt.token_ids) for prompt in self.prompts)
                self.finish(
                    EngineOutput(self._detokenizer.text, tuple(self._output_tokens), finish_reason, num_prompt_tokens)
                )
            if finish_reason or not is_draft_accepted:
                return

    def _append_token(
        self, token_id: int, logprob: float, stream_logprobs: list[float], alternatives: list[tuple[int, float]]
    ) -> Literal["end", "stop", "length"] | None:
        """Append one token, and return the reason if it ends the output."""
        is_eos = token_id in self._eos_token_ids
        text = "" if is_eos else self._detokenizer.add_token(token_id)
        top_logprobs = tuple(
            TokenLogprob(other_id, self._detokenizer.decode_token(other_id), other_logprob)
            for other_id, other_logprob in alternatives
        )
        self._output_tokens.append(OutputToken(token_id, text, logprob, tuple(stream_logprobs), top_logprobs))
        self.output_token_ids.append(token_id)
        if is_eos:
            return "end"
        if self.grammar:
            self.grammar.accept_token(token_id)
            if self.grammar.is_terminated:
                return "end"
        if self._detokenizer.is_stopped:
            return "stop"
        return "length" if len(self.output_token_ids) >= self._max_tokens else None
