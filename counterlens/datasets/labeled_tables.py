"""Tables of questions with gold answers: users' own, and benchmarks as Hugging Face or VLMEvalKit publish them.

Each loader takes the table's `path`, and the `image_directory` if the user named one.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from counterlens.datasets.embedded_images import EmbeddedImage, load_table_images
from counterlens.datasets.questions import QUESTION_COLUMNS, Question, parse_list, read_question_rows
from counterlens.datasets.tables import Record, format_id, format_text
from counterlens.datasets.values import format_value
from counterlens.errors import InputError

CHOICE_LETTERS = ascii_uppercase
_ANSWER_COLUMNS = ("answer", "answers", "gt_answer", "gold", "gold_answers", "ground_truth", "label", "target")
_CATEGORY_COLUMNS = ("side", "kind", "l2-category", "category")
_MMBENCH_ROTATION_STRIDE = 10**6  # added to a question's index for each rotation of its choices


@dataclass(frozen=True)
class EvaluationItem:
    """A question with its gold answers.

    Attributes:
        category: The subtask or split by which metrics are broken down.
        group_id: Items of one group are sampled together, and some metrics need all of them correct.
        alias: The item's id in LLaVA's answer files, if that differs from `id`.
        metadata: Further values for a rubric or a metric.
        choices: The allowed answers, which the graph receives beside the question.
        rationale: A rationale that the row supplies.
        is_text_only: The benchmark asks this question without an image.
    """

    id: str
    images: tuple[Path | EmbeddedImage, ...]
    question: str
    gold: tuple[str, ...]
    category: str = ""
    group_id: str = ""
    alias: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)
    choices: tuple[str, ...] = ()
    rationale: str = ""
    is_text_only: bool = False

    @property
    def cluster(self) -> Hashable:
        """A key that is equal for dependent items: those of one group, or about one image."""
        return self.group_id or self.images or self.id

    def load_images(self) -> list[str | Path | bytes]:
        """Return the images as the graph takes them."""
        return load_table_images(self.images)


def load_labeled_table(path: Path, image_directory: Path | None) -> Iterator[EvaluationItem]:
    """Load rows of id, image, question and answer or answers. GQA's own file and exported pairs have that form."""
    for item, record in _load_items(path, image_directory):
        if item.choices:
            gold = tuple(item.choices[_find_choice(answer, item, record, path)] for answer in item.gold)
            item = replace(item, gold=gold)
        yield item


def load_pope_table(path: Path, image_directory: Path | None) -> Iterator[EvaluationItem]:
    """Load POPE. `category` names the row's split, or several with commas between them."""
    for item in load_labeled_table(path, image_directory):
        yield replace(item, gold=(item.gold[0].lower(),), category=item.category or "all")


def load_mme_table(path: Path, image_directory: Path | None) -> Iterator[EvaluationItem]:
    """Load MME. The two questions about an image form a group, and may share an id."""
    items = list(load_labeled_table(path, image_directory))
    id_counts = Counter(item.id for item in items)
    for index, item in enumerate(items):
        if not (item.category and item.images):
            raise InputError(f"{path}: MME is scored by category and image, and the row with id {item.id} lacks one")
        image = item.images[0]
        group_id = f"{item.category}/{image.digest if isinstance(image, EmbeddedImage) else image}"
        item_id = item.id if id_counts[item.id] == 1 else f"{item.id}#{index}"
        yield replace(item, id=item_id, group_id=group_id, alias=item.id)


def load_multiple_choice_table(path: Path, image_directory: Path | None) -> Iterator[EvaluationItem]:
    """Load SEED or ScienceQA. An integer answer is an index from 0, as in ScienceQA."""
    for item, record in _load_items(path, image_directory):
        if record.get_text("data_type") == "video":
            continue
        answer = record.find_value(_ANSWER_COLUMNS)
        answer_index = (
            answer if isinstance(answer, int) else _find_choice(item.gold[0], item, record, path, prefer_letter=True)
        )
        is_text_only = not item.images and path.suffix.lower() == ".parquet"  # ScienceQA's cell is null
        item = replace(item, category="text" if is_text_only else "image", is_text_only=is_text_only)
        yield _list_choices_in_question(item, record, item.choices, answer_index)


