"""Generates a rationale: RED's equation 5, with CoCT's examples and the step evidence in the prompt."""

import re
from dataclasses import dataclass, replace

from counterlens.agents.prompts import PromptTemplates
from counterlens.agents.question_context import QuestionContext
from counterlens.decoders.base import LocalModel, TextGenerator, TokenCallback
from counterlens.decoders.messages import Prompt
from counterlens.decoders.types import CompletionOutput, SamplingParams
from counterlens.programs.scene_json import SCENE_GRAPH_SCHEMA, parse_scene_graph, scene_graph_to_json
from counterlens.programs.schema import format_program, get_arguments, get_entity_names

DEFAULT_MAX_TOKENS = {"prose": 64, "scene-graph": 160, "sub-questions": 64}
LONG_RATIONALE_MAX_TOKENS = 1024  # for a remote model, and for a thinking model's thought
_SENTENCE_END = re.compile(r"""[^\d\s][.!?]["')]?(?=\s|$)|[。！？]""")  # noqa: RUF001


@dataclass(frozen=True)
class RationaleGenerator:
    """Writes rationales of one `kind` with `model`, in at most `max_tokens`. A remote model is sent `seed`."""

    model: TextGenerator
    prompts: PromptTemplates
    kind: str
    max_tokens: int | None = None
    seed: int | None = None

    def generate(
        self, question: QuestionContext, is_retry: bool = False, on_token: TokenCallback | None = None
    ) -> CompletionOutput:
        """Return a rationale for `question`. A retry omits the examples, and names what the program needs."""
        is_local = isinstance(self.model, LocalModel)
        if self.kind == "prose" and getattr(self.model, "supports_thinking", False):
            sampling_params = SamplingParams(self.max_tokens or LONG_RATIONALE_MAX_TOKENS, thinking=True)
            return self.model.generate(
                question.build_prompt(self._add_evidence(question, question.question)), sampling_params, on_token
            )

        default_max_tokens = DEFAULT_MAX_TOKENS[self.kind] if is_local else LONG_RATIONALE_MAX_TOKENS
        sampling_params = SamplingParams(self.max_tokens or default_max_tokens, seed=self.seed)
        if self.kind == "scene-graph":
            sampling_params = replace(sampling_params, schema=SCENE_GRAPH_SCHEMA)
        sentence_buffer = None
        if self.kind == "prose" and question.program and is_local:
            # Left to start freely, a small model gives only the answer, or continues the examples.
            sampling_params = replace(sampling_params, prefix=self.prompts.fill("prose-start"))
            on_token = sentence_buffer = SentenceBuffer(on_token)
        if is_retry:
            question = replace(question, examples=())
        output = question.run_within_context(
            lambda question: self.model.generate(self.build_prompt(question, is_retry), sampling_params, on_token)
        )
        if sentence_buffer:
            return sentence_buffer.finish(output)
        if self.kind == "scene-graph" and "{" in output.text:  # a remote model may answer in prose instead
            return replace(output, text=scene_graph_to_json(parse_scene_graph(output.text)))
        return output

    def build_prompt(self, question: QuestionContext, is_retry: bool = False) -> Prompt:
        """Return the prompt that asks for the rationale of `question`."""
        text = self._add_evidence(question, self.prompts.fill(self.kind, question=question.question))
        if is_retry:
            # The objects to describe, and not the validator's message, which a small model would copy.
            required = [*get_entity_names(question.program), *get_arguments(question.program, "attribute", "relation")]
            text += self.prompts.fill("retry", things=", ".join(required) or "the image")
        if not question.program:
            return question.build_prompt(text)
        text = self.prompts.fill("test-rationale", program=format_program(question.program, ", ")) + text
        if not question.examples:
            return question.build_prompt(text)
        # Without their answers, which a small model would give in place of a rationale.
        examples = self.prompts.format_examples(question.examples, omitted_fields=("answer",))
        return question.build_text_prompt(*examples, self.prompts.fill("test-image"), *question.images, text)

    def _add_evidence(self, question: QuestionContext, text: str) -> str:
        return (
            self.prompts.fill("with-evidence", evidence=question.evidence, question=text) if question.evidence else text
        )


class SentenceBuffer:
    """A `TokenCallback` that passes only whole sentences to `on_token`, so that a cut-off one can be dropped."""

    def __init__(self, on_token: TokenCallback | None) -> None:
        self._on_token = on_token or (lambda text: None)
        self._text = ""
        self._emitted_length = 0

    def __call__(self, text: str) -> None:
        self._text += text
        self._emit(_find_last_sentence_end(self._text.rstrip(".!?")))

    def finish(self, output: CompletionOutput) -> CompletionOutput:
        """Return `output` without a last sentence that its token limit cut off, and emit the remainder."""
        self._text = output.text
        sentence_end = _find_last_sentence_end(output.text)
        if output.cut_off and sentence_end:
            output = replace(output, text=output.text[:sentence_end], cut_off=False)
        self._emit(len(output.text))
        return output

    def _emit(self, length: int) -> None:
        self._on_token(self._text[self._emitted_length : length])
        self._emitted_length = max(self._emitted_length, length)


def _find_last_sentence_end(text: str) -> int:
    return max((match.end() for match in _SENTENCE_END.finditer(text)), default=0)
