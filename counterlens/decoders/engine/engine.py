"""The local decoder's interface: generate from a request, or score candidates."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import llguidance.hf
from llguidance import LLTokenizer

from counterlens.decoders.base import TokenCallback
from counterlens.decoders.engine.config import EngineConfig, create_engine_config
from counterlens.decoders.engine.core import EngineCore, PagedEngineCore
from counterlens.decoders.engine.detokenizer import Detokenizer
from counterlens.decoders.engine.encoder_cache import EncoderCache
from counterlens.decoders.engine.grammar import Grammar
from counterlens.decoders.engine.input_processor import InputProcessor, ProcessedPrompt
from counterlens.decoders.engine.request import GenerationState, Request, ScoringState
from counterlens.decoders.models.adapter import ModelAdapter
from counterlens.decoders.models.loaded_model import LoadedModel
from counterlens.decoders.prompting.context_window import get_config_context_length
from counterlens.decoders.prompting.input_processor import BaseInputProcessor
from counterlens.decoders.stats import EngineStats
from counterlens.decoders.types import EngineOutput, GenerationRequest

_NUM_RESCORED_CANDIDATES = 4

TokenIds = tuple[int, ...]


class Engine:
    """Prepares requests on the calling thread, and waits for a core to run them. Concurrent calls share its steps.

    Args:
        name: The model's name.
        adapter: The model. On the paged core it is a `ModelAdapter`.
        kernel: The name of the matrix multiplication kernel, or the quantization method.
        input_processor: Converts prompts to tokens and image features.
        core: Runs the model.
    """

    def __init__(
        self, name: str, adapter: LoadedModel, kernel: str, input_processor: BaseInputProcessor, core: EngineCore
    ) -> None:
        self.name = name
        self.adapter = adapter
        self.kernel = kernel
        self.input_processor = input_processor
        self._core = core
        self._tokenizer = adapter.processor.tokenizer
        self._renderer = adapter.renderer
        self._counters: Counter[str] = Counter()
        self._counters_lock = threading.Lock()

    def generate(self, request: GenerationRequest, on_token: TokenCallback | None = None) -> EngineOutput:
        """Return the output for `request`. `on_token` gets its text on the calling thread; raising cancels it."""
        arrival_time = time.monotonic()
        params = request.sampling_params
        grammar = None if params.schema is None else Grammar(self._grammar_tokenizer, params.schema)
        state = GenerationState(
            self._process_prompts(request),
            request.combiner,
            params,
            Detokenizer(self._tokenizer.backend_tokenizer, () if grammar else params.stop),  # a stop would break JSON
            self._renderer.eos_token_ids,
            grammar,
            forced_token_ids=self._renderer.tokenize_answer_start(params.prefix) if params.prefix else (),
            is_streaming=on_token is not None,
        )
        try:
            return self._run_requests([state], on_token)[0]
        finally:
            if state.first_token_time is not None:
                self._add_to_counters(
                    first_tokens_total=1,
                    time_to_first_token_seconds_total=state.first_token_time - arrival_time,
                    generation_tokens_total=len(state.output_token_ids),
                    draft_tokens_total=state.num_draft_tokens,
                    accepted_draft_tokens_total=state.num_accepted_draft_tokens,
                )

    def score(self, request: GenerationRequest, candidates: Sequence[str]) -> list[float]:
        """Return the combined log-probability that the output for `request` starts with each of `candidates`."""
        return self.score_all([(request, candidates)])[0]

    def score_all(
        self, requests: Sequence[tuple[GenerationRequest, Sequence[str]]], first_token_only: bool = False
    ) -> list[list[float]]:
        """Like `score`, for pairs of a request and its candidates.

        If `first_token_only`, a candidate counts only up to its first token that is not whitespace.
        """
        tokenize = partial(self._renderer.tokenize_answer_start, first_token_only=first_token_only)
        return self._score_token_ids([(request, list(map(tokenize, candidates))) for request, candidates in requests])

    def select_best_candidate(self, request: GenerationRequest, candidates: Sequence[str]) -> tuple[str, float]:
        """Return the most probable of many `candidates`, with its log-probability.

        One step ranks their first tokens. Only the best few that have more tokens are then scored in full.
        """
        tokenize = self._renderer.tokenize_answer_start
        first_scores = self.score_all([(request, candidates)], first_token_only=True)[0]
        ranking = sorted(zip(candidates, first_scores, strict=True), key=lambda item: -item[1])
        scores = {text: score for text, score in ranking if tokenize(text) == tokenize(text, first_token_only=True)}
        best_score = max(scores.values(), default=-math.inf)
        # A candidate is no more probable than its first token.
        contenders = [text for text, score in ranking if text not in scores and score > best_score]
        contenders = contenders[:_NUM_RESCORED_CANDIDATES]
        scores |= dict(zip(contenders, self.score(request, contenders), strict=True))
        return max(scores.items(), key=lambda item: item[1])

    def clear_caches(self) -> None:
        """Empty the in-memory image and prefix caches."""
        self.input_processor.clear_caches()
        self._core.clear_caches()

    def get_stats(self) -> EngineStats:
        """Return a snapshot of the statistics, without waiting for a step."""
        with self._counters_lock:
            return replace(self._core.get_stats(), **self.input_processor.get_encoder_stats(), **self._counters)

    def _score_token_ids(self, requests: Sequence[tuple[GenerationRequest, list[TokenIds]]]) -> list[list[float]]:
        states_by_request = [self._create_scoring_states(request, candidates) for request, candidates in requests]
        results = iter(self._run_requests([state for states in states_by_request for state in states]))
        all_scores = []
        for (_, candidates), states in zip(requests, states_by_request, strict=True):
            last_token_logprobs: dict[TokenIds, float] = {}
            for state in states:
                first_length = len(state.output_token_ids) + 1 - state.num_logits
                rows = zip(state.target_token_ids, next(results), strict=True)
                for length, (target_ids, logprobs) in enumerate(rows, first_length):
                    for target_id, logprob in zip(target_ids, logprobs, strict=True):
                        last_token_logprobs[*state.output_token_ids[:length], target_id] = logprob
            all_scores.append(
                [sum(last_token_logprobs[ids[: index + 1]] for index in range(len(ids))) for ids in candidates]
            )
        return all_scores

    def _create_scoring_states(self, request: GenerationRequest, candidates: list[TokenIds]) -> list[ScoringState]:
        """Cover the trie of `candidates` with disjoint paths. A path finds its ancestors in the prefix cache."""
        if not candidates:
            return []
        prompts = self._process_prompts(request)
        children: dict[TokenIds, dict[int, None]] = defaultdict(dict)
        for token_ids in candidates:
            for index, token_id in enumerate(token_ids):
                children[token_ids[:index]][token_id] = None
        states = []
        for leaf in sorted(children, key=len, reverse=True):
            path = [leaf[:length] for length in range(len(leaf) + 1) if leaf[:length] in children]
            if path:
                target_token_ids = [list(children.pop(prefix)) for prefix in path]
                states.append(ScoringState(prompts, request.combiner, leaf, target_token_ids))
        return states

    def _process_prompts(self, request: GenerationRequest) -> list[ProcessedPrompt]:
        return [self.input_processor.process(prompt, request.sampling_params.thinking) for prompt in request.streams]

    def _run_requests(self, requests: Sequence[Request], on_token: TokenCallback | None = None) -> list[Any]:
        for request in requests:
            max_prompt_length = max(len(prompt.token_ids) for prompt in request.prompts)
            request.limit_output_length(self.input_processor.context_length - max_prompt_length)
        self._core.add_requests(requests)
        try:
            return [request.wait_for_result(on_token) for request in requests]
        finally:
            for request in requests:
                request.is_finished = True  # cancels it if an exception ended the wait
            num_prompt_tokens = sum(len(prompt.token_ids) for request in requests for prompt in request.prompts)
            self._add_to_counters(requests_total=len(requests), prompt_tokens_total=num_prompt_tokens)

    def _add_to_counters(self, **increments: float) -> None:
        with self._counters_lock:
            self._counters.update(increments)

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        vocabulary_size = max(self.adapter.model.config.get_text_config(decoder=True).vocab_size, len(self._tokenizer))
        return llguidance.hf.from_tokenizer(self._tokenizer, vocabulary_size, self._renderer.eos_token_ids)


def create_paged_engine(
    name: str,
    adapter: ModelAdapter,
    kernel: str,
    fingerprint: str,
    use_cuda_graphs: bool = True,
    config: EngineConfig | None = None,
) -> Engine:
    """Return an `Engine` on a `PagedEngineCore`.

    Args:
        name: The model's name.
        adapter: The loaded model.
        kernel: The name of the matrix multiplication kernel, or the quantization method.
        fingerprint: Identifies the weights and kernels, in the keys of image features on disk.
        use_cuda_graphs: Whether the default `config` captures steps, if the model is on one CUDA device.
        config: The limits. By default they follow the device.
    """
    config = config or create_engine_config(adapter, get_config_context_length(adapter.model.config), use_cuda_graphs)
    input_processor = InputProcessor(EncoderCache(adapter, fingerprint, config))
    return Engine(name, adapter, kernel, input_processor, PagedEngineCore(adapter, config))