def load_mmbench_table(path: Path, image_directory: Path | None) -> Iterator[EvaluationItem]:
    """Load MMBench. Each rotation of a question's choices is an item: the file's own, or generated if it has none."""
    rows = list(_load_items(path, image_directory))
    has_rotations = any(int(item.id) >= _MMBENCH_ROTATION_STRIDE for item, _ in rows)
    images_by_id = {item.id: item.images for item, _ in rows}
    for item, record in rows:
        group_id = str(int(item.id) % _MMBENCH_ROTATION_STRIDE)
        images = item.images or images_by_id.get(group_id, ())
        answer_index = _find_choice(item.gold[0], item, record, path, prefer_letter=True)
        for shift in range(1 if has_rotations else len(item.choices)):
            item_id = str(int(item.id) + shift * _MMBENCH_ROTATION_STRIDE)
            rotation = replace(item, id=item_id, images=images, group_id=group_id)
            choices = item.choices[-shift:] + item.choices[:-shift]
            yield _list_choices_in_question(rotation, record, choices, (answer_index + shift) % len(choices))


def format_multiple_choice(question: str, choices: Sequence[str]) -> str:
    """Return `question` with a lettered line for each of `choices`, and the instruction to answer with a letter."""
    lines = [f"{letter}. {choice}" for letter, choice in zip(CHOICE_LETTERS, choices, strict=False)]
    return "\n".join([question, *lines, "Answer with the letter of the right option."])


def _load_items(path: Path, image_directory: Path | None) -> Iterator[tuple[EvaluationItem, Record]]:
    for question, record in read_question_rows(path, image_directory, [QUESTION_COLUMNS, _ANSWER_COLUMNS]):
        gold = _parse_gold(record)
        if question.error or not gold:
            raise InputError(f"{path}, {question.error or f'line {record.line_number}: it has no answer'}")
        yield _create_item(question, record, gold), record


def _create_item(question: Question, record: Record, gold: tuple[str, ...]) -> EvaluationItem:
    return EvaluationItem(
        id=str(question.id),
        images=tuple(Path(image) if isinstance(image, str) else image for image in question.images),
        question=question.question,
        gold=gold,
        category=format_text(record.find_value(_CATEGORY_COLUMNS)).lower(),
        group_id=record.get_text("pair"),
        metadata={"source_image": record.get_text("source_image")},
        choices=question.choices,
        rationale=question.rationale,
    )


def _parse_gold(record: Record) -> tuple[str, ...]:
    """Return the accepted answers. A list under `answers` takes precedence, since VQA has both columns."""
    field_name = record.find_field(("answers", *_ANSWER_COLUMNS))
    cell = record.fields.get(field_name) if field_name else None
    answers: list[Any] = parse_list(cell)
    is_list_of_text = all(isinstance(answer, str) for answer in answers)
    if isinstance(cell, str) and not (field_name.endswith("s") or is_list_of_text):  # "[1, 2]" is one answer
        answers = [cell]
    values = [answer.get("answer") if isinstance(answer, dict) else answer for answer in answers]
    return tuple(filter(None, (format_text(format_value(value)) for value in values)))


def _find_choice(answer: str, item: EvaluationItem, record: Record, path: Path, prefer_letter: bool = False) -> int:
    """Return the index of the choice that `answer` names by its text or by its letter."""
    letters = CHOICE_LETTERS[: len(item.choices)]
    by_letter = [index for index, letter in enumerate(letters) if answer.upper().strip("().") == letter]
    by_text = [index for index, text in enumerate(item.choices) if format_id(text).lower() == format_id(answer).lower()]
    indices = by_letter + by_text if prefer_letter else by_text + by_letter
    if not indices:
        raise InputError(f"{path}, line {record.line_number}: the answer {answer!r} is neither a choice nor its letter")
    return indices[0]


def _list_choices_in_question(
    item: EvaluationItem, record: Record, choices: Sequence[str], answer_index: int
) -> EvaluationItem:
    hint = record.get_text("hint")
    stem = item.question if hint in ("", "nan") else f"{hint}\n{item.question}"
    question = format_multiple_choice(stem, choices)
    return replace(item, question=question, gold=(CHOICE_LETTERS[answer_index],), choices=())
