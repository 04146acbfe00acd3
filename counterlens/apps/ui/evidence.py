"""Arrange a result's `evidence` for display: numbered steps, and the boxes to draw on each image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput

# Each color has a contrast ratio of at least 7:1 with the black label text.
STEP_COLORS = ("#38d9f5", "#ffd43b", "#69e887", "#ff9ad5", "#c0a8ff", "#ffab5e")
MAX_TEXT_LINE_HEIGHT = 0.05  # As a fraction of the image's height.


@dataclass(frozen=True)
class EvidenceItem:
    """One observation of a step. `image` is the image or document page that `box` refers to."""

    text: str
    probability: float
    image: ImageInput
    box: Box | None


@dataclass(frozen=True)
class EvidenceStep:
    """The observations of one step. `number` starts at 1, and `name` is the step's text, such as "Find(cup)"."""

    number: int
    name: str
    items: list[EvidenceItem]

    @property
    def color(self) -> str:
        """The color of the step's boxes."""
        return STEP_COLORS[(self.number - 1) % len(STEP_COLORS)]

    @property
    def short_name(self) -> str:
        """`name` with its first argument only."""
        head, separator, _ = self.name.partition(", ")
        return f"{head}, ...)" if separator else head

    @property
    def findings(self) -> list[list[EvidenceItem]]:
        """The items, grouped by text. A count, for example, has one item per object, all with the same text."""
        return [list(items) for _, items in groupby(self.items, key=lambda item: item.text)]


@dataclass
class Annotation:
    """A box, with every step that refers to it. Only a step's first box on an image shows the step's name."""

    box: Box
    steps: list[EvidenceStep]
    shows_name: bool

    @property
    def has_side_label(self) -> bool:
        """Whether the box is as low as a line of text, so that a label above it would cover the previous line."""
        return self.box.height < MAX_TEXT_LINE_HEIGHT and self.box.left > 0.05

    @property
    def label(self) -> str:
        """The step numbers, followed by the first step's name if `shows_name` is true and there is room for it."""
        numbers = ", ".join(str(step.number) for step in self.steps)
        return f"{numbers}  {self.steps[0].short_name}" if self.shows_name and not self.has_side_label else numbers


@dataclass
class Figure:
    """An image or document page to display, with its annotations."""

    image: ImageInput
    caption: str
    annotations: list[Annotation] = field(default_factory=list)

    def add_box(self, box: Box, step: EvidenceStep) -> None:
        """Annotate `box` with `step`. Steps that refer to the same box share one annotation."""
        for annotation in self.annotations:
            if annotation.box == box:
                if step not in annotation.steps:
                    annotation.steps.append(step)
                return
        is_first_box = not any(step in annotation.steps for annotation in self.annotations)
        self.annotations.append(Annotation(box, [step], shows_name=is_first_box))


def arrange_evidence(
    images: Sequence[ImageInput], evidence: Sequence[dict[str, Any]]
) -> tuple[list[EvidenceStep], list[Figure]]:
    """Group `evidence` by step, and return the steps and the figures.

    Each of `images` has a figure for every page that has evidence, or else one for its first page.
    """
    figures: dict[tuple[int, int], Figure] = {}

    def get_figure(image_index: int, page_number: int) -> Figure:
        if (image_index, page_number) not in figures:
            figures[image_index, page_number] = _create_figure(images, image_index, page_number)
        return figures[image_index, page_number]

    steps = []
    for number, (name, entries) in enumerate(groupby(evidence, key=lambda entry: entry["step"]), start=1):
        step = EvidenceStep(number, name, [])
        for entry in entries:
            figure = get_figure(entry["image"] or 0, entry.get("page") or 1)
            box = Box(*entry["box"]) if entry["box"] else None
            step.items.append(EvidenceItem(entry["text"], entry["probability"], figure.image, box))
            if box:
                figure.add_box(box, step)
        steps.append(step)
    for image_index in set(range(len(images))) - {image_index for image_index, _ in figures}:
        get_figure(image_index, 1)
    return steps, [figures[key] for key in sorted(figures)]


def _create_figure(images: Sequence[ImageInput], image_index: int, page_number: int) -> Figure:
    pages = images[image_index].split_pages()
    caption_parts = []
    if len(images) > 1:
        caption_parts.append(f"Picture {image_index + 1}")
    if len(pages) > 1:
        caption_parts.append(f"Page {page_number} of {len(pages)}")
    return Figure(pages[page_number - 1], " · ".join(caption_parts))
