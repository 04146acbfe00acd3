"""A question with its images, program, examples and history."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from counterlens.agents.prompts import FewShotExample
from counterlens.decoders.messages import ContentPart, Prompt, create_user_prompt, get_prompt_images
from counterlens.errors import ContextLengthError
from counterlens.images.loading import ImageInput
from counterlens.programs.schema import Program


@dataclass(frozen=True)
class QuestionContext:
    """A `question` about `images`, with what the earlier nodes have produced for it."""

    images: Sequence[ImageInput]
    question: str
    program: Program = ()
    examples: Sequence[FewShotExample] = ()
    rationale: str = ""
    history: Prompt = ()  # the turns before the question
    parts: Sequence[str | int] = ()  # the question's texts and indexes into `images`, if their order matters
    evidence: str = ""  # the program's trace, in sentences

    def with_question(self, question: str) -> QuestionContext:
        """Return a copy that asks `question` instead."""
        return replace(self, question=question, parts=())

    def select_images(self, edges: Mapping[int, int | None]) -> QuestionContext:
        """Return a copy with only the images whose indices are in `edges`, each at its edge.

        The history loses its copies of the question's images, which would show every page of a document again.
        """
        digests = {image.digest for image in self.images}
        turns = []
        for turn in self.history:
            parts = tuple(part for part in turn.parts if isinstance(part, str) or part.digest not in digests)
            turns.append(replace(turn, parts=parts))
        images = [replace(self.images[index], edge=edge) for index, edge in edges.items()]
        question_parts = self.parts if len(images) == len(self.images) else ()
        return replace(self, images=images, history=tuple(turns), parts=question_parts)

    def run_within_context[Result](self, generate: Callable[[QuestionContext], Result]) -> Result:
        """Return `generate(self)`. While its prompt exceeds the model's context, the last example is dropped."""
        question = self
        while True:
            try:
                return generate(question)
            except ContextLengthError:
                if not question.examples:
                    raise
                question = replace(question, examples=question.examples[:-1])

    def build_prompt(self, text: str) -> Prompt:
        """Return the conversation followed by `text`. Images that the history showed last are not repeated."""
        if self.parts and self.question in text:
            prefix, _, suffix = text.partition(self.question)
            parts = (prefix, *(part if isinstance(part, str) else self.images[part] for part in self.parts), suffix)
            return self.history + create_user_prompt(*filter(None, parts))
        if [image.digest for image in self._get_latest_history_images()] == [image.digest for image in self.images]:
            return self.history + create_user_prompt(text)
        return self.history + create_user_prompt(*self.images, text)

    def build_text_prompt(self, *parts: ContentPart) -> Prompt:
        """Return the conversation without its images, followed by a user turn of `parts`."""
        turns = []
        for turn in self.history:
            turns.append(replace(turn, parts=tuple(part for part in turn.parts if isinstance(part, str))))
        return (*turns, *create_user_prompt(*parts))

    def map_images(self, transform: Callable[[ImageInput], ImageInput]) -> QuestionContext:
        """Return a copy with `transform` applied to every image, including those of the history."""
        turns = []
        for turn in self.history:
            parts = tuple(part if isinstance(part, str) else transform(part) for part in turn.parts)
            turns.append(replace(turn, parts=parts))
        return replace(self, images=list(map(transform, self.images)), history=tuple(turns))

    def _get_latest_history_images(self) -> list[ImageInput]:
        for turn in reversed(self.history):
            if images := get_prompt_images((turn,)):
                return images
        return []
