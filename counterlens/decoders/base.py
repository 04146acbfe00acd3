"""The protocols through which everything above `decoders` uses a model."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from counterlens.decoders.combiners import LogitsCombiner
from counterlens.decoders.messages import Prompt
from counterlens.decoders.types import CompletionOutput, PromptAttribution, SamplingParams

# Receives each piece of decoded text, or "" while the request waits. An exception cancels the request.
TokenCallback = Callable[[str], None]


class TextGenerator(Protocol):
    """A model that generates text from one prompt. Local and remote models implement it."""

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams, on_token: TokenCallback | None = None
    ) -> CompletionOutput:
        """Generate a completion of `prompt` under `sampling_params`, and pass its text to `on_token`."""


class CandidateScorer(Protocol):
    """A model that gives the log-probabilities of candidate answers."""

    def score_candidates(
        self, requests: Sequence[tuple[Prompt, Sequence[str]]], first_token_only: bool = False
    ) -> list[list[float]]:
        """Return the log-probability that the completion starts with each candidate.

        Args:
            requests: Pairs of a prompt and its candidates. They run as one batch.
            first_token_only: Score only the first token of each candidate, which takes one step.
        """

    def select_best_candidate(self, prompt: Prompt, candidates: Sequence[str]) -> tuple[str, float]:
        """Return the most probable of `candidates` for `prompt`, with its log-probability."""


class MultiStreamGenerator(Protocol):
    """A model that decodes one completion from several prompts, as RED and VCD require."""

    def generate_combined(
        self,
        streams: tuple[Prompt, ...],
        combiner: LogitsCombiner,
        sampling_params: SamplingParams,
        on_token: TokenCallback | None = None,
    ) -> CompletionOutput:
        """Generate a completion whose every token is chosen from `combiner`'s scores over `streams`."""


@runtime_checkable
class LocalModel(TextGenerator, CandidateScorer, MultiStreamGenerator, Protocol):
    """A model whose tokenizer and log-probabilities are available."""

    @property
    def default_image_edge(self) -> int:
        """The longest edge, in pixels, of an image whose `edge` is None."""

    @property
    def max_image_edge(self) -> int:
        """The edge, in pixels, beyond which the model's processor discards an image's detail."""

    @property
    def context_length(self) -> int:
        """The maximum number of prompt and output tokens. A longer prompt raises `ContextLengthError`."""

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in `text`, without special tokens."""


@runtime_checkable
class AttentionAttributor(Protocol):
    """A model that attributes an output to the tokens of its prompt."""

    def tokenize_prompt(self, prompt: Prompt) -> list[int]:
        """Return the token ids of `prompt`, with its chat template and image tokens."""

    def compute_attribution(self, prompt: Prompt, output_token_ids: Sequence[int]) -> PromptAttribution:
        """Return each `prompt` token's contribution to `output_token_ids`, as in section 2.3 of the RED paper."""
