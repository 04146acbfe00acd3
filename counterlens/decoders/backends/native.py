"""The backend for a local model, on the inference engine.

Modules that import transformers, which takes seconds, are imported where they are first needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from counterlens.decoders.base import TokenCallback
from counterlens.decoders.combiners import LogitsCombiner, select_single_stream
from counterlens.decoders.messages import Prompt
from counterlens.decoders.stats import EngineStats
from counterlens.decoders.types import CompletionOutput, GenerationRequest, ModelInfo, PromptAttribution, SamplingParams
from counterlens.images.loading import ImageInput
from counterlens.runtime.devices import get_memory_usage

if TYPE_CHECKING:
    from counterlens.decoders.engine.engine import Engine
    from counterlens.decoders.verification import CheckResult


@dataclass(frozen=True)
class NativeBackend:
    """Implements `LocalModel` and `AttentionAttributor`.

    Attributes:
        engine: The engine that runs the model. Only `decoders` may use it.
    """

    engine: Engine

    @property
    def default_image_edge(self) -> int:
        """The longest edge, in pixels, of an image whose `edge` is None."""
        return self.engine.adapter.default_image_edge

    @property
    def max_image_edge(self) -> int:
        """The edge, in pixels, beyond which the model's processor discards an image's detail."""
        return self.engine.adapter.image_resizer.max_edge

    @property
    def context_length(self) -> int:
        """The maximum number of prompt and output tokens. A longer prompt raises `ContextLengthError`."""
        return self.engine.input_processor.context_length

    @property
    def supports_thinking(self) -> bool:
        """Whether `SamplingParams.thinking` makes the model generate a thought."""
        return self.engine.adapter.renderer.thinking_format is not None

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams, on_token: TokenCallback | None = None
    ) -> CompletionOutput:
        """Generate a completion of `prompt` under `sampling_params`, and pass its text to `on_token`."""
        return self.generate_combined((prompt,), select_single_stream, sampling_params, on_token)

    def generate_combined(
        self,
        streams: tuple[Prompt, ...],
        combiner: LogitsCombiner,
        sampling_params: SamplingParams,
        on_token: TokenCallback | None = None,
    ) -> CompletionOutput:
        """Generate a completion whose every token is chosen from `combiner`'s scores over `streams`."""
        request = GenerationRequest(streams, combiner, self._apply_checkpoint_settings(sampling_params))
        output = self.engine.generate(request, on_token)
        return CompletionOutput(
            text=output.text,
            token_count=len(output.tokens),
            cut_off=output.finish == "length",
            tokens=output.tokens,
            prompt_tokens=output.prompt_tokens,
        )

    def score_candidates(
        self, requests: Sequence[tuple[Prompt, Sequence[str]]], first_token_only: bool = False
    ) -> list[list[float]]:
        """Return the log-probability that the completion starts with each candidate, capitalized as a sentence is.

        Args:
            requests: Pairs of a prompt and its candidates. They run as one batch.
            first_token_only: Score only the first token of each candidate, which takes one step.
        """
        engine_requests = [(GenerationRequest((prompt,)), _capitalize_all(texts)) for prompt, texts in requests]
        return self.engine.score_all(engine_requests, first_token_only)

    def select_best_candidate(self, prompt: Prompt, candidates: Sequence[str]) -> tuple[str, float]:
        """Return the most probable of `candidates` for `prompt`, capitalized, with its log-probability."""
        return self.engine.select_best_candidate(GenerationRequest((prompt,)), _capitalize_all(candidates))

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in `text`, without special tokens."""
        return len(self.tokenize(text))

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text`, without special tokens."""
        return self.engine.adapter.renderer.tokenize(text)

    def count_prompt_tokens(self, prompt: Prompt) -> int:
        """Return the number of tokens in `prompt`, with its chat template and image tokens."""
        return self.engine.input_processor.count_tokens(prompt)

    def tokenize_prompt(self, prompt: Prompt) -> list[int]:
        """Return the token ids of `prompt`, with its chat template and image tokens."""
        return self.engine.input_processor.process(prompt).token_ids

    def compute_attribution(self, prompt: Prompt, output_token_ids: Sequence[int]) -> PromptAttribution:
        """Return each `prompt` token's contribution to `output_token_ids`, as in section 2.3 of the RED paper."""
        from counterlens.decoders.attribution import compute_contributions

        token_ids, scores = compute_contributions(self.engine, prompt, output_token_ids)
        image_token_id = self.engine.adapter.model.config.image_token_id
        image_mask = [token_id == image_token_id for token_id in token_ids]
        return PromptAttribution(token_ids, scores.tolist(), float(scores[image_mask].sum()))

    def get_model_info(self) -> ModelInfo:
        """Return the model's architecture, device, kernel and memory usage."""
        from counterlens.decoders.models.adapter import ModelAdapter

        model = self.engine.adapter.model
        return ModelInfo(
            name=self.engine.name,
            model_type=model.config.model_type,
            backend="fast" if isinstance(self.engine.adapter, ModelAdapter) else "general",
            device=str(model.device),
            dtype=str(model.dtype),
            kernel=self.engine.kernel,
            memory_bytes=get_memory_usage(model.device),
        )

    def get_stats(self) -> EngineStats:
        """Return a snapshot of the engine's statistics, without waiting for a step."""
        return self.engine.get_stats()

    def run_checks(self, image: ImageInput) -> dict[str, CheckResult]:
        """Check decoding, scoring, a conversation and JSON output on `image`, and return the results by name."""
        from counterlens.decoders.verification import EngineVerifier

        return EngineVerifier(self.engine, image).run_checks()

    def close(self) -> None:
        """Let the model be freed as soon as no backend references it. Other users of the model are unaffected."""
        from counterlens.decoders.loading import release_engine

        release_engine(self.engine)

    def _apply_checkpoint_settings(self, params: SamplingParams) -> SamplingParams:
        """Return `params` with the checkpoint's generation settings where it has none, and the end of a thought."""
        adapter = self.engine.adapter
        config = adapter.model.generation_config
        banned_token_ids = [token_ids[0] for token_ids in config.bad_words_ids or () if len(token_ids) == 1]
        params = replace(
            params,
            repetition_penalty=params.repetition_penalty or config.repetition_penalty,
            top_k=params.top_k or config.top_k or 0,
            suppressed_token_ids=(*params.suppressed_token_ids, *(config.suppress_tokens or ()), *banned_token_ids),
        )
        thinking_format = adapter.renderer.thinking_format
        if not (params.thinking and thinking_format):
            return params
        return replace(
            params,
            stop=(*params.stop, thinking_format.thought_end),
            stop_token_ids=(*params.stop_token_ids, *adapter.renderer.get_thought_end_token_ids()),
        )


def load_native_backend(
    model: str | None = None,
    precision: str = "fast",
    device: str = "auto",
    compiled: bool = False,
    backend: str = "auto",
) -> NativeBackend:
    """Load a local model. `model`, `precision`, `device`, `compiled` and `backend` are the `Settings` fields."""
    from counterlens.decoders.loading import load_engine

    return NativeBackend(load_engine(model, precision, device, compiled, backend))


def _capitalize_all(candidates: Sequence[str]) -> list[str]:
    return [candidate[:1].upper() + candidate[1:] for candidate in candidates]
