"""CoBRa's pairs: an original example, and a counterfactual with the same reasoning over an edited image."""

import hashlib
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from counterlens.programs.schema import Program, get_function_names

Split = Literal["train", "validation", "test"]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Example(BaseModel):
    """A `question` about the image whose digest is `image`, with its `program` and `answer`."""

    model_config = ConfigDict(frozen=True)

    image: Digest
    question: str = Field(min_length=1)
    program: Program
    knowledge: str = ""  # the part of the knowledge graph that the program reads, as text
    answer: str = Field(min_length=1)


class Pair(BaseModel):
    """An `original` example and its `counterfactual`. The field names are the keys of the stored JSON."""

    model_config = ConfigDict(frozen=True)

    original: Example
    counterfactual: Example | None = None  # imported questions may have none
    edits: tuple[str, ...] = ()  # such as "replaceProperty(car, red, blue)"
    source: str = ""
    source_image: Digest | None = None  # the digest of the source file, before resizing
    model_labelled: bool = False  # the answers come from a model-generated scene graph
    split: Split = "train"
    graph_size: tuple[int, int] | None = None  # the knowledge graph's nodes and edges

    @property
    def sides(self) -> dict[str, Example]:
        """The examples by name: "original", and "counterfactual" if there is one."""
        counterfactual = {"counterfactual": self.counterfactual} if self.counterfactual else {}
        return {"original": self.original} | counterfactual

    @property
    def images(self) -> set[str]:
        """The digests of both examples' images and of the source image."""
        return {side.image for side in self.sides.values()} | set(filter(None, [self.source_image]))

    @property
    def id(self) -> str:
        """A hash of the images and questions, so that a pair that is added twice is stored once."""
        content = "\0".join(text for side in self.sides.values() for text in (side.image, side.question))
        return hashlib.sha256(content.encode()).hexdigest()[:20]


def assign_split(digest: str) -> Split:
    """Return the split of the image `digest`, in the ratio 8:1:1. An image is always in the same split."""
    bucket = int(digest[:8], 16) % 10
    if bucket < 8:
        return "train"
    return "validation" if bucket == 8 else "test"


def classify_skill(program: Program) -> str:
    """Return which of the paper's five skills `program` exercises."""
    last_step = program[-1]
    if last_step.function in ("Count", "Add", "Subtract"):
        return "arithmetic"
    if last_step.function in ("Same", "Different", "Common", "Compare") or "comparative" in last_step.signature.args:
        return "comparison"
    if last_step.function == "Lookup" or last_step.args == ("category",):
        return "classification"
    if "Exist" in get_function_names(program) or last_step.args == ("name",):
        return "identification"
    return "description"
