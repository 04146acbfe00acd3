"""The images to extract from: a directory, a glob pattern, a table or a list of files."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from counterlens.datasets.questions import IMAGE_COLUMNS, Question, read_question_rows, require_images
from counterlens.datasets.sources import IMAGE_SUFFIXES, list_image_files
from counterlens.datasets.tables import TABLE_SUFFIXES, UNSUPPORTED_WORKBOOK_SUFFIXES
from counterlens.errors import InputError

PathLike = str | os.PathLike[str]
DOCUMENT_SUFFIXES = IMAGE_SUFFIXES | {".pdf"}
_SOURCE_TABLE_SUFFIXES = (*TABLE_SUFFIXES, *UNSUPPORTED_WORKBOOK_SUFFIXES, ".json", ".jsonl", ".txt")


def is_table(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a table."""
    return path.suffix.lower() in _SOURCE_TABLE_SUFFIXES


def read_source_rows(sources: Sequence[PathLike], image_directory: Path | None = None) -> list[Question]:
    """Return a row with images and no question for each image of `sources`.

    A file in a directory is named by its path from there. `image_directory` applies to the paths in a table.
    """
    rows = []
    for source in sources:
        path = Path(source).expanduser()
        if path.is_dir():
            files = list_image_files(path, DOCUMENT_SUFFIXES)
            rows += [_create_row(file, file.relative_to(path) if len(sources) == 1 else file) for file in files]
        elif path.is_file() and is_table(path):
            rows += _read_table_rows(path, image_directory)
        elif path.is_file() or (len(sources) > 1 and not is_table(path) and not glob.has_magic(str(path))):
            rows.append(_create_row(path, path))
        else:
            rows += [_create_row(file, file) for file in _expand_pattern(str(path))]
    if not rows:
        raise InputError(f"{', '.join(map(str, sources)) or 'the source'}: has no images")
    return rows


def _create_row(path: Path, name: Path) -> Question:
    return Question(name.as_posix(), (path,), image_names=(name.as_posix(),))


def _expand_pattern(pattern: str) -> list[Path]:
    paths = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207 - the pattern may be absolute
    files = [path for path in paths if path.is_file() and path.suffix.lower() in DOCUMENT_SUFFIXES]
    if not files:
        raise InputError(f"{pattern}: not a directory, a table, an image, or a pattern that matches images")
    return files


def _read_table_rows(path: Path, image_directory: Path | None) -> list[Question]:
    rows = []
    for question, record in read_question_rows(path, image_directory, [IMAGE_COLUMNS]):
        question = require_images(question, record)
        has_id = question.id != f"line {record.line_number}"
        row_id = question.id if has_id or question.error else ", ".join(question.image_names)
        rows.append(Question(row_id, question.images, image_names=question.image_names, error=question.error))
    return rows
