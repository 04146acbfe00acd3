"""The answers file: result rows on disk, from which a later run resumes.

Each row has a `stamp` with digests of everything that decided it. Format 1 has `settings` and `question`. Format 2 adds
`release` and `components` (weights, tools, planner, prompts and so on), and also stamps error rows.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from counterlens.datasets.embedded_images import EmbeddedImage, TableImage
from counterlens.datasets.questions import Question
from counterlens.errors import InputError, SetupError
from counterlens.graph.context import GraphContext
from counterlens.images.loading import ImageInput
from counterlens.runtime.jobs import JsonlWriter

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
Row = dict[str, Any]

# The fingerprint covers the models. The others do not change an answer.
_UNSTAMPED_SETTINGS = {"model", "rationale_model", "device", "compiled", "remote_timeout", "remote_retries"}


class ResumeMode(Enum):
    """What a run does with the rows of an earlier run."""

    VERIFY = auto()  # keep only those that this run would give again
    KEEP = auto()  # also keep those of another release or other components
    OVERWRITE = auto()  # discard all


class AnswersFile:
    """The rows at `path`, for the questions whose digests by id are `question_digests`, answered under `context`.

    Raises:
        SetupError: The file has rows that this run may neither keep nor discard under `resume_mode`.
    """

    def __init__(
        self, path: Path, question_digests: dict[str, str], context: GraphContext, resume_mode: ResumeMode
    ) -> None:
        self._writer = JsonlWriter(path)
        self._question_digests = question_digests
        self._run_stamp = _create_run_stamp(context)
        self._resume_mode = resume_mode
        self._rows = {} if resume_mode is ResumeMode.OVERWRITE else self._read_valid_rows()
        logger.info("%s: resuming with %d of %d answers", path, len(self._rows), len(question_digests))
        self._writer.rewrite(self._rows.values())

    def select_unanswered(self, questions: Sequence[Question]) -> list[Question]:
        """Return those of `questions` that have no row."""
        return [question for question in questions if str(question.id) not in self._rows]

    def add_row(self, row: Row) -> None:
        """Stamp `row` and append it."""
        key = str(row["id"])
        self._rows[key] = row | {"stamp": self._run_stamp | {"question": self._question_digests[key]}}
        self._writer.append(self._rows[key])

    def finalize(self, questions: Sequence[Question]) -> list[Row]:
        """Rewrite the file in the order of `questions`, and return its rows. An image may have been renamed since."""
        rows = []
        for question in questions:
            echoed_fields = get_echoed_fields(question)
            rows.append(echoed_fields | self._rows[str(question.id)] | echoed_fields)
        self._writer.rewrite(rows)
        return rows

    def _read_valid_rows(self) -> dict[str, Row]:
        rows = self._writer.read()
        stamped_rows = [row for row in rows if not _is_unstamped_error(row)]
        if rows and not (stamped_rows and all(map(is_stamped, stamped_rows))):
            raise self._create_error("holds rows that counterlens did not write")
        answered_rows = [row for row in stamped_rows if "error" not in row]
        for row in answered_rows:
            self._check_row(row)
        if self._resume_mode is ResumeMode.VERIFY:
            if not all(map(self._is_current_release, answered_rows)):
                logger.warning(
                    "%s has answers of another release, so their questions are asked again. They are saved in %s; "
                    "--keep-answers would resume from them.",
                    self._writer.path,
                    _create_backup(self._writer.path),
                )
            answered_rows = [
                row for row in answered_rows if self._is_current_release(row) and not row.get("tool_errors")
            ]
        digests = self._question_digests
        return {str(row["id"]): row for row in answered_rows if row["stamp"]["question"] == digests[str(row["id"])]}

    def _check_row(self, row: Row) -> None:
        stamp = row["stamp"]
        if stamp["format"] not in range(1, FORMAT_VERSION + 1):
            raise self._create_error("was written by a newer counterlens")
        if str(row["id"]) not in self._question_digests:
            raise self._create_error(f"holds an answer for id {row['id']}, which is not among these questions")
        if not self._is_current_release(row):
            return
        components = self._run_stamp["components"]
        changed_names = [name for name, digest in components.items() if stamp["components"].get(name) != digest]
        if stamp["settings"] != self._run_stamp["settings"]:
            raise self._create_error("holds answers made with other settings")
        if changed_names and self._resume_mode is ResumeMode.VERIFY:
            reason = f"holds answers made before the {' and '.join(changed_names).replace('_', ' ')} changed"
            raise self._create_error(reason, "--overwrite or --keep-answers")

    def _is_current_release(self, row: Row) -> bool:
        return row["stamp"].get("release") == self._run_stamp["release"]

    def _create_error(self, reason: str, options: str = "--overwrite") -> SetupError:
        return SetupError(f"{self._writer.path}: {reason}; choose another --out, or use {options}")


def get_echoed_fields(question: Question) -> Row:
    """Return the fields that a row repeats from `question`. `image` is a list only if it has several."""
    names = list(question.image_names)
    image = names[0] if len(names) == 1 else names or None
    return {"id": question.id, "image": image, "question": question.question}


def is_stamped(row: Row) -> bool:
    """Return whether `row` has the stamp of an answers file, of any format."""
    return isinstance(row.get("stamp"), dict) and row["stamp"].keys() >= {"format", "settings", "question"}


def hash_questions(questions: Sequence[Question]) -> dict[str, str]:
    """Return a digest of the content and images of each of `questions`, by id."""
    hash_cached_image = cache(hash_image)
    return {str(row.id): hash_json([*row.get_content(), *map(hash_cached_image, row.images)]) for row in questions}


def hash_image(image: TableImage) -> str:
    """Return the SHA-256 of the bytes of `image`, or an empty string if it cannot be read."""
    if isinstance(image, EmbeddedImage):
        return image.digest
    with suppress(InputError):
        return ImageInput.open(image).digest
    return ""


def hash_json(value: Any) -> str:
    """Return a short digest of the JSON `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _create_run_stamp(context: GraphContext) -> Row:
    fingerprint = context.get_fingerprint()
    settings = context.settings.model_dump(mode="json", exclude_defaults=True, exclude=_UNSTAMPED_SETTINGS)
    return {
        "format": FORMAT_VERSION,
        "release": fingerprint["release"],
        "settings": hash_json(settings),
        "components": {name: hash_json(value) for name, value in fingerprint.items() if name != "release"},
    }


def _is_unstamped_error(row: Row) -> bool:
    """Format 1 does not stamp its error rows."""
    return isinstance(row.get("error"), str) and row.keys() <= {"id", "error", "cost"}


def _create_backup(path: Path) -> Path:
    candidates = (path.with_name(f"{path.stem}.backup-{number}{path.suffix}") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists(follow_symlinks=False))
    shutil.copy2(path, backup_path)
    return backup_path
