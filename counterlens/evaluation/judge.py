"""Grades from a judge model, or from files of recorded grades."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any, NamedTuple

from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.datasets.tables import Record, read_table
from counterlens.decoders.messages import create_user_prompt
from counterlens.errors import DecodingError, InputError
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB, DiskCache
from counterlens.runtime.files import read_package_toml

if TYPE_CHECKING:
    from counterlens.decoders.base import TextGenerator

logger = logging.getLogger(__name__)

RUBRICS = read_package_toml(__package__, "rubrics.toml")
_verdict_cache = DiskCache("verdicts", 64 * MIB)  # each answer costs one call to the judge


class Grade(NamedTuple):
    """The scores of an answer and of the reference answer, each from 0 to 1."""

    score: float
    reference_score: float


@dataclass(frozen=True)
class ModelJudge:
    """Grades answers with `model`. Its verdicts are cached on disk under `model_name`."""

    model: TextGenerator
    model_name: str

    def __call__(self, rubric_name: str, item: EvaluationItem, answer: str) -> Grade:
        """Grade the `answer` to `item` by the rubric `rubric_name`."""
        from counterlens.decoders.types import SamplingParams  # imports torch

        rubric = RUBRICS[rubric_name]
        prompt = rubric["prompt"].format(question=item.question, gold=item.gold[0], answer=answer, **item.metadata)
        sources = item.load_images() if rubric.get("needs_image") else []
        images = [page for source in sources for page in ImageInput.read(source).split_pages()]
        digests = [image.digest for image in images]
        cache_key = hashlib.sha256(repr([self.model_name, prompt, digests]).encode()).hexdigest()
        if cached_path := _verdict_cache.get(cache_key):
            logger.debug("Using the cached verdict for item %s", item.id)
            verdict = cached_path.read_text(encoding="utf-8")
        else:
            verdict = self.model.generate(create_user_prompt(*images, prompt), SamplingParams()).text
        grade = _scale_grades(_parse_verdict(verdict), rubric)
        if grade is None:
            raise DecodingError(f"the judge gave no grade in range: {verdict[-80:]!r}")
        _verdict_cache.put(cache_key, verdict.encode())
        return grade


@dataclass(frozen=True)
class RecordedJudge:
    """Looks up recorded `grades` by item id. Several grades of one answer are averaged."""

    grades: dict[str, list[list[float]]]

    @classmethod
    def from_files(cls, paths: Sequence[Path]) -> RecordedJudge:
        """Read `paths`: MM-Vet's or LLaVA's grade files, or tables of id and score."""
        grades: dict[str, list[list[float]]] = defaultdict(list)
        for path in paths:
            for record in read_table(path, ["id", "score"]):
                grades[record.get_text("question_id") or record.get_text("id")] += _parse_record(record, path)
        return cls(grades)

    def __call__(self, rubric_name: str, item: EvaluationItem, answer: str) -> Grade:
        """Return the mean recorded grade of `item`, scaled by the rubric `rubric_name`."""
        scaled = [_scale_grades(numbers, RUBRICS[rubric_name]) for numbers in self.grades.get(item.id, [])]
        grades = [grade for grade in scaled if grade]
        if not grades:
            raise InputError("no grade is recorded for it")
        return Grade(mean(grade.score for grade in grades), mean(grade.reference_score for grade in grades))


def _parse_verdict(verdict: str) -> list[float]:
    """Return the numbers after the last "Grade:" in `verdict`."""
    matches = re.findall(r"Grades?:[\s*]*([\d. ,]+)", verdict)
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", matches[-1])] if matches else []


def _parse_record(record: Record, path: Path) -> list[list[float]]:
    scores: Any = record.fields.get("score")
    if "tuple" in record.fields:
        verdicts = [record.fields["tuple"]]
    elif isinstance(scores, list):
        verdicts = [[score] for score in scores]
    else:
        verdicts = [[scores]]
    try:
        return [[float(number) for number in verdict] for verdict in verdicts]
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}, line {record.line_number}: {record.error or 'its score is not a number'}") from error


def _scale_grades(numbers: list[float], rubric: dict[str, Any]) -> Grade | None:
    """Scale `numbers` from the range of `rubric` to [0, 1]. Return None if their count or range is wrong."""
    minimum, maximum = rubric["range"]
    expected_count = 2 if rubric.get("grades_reference") else 1
    if len(numbers) != expected_count or not all(minimum <= number <= maximum for number in numbers):
        return None
    scores = [(number - minimum) / (maximum - minimum) for number in numbers]
    return Grade(scores[-1], scores[0] if expected_count == 2 else 1.0)
