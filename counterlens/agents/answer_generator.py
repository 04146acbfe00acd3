"""Generates an answer from one stream, or from several streams and a combiner."""

import json
from dataclasses import dataclass, replace

from counterlens.agents.prompts import PromptTemplates
from counterlens.agents.question_context import QuestionContext
from counterlens.decoders.base import LocalModel, TextGenerator, TokenCallback
from counterlens.decoders.combiners import COMBINERS
from counterlens.decoders.json_schemas import describe_fields
from counterlens.decoders.messages import Prompt
from counterlens.decoders.types import CompletionOutput, SamplingParams
from counterlens.errors import SetupError
from counterlens.images.loading import ImageInput
from counterlens.images.transforms import add_diffusion_noise
from counterlens.programs.schema import format_program


@dataclass(frozen=True)
class AnswerGenerator:
    """Builds a question's streams and decodes the answer from them.

    Attributes:
        model: The answering model.
        prompts: The prompt templates.
        sampling_params: How the answer is decoded.
        brief: Whether to ask for a single word or phrase.
        omitted_fields: The fields of CoCT's prompt that an ablation leaves out.
    """

    model: TextGenerator
    prompts: PromptTemplates
    sampling_params: SamplingParams
    brief: bool
    omitted_fields: tuple[str, ...] = ()

    @property
    def local_model(self) -> LocalModel:
        """The model, which must give log-probabilities."""
        if not isinstance(self.model, LocalModel):
            raise SetupError("this method combines several streams, which needs a local model")
        return self.model

    def answer(
        self,
        question: QuestionContext,
        streams: tuple[str, ...],
        combiner: str = "",
        weight: float = 0,
        on_token: TokenCallback | None = None,
    ) -> CompletionOutput:
        """Decode the answer to `question` from `streams`, with the combiner named `combiner` at λ = `weight`."""

        def generate(question: QuestionContext) -> CompletionOutput:
            prompts = tuple(self.build_stream(name, question) for name in streams)
            if len(prompts) == 1:
                return self.model.generate(prompts[0], self.sampling_params, on_token)
            logits_combiner = COMBINERS[combiner](weight)
            return self.local_model.generate_combined(prompts, logits_combiner, self.sampling_params, on_token)

        return question.run_within_context(generate)

    def choose(
        self,
        question: QuestionContext,
        choices: tuple[str, ...],
        streams: tuple[str, ...],
        combiner: str,
        weight: float,
    ) -> CompletionOutput:
        """Like `answer`, but the answer is one of `choices`. A remote model is only asked to keep to them."""
        if not isinstance(self.model, LocalModel):
            text = self.prompts.fill("unlettered-choices", question=question.question, choices="\n".join(choices))
            return self.answer(question.with_question(text), streams, combiner, weight)
        max_tokens = max(self.model.count_tokens(json.dumps(choice)) for choice in choices)
        sampling_params = replace(
            self.sampling_params, max_tokens=8 * max_tokens, schema={"enum": list(choices)}, stop=()
        )
        generator = replace(self, sampling_params=sampling_params)
        output = generator.answer(question, streams, combiner, weight)
        return replace(output, text=json.loads(output.text))

    def build_stream(self, name: str, question: QuestionContext) -> Prompt:
        """Return the prompt of the stream `name`. In the RED paper, x is the image, r the rationale, q the question."""
        text = self._format_question(question.question)
        text_with_rationale = self.prompts.fill("with-rationale", rationale=question.rationale, question=text)
        match name:
            case "image":  # x, q
                return question.build_prompt(text)
            case "rationale":  # r, q
                return question.build_text_prompt(text_with_rationale)
            case "image and rationale":  # x, r, q
                return question.build_prompt(text_with_rationale)
            case "image and evidence":
                return question.build_prompt(
                    self.prompts.fill("with-evidence", evidence=question.rationale, question=text)
                )
            case "image and text":
                return question.build_prompt(self.prompts.fill("with-text", text=question.rationale, question=text))
            case "noisy image":  # x', q
                return question.map_images(self._add_noise).build_prompt(text)
            case "noisy image and misleading instruction":  # x', q'
                return question.map_images(self._add_noise).build_prompt(self.prompts.fill("misleading", question=text))
            case "examples":
                program = format_program(question.program, ", ")
                test = self.prompts.fill("test", self.omitted_fields, question=text, program=program)
                examples = self.prompts.format_examples(question.examples, self.omitted_fields)
                return question.build_text_prompt(*examples, self.prompts.fill("example-image"), *question.images, test)
        raise ValueError(f"unknown stream {name!r}")

    def _format_question(self, question: str) -> str:
        schema = self.sampling_params.schema
        if schema is not None and all(isinstance(option, str) for option in schema.get("enum", [None])):
            return self.prompts.fill("unlettered-choices", question=question, choices="\n".join(schema["enum"]))
        if schema is not None:
            return self.prompts.fill("json", question=question, fields=describe_fields(schema))
        return self.prompts.fill("brief", question=question) if self.brief else question

    def _add_noise(self, image: ImageInput) -> ImageInput:
        # At the size that the model sees: shrinking afterwards would average the noise away.
        pixels = image.decode(image.edge or self.local_model.default_image_edge)
        return replace(ImageInput.from_pil(add_diffusion_noise(pixels)), edge=image.edge)
