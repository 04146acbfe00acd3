"""Compares an engine with transformers' uncached forward pass, on the loaded weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from counterlens.decoders.attention.interface import ATTENTION_IMPLEMENTATION
from counterlens.decoders.combiners import create_red_combiner
from counterlens.decoders.engine.engine import Engine
from counterlens.decoders.general.input_processor import GeneralInputProcessor
from counterlens.decoders.messages import Message, Prompt, create_user_prompt
from counterlens.decoders.models.adapter import ModelAdapter
from counterlens.decoders.reference import compute_uncached_logprobs
from counterlens.decoders.types import GenerationRequest, SamplingParams
from counterlens.errors import format_error
from counterlens.images.loading import ImageInput
from counterlens.runtime.compute_thread import run_on_compute_thread

EXACT_TOLERANCE = 0.005
FAST_TOLERANCE = 0.5
_QUESTION = "Name the shapes and their colours."
_RATIONALE = f"Context: There is a purple triangle and a yellow heart.\n{_QUESTION}"
_CANDIDATES = ("Yes", "No", "1", "2")
_CONVERSATION_TEXTS = ("Be brief.", "This is my drawing.", "Look at it closely.", "I see it.", "Answer in English.")
_SCHEMA = {
    "type": "object",
    "properties": {"color": {"enum": ["red", "green", "blue"]}},
    "required": ["color"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check.

    Attributes:
        max_difference: The largest error of a log-probability, or None if the check measured none.
        error: What went wrong, other than a large difference. Empty if nothing did.
    """

    max_difference: float | None = None
    error: str = ""

    def is_passed(self, is_exact: bool) -> bool:
        """Return whether the check passed, with the tolerance of precision "exact" if `is_exact`, else of "fast"."""
        tolerance = EXACT_TOLERANCE if is_exact else FAST_TOLERANCE
        return not self.error and (self.max_difference or 0) < tolerance


class EngineVerifier:
    """Checks `engine` with fixed questions about `image`."""

    def __init__(self, engine: Engine, image: ImageInput) -> None:
        self._engine = engine
        self._image = image
        self._reference_processor = GeneralInputProcessor(engine.adapter)

    def run_checks(self) -> dict[str, CheckResult]:
        """Return the result of each check by name. A check that raises an exception fails, and the others still run."""
        checks = {
            "lambda_0": lambda: self.check_red(0),
            "red": lambda: self.check_red(1),
            "candidates": self.check_candidate_scores,
            "conversation": self.check_conversation,
            "json": self.check_json_output,
        }
        results = {}
        for name, run_check in checks.items():
            try:
                results[name] = run_check()
            except Exception as error:
                results[name] = CheckResult(error=format_error(error))
        return results

    def check_red(self, rationale_weight: float) -> CheckResult:
        """Compare RED's log-probabilities and choice of tokens, at λ=`rationale_weight`."""
        streams = create_user_prompt(self._image, _QUESTION), create_user_prompt(_RATIONALE)
        return self._compare_generation(
            GenerationRequest(streams, create_red_combiner(rationale_weight), SamplingParams(max_tokens=8))
        )

    def check_candidate_scores(self) -> CheckResult:
        """Compare the scores of a few candidates, which must also be distinguishable by their first tokens."""
        prompt = create_user_prompt(self._image, "Is there a circle?")
        renderer = self._engine.adapter.renderer
        if len({renderer.tokenize_answer_start(text, first_token_only=True) for text in _CANDIDATES}) < len(
            _CANDIDATES
        ):
            return CheckResult(error=f"the candidates {', '.join(_CANDIDATES)} do not start with different tokens")
        scores = self._engine.score(GenerationRequest((prompt,)), _CANDIDATES)
        reference_logprobs: dict[tuple[int, ...], Tensor] = {}  # by the tokens that are read
        differences = []
        for text, score in zip(_CANDIDATES, scores, strict=True):
            token_ids = renderer.tokenize_answer_start(text)
            if token_ids[:-1] not in reference_logprobs:
                reference_logprobs[token_ids[:-1]] = self._compute_reference_logprobs(prompt, token_ids)
            reference_score = reference_logprobs[token_ids[:-1]][range(len(token_ids)), token_ids].sum()
            differences.append((reference_score - score).abs() / len(token_ids))
        return CheckResult(float(torch.stack(differences).max()))

    def check_conversation(self) -> CheckResult:
        """Check that repeated roles and a late system message are all rendered, and compare the answer."""
        system_text, first_text, second_text, assistant_text, late_system_text = _CONVERSATION_TEXTS
        prompt = (
            Message("system", (system_text,)),
            Message("user", (self._image, first_text)),
            Message("user", (second_text,)),
            Message("assistant", (assistant_text,)),
            Message("system", (late_system_text,)),
            Message("user", (_QUESTION,)),
        )
        rendered_prompt = self._engine.adapter.renderer.render(prompt)
        for text in (*_CONVERSATION_TEXTS, _QUESTION):
            if text not in rendered_prompt:
                return CheckResult(error=f"the chat template dropped the message {text!r}")
        return self._compare_generation(GenerationRequest((prompt,), sampling_params=SamplingParams(max_tokens=4)))

    def check_json_output(self) -> CheckResult:
        """Check that constrained decoding gives an instance of a small schema."""
        prompt = create_user_prompt(self._image, "What color is the circle? Answer in JSON.")
        text = self._engine.generate(
            GenerationRequest((prompt,), sampling_params=SamplingParams(max_tokens=32, schema=_SCHEMA))
        ).text
        valid_texts = [json.dumps({"color": color}) for color in _SCHEMA["properties"]["color"]["enum"]]  # type: ignore[index]
        return CheckResult() if text in valid_texts else CheckResult(error=f"{text!r} does not follow the schema")

    def _compare_generation(self, request: GenerationRequest) -> CheckResult:
        """Measure the error of each stream's log-probabilities, and how far each token is from the reference's best."""
        tokens = self._engine.generate(request).tokens
        token_ids = [token.id for token in tokens]
        reference = torch.stack([self._compute_reference_logprobs(prompt, token_ids) for prompt in request.streams])
        steps = range(len(token_ids))
        differences = reference[:, steps, token_ids].T - torch.tensor([token.stream_logprobs for token in tokens])
        combined_scores = request.combiner(reference)
        regrets = combined_scores.amax(-1) - combined_scores[steps, token_ids]
        return CheckResult(float(torch.cat([differences.abs().flatten(), regrets]).max()))

    def _compute_reference_logprobs(self, prompt: Prompt, output_token_ids: Sequence[int]) -> Tensor:
        adapter = self._engine.adapter
        prompt_inputs = self._reference_processor.create_inputs(prompt).tensors

        def run_with_own_attention() -> Tensor:
            if not isinstance(adapter, ModelAdapter):
                return compute_uncached_logprobs(adapter.model, prompt_inputs, output_token_ids)
            adapter.set_attention_implementation("sdpa")
            try:
                return compute_uncached_logprobs(adapter.model, prompt_inputs, output_token_ids)
            finally:
                adapter.set_attention_implementation(ATTENTION_IMPLEMENTATION)

        return run_on_compute_thread(run_with_own_attention)
