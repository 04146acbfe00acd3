"""The request and output types of the decoders."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from counterlens.decoders.combiners import LogitsCombiner, select_single_stream
from counterlens.decoders.messages import Prompt


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled, and when generation stops.

    Attributes:
        max_tokens: The maximum number of output tokens.
        temperature: The sampling temperature. 0 is greedy decoding.
        top_p: The cumulative probability of the tokens that are sampled from.
        seed: The seed of this request's random generator.
        stop: Strings that end the output and are excluded from it.
        schema: A JSON schema that the output must follow.
        prefix: Text that the output is forced to start with.
        frequency_penalty: Subtracted from a token's combined score for each time that it occurs in the output.
        presence_penalty: Subtracted from the combined score of each token that occurs in the output.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the tokens in a stream's
            prompt and output. None selects the checkpoint's own value.
        top_k: The number of most probable tokens that are sampled from. 0 is all, or the checkpoint's own value.
        top_logprobs: The number of most probable alternatives that each `OutputToken` reports.
        stop_token_ids: Tokens that end the output as an end-of-sequence token does.
        suppressed_token_ids: Tokens that are never sampled, besides those that the checkpoint suppresses.
        thinking: Generate the model's thought instead of its answer. It has no effect unless the model
            `supports_thinking`.
    """

    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    prefix: str = ""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    top_k: int = 0
    top_logprobs: int = 0
    stop_token_ids: tuple[int, ...] = ()
    suppressed_token_ids: tuple[int, ...] = ()
    thinking: bool = False

    @property
    def is_unconstrained_greedy(self) -> bool:
        """Whether decoding is greedy, with no constraint other than `max_tokens`."""
        return self == SamplingParams(self.max_tokens, top_p=self.top_p, seed=self.seed)


@dataclass(frozen=True)
class GenerationRequest:
    """A request to the engine.

    Attributes:
        streams: Prompts that share each next token.
        combiner: Maps the streams' log-probabilities to the scores that tokens are sampled from.
        sampling_params: How tokens are sampled.
    """

    streams: tuple[Prompt, ...]
    combiner: LogitsCombiner = select_single_stream
    sampling_params: SamplingParams = SamplingParams()


@dataclass(frozen=True)
class TokenLogprob:
    """An alternative for a generated token.

    Attributes:
        id: Its index in the vocabulary.
        text: Its text.
        logprob: Its log-probability under the combined distribution.
    """

    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class OutputToken:
    """A generated token.

    Attributes:
        id: Its index in the vocabulary.
        text: The text that it adds to the output.
        logprob: Its log-probability under the combined distribution.
        stream_logprobs: Its log-probability in each stream.
        top_logprobs: The `SamplingParams.top_logprobs` most probable tokens at its position, in descending order.
    """

    id: int
    text: str
    logprob: float
    stream_logprobs: tuple[float, ...]
    top_logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class EngineOutput:
    """The engine's result for a `GenerationRequest`.

    Attributes:
        text: The decoded output.
        tokens: The output tokens, including the end-of-sequence token if there was one.
        finish: Whether an end-of-sequence token, a stop string or the token limit ended the output.
        prompt_tokens: The number of tokens in the longest stream's prompt.
    """

    text: str
    tokens: tuple[OutputToken, ...]
    finish: Literal["end", "stop", "length"]
    prompt_tokens: int


@dataclass(frozen=True)
class CompletionOutput:
    """A completion from a local or remote model.

    Attributes:
        text: The decoded output.
        token_count: The number of output tokens, or None if the model does not report it.
        cut_off: Whether the token limit truncated the output.
        tokens: The output tokens. Empty for a remote model.
        prompt_tokens: The number of prompt tokens, or None if the model does not report it.
    """

    text: str
    token_count: int | None
    cut_off: bool
    tokens: tuple[OutputToken, ...] = ()
    prompt_tokens: int | None = None

    def is_complete_within(self, sampling_params: SamplingParams) -> bool:
        """Return whether the output is complete and within `sampling_params.max_tokens`."""
        return not self.cut_off and len(self.tokens) <= sampling_params.max_tokens

    @property
    def confidence(self) -> float | None:
        """The probability of the least probable token, or None if `tokens` is empty."""
        if not self.tokens:
            return None
        return math.exp(min(token.logprob for token in self.tokens))


@dataclass(frozen=True)
class PromptAttribution:
    """How much each prompt token contributes to an output through attention.

    Attributes:
        token_ids: The prompt's tokens.
        scores: The contribution of each token.
        image_score: The sum of `scores` over the image tokens.
    """

    token_ids: list[int]
    scores: list[float]
    image_score: float


@dataclass(frozen=True)
class ModelInfo:
    """How a local model was loaded.

    Attributes:
        name: The Hugging Face name or the directory.
        model_type: The `model_type` of its configuration.
        backend: "fast" for the paged core, or "general" for the model's own forward pass and cache.
        device: The device of its first parameter.
        dtype: The data type of its activations.
        kernel: The name of the matrix multiplication kernel, or the quantization method.
        memory_bytes: The memory in use on `device`.
    """

    name: str
    model_type: str
    backend: str
    device: str
    dtype: str
    kernel: str
    memory_bytes: int
