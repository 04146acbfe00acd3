"""A pair store as a LangChain retriever and example selector: CoCT's retrieval, for a user's own prompts."""

import asyncio
from collections.abc import Collection
from pathlib import Path
from typing import Any

from langchain_core.documents import Document
from langchain_core.example_selectors import BaseExampleSelector
from langchain_core.retrievers import BaseRetriever
from pydantic import ConfigDict, Field, PrivateAttr

from counterlens.errors import InputError
from counterlens.graph.context import GraphContext
from counterlens.graph.settings import Settings
from counterlens.images.loading import ImageInput, ImageSource
from counterlens.integrations.messages import image_block
from counterlens.programs.pairs import Example, Pair
from counterlens.programs.schema import format_program
from counterlens.retrieval.store import PairStore

_EXAMPLE_TEMPLATE = "Q: {question}\nR: {program}\nK: {knowledge}\nA: {answer}"


class PairRetriever(BaseRetriever):
    """Retrieves the pairs whose programs align best with a question's program. It loads no vision model.

    Args:
        store: The pair store's directory. By default the starter store.
        planner: As in `Settings`.
        k: The number of pairs.

    Example:
        >>> PairRetriever(k=2).invoke("How many frogs are there?")
    """

    model_config = ConfigDict(extra="forbid")

    store: Path | None = None
    planner: str | None = None
    k: int = Field(default=2, ge=0)

    _context: GraphContext = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._context = GraphContext(Settings(store=self.store, planner=self.planner))

    @property
    def pair_store(self) -> PairStore:
        return self._context.get_selector().store

    def select_pairs(
        self, question: str, k: int | None = None, excluded_images: Collection[ImageSource] = ()
    ) -> list[tuple[Pair, int]]:
        """Return `k` pairs for `question` with their alignment scores. No pair shows one of `excluded_images`."""
        if not isinstance(question, str) or not question.strip():
            raise InputError("the question is empty; examples are selected by its program")
        program = self._context.get_planner().plan(question).program
        excluded_digests = [ImageInput.read(image).digest for image in excluded_images]
        return self._context.get_selector().select(program, self.k if k is None else k, excluded_digests)

    def _get_relevant_documents(self, query: str, *, run_manager: Any, k: int | None = None) -> list[Document]:
        return [self._create_document(pair, score) for pair, score in self.select_pairs(query, k)]

    async def _aget_relevant_documents(self, query: str, **kwargs: Any) -> list[Document]:
        """Forward `k`, which LangChain's default implementation drops."""
        return await asyncio.to_thread(self._get_relevant_documents, query, **kwargs)

    def _create_document(self, pair: Pair, score: int) -> Document:
        examples = {
            name: _get_text_fields(example) | {"image": str(self.pair_store.get_image_path(example.image))}
            for name, example in pair.sides.items()
        }
        page_content = "\n\n".join(_EXAMPLE_TEMPLATE.format(**fields) for fields in examples.values())
        return Document(page_content, id=pair.id, metadata={"score": score, "edits": list(pair.edits), **examples})


class PairExampleSelector(BaseExampleSelector):
    """Selects both examples of each pair: question, program, knowledge, answer, and image as a data URL.

    Args:
        input_key: The prompt variable that holds the question.
        escape_braces: Double each brace. `FewShotPromptTemplate` needs this, because it formats its examples twice.
        retriever_kwargs: The arguments of `PairRetriever`.
    """

    def __init__(self, *, input_key: str = "question", escape_braces: bool = False, **retriever_kwargs: Any) -> None:
        self.input_key = input_key
        self.escape_braces = escape_braces
        self.retriever = PairRetriever(**retriever_kwargs)

    def select_examples(self, input_variables: dict[str, Any]) -> list[dict[str, str]]:
        """Return the examples for the question in `input_variables`. None shows an image of its `images` variable."""
        if self.input_key not in input_variables:
            raise InputError(f"the prompt has no variable {self.input_key}; set input_key to the question's variable")
        question = input_variables[self.input_key]
        pairs = self.retriever.select_pairs(question, excluded_images=input_variables.get("images", ()))
        return [self._format_example(example) for pair, _ in pairs for example in pair.sides.values()]

    def add_example(self, example: dict[str, str]) -> None:
        raise NotImplementedError("a pair needs an image and a program; add it with `counterlens pairs import`")

    def _format_example(self, example: Example) -> dict[str, str]:
        escape_table = str.maketrans({"{": "{{", "}": "}}"} if self.escape_braces else {})
        block = image_block(self.retriever.pair_store.load_image(example.image).data)
        fields = {name: text.translate(escape_table) for name, text in _get_text_fields(example).items()}
        return fields | {"image": "data:{mime_type};base64,{base64}".format(**block)}


def _get_text_fields(example: Example) -> dict[str, str]:
    fields = example.model_dump(include={"question", "knowledge", "answer"})
    return fields | {"program": format_program(example.program)}
