"""Question files: rows of id, image and question, under the column names that common data sets use."""

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_lowercase
from typing import Any
from urllib.request import url2pathname

from counterlens.datasets.embedded_images import EmbeddedImage, ImageSpool, TableImage, get_image_name
from counterlens.datasets.tables import Column, Record, format_id, format_text, iterate_table
from counterlens.errors import InputError
from counterlens.images.sources import decode_base64, decode_data_url

# The accepted names of each column, by precedence.
ID_COLUMNS = ("id", "question_id", "qid", "index", "pid", "uid", "sample_id")
_PATH_COLUMNS = ("image_path", "image_paths", "image_file", "image_filename", "image_name", "img_path", "file_name")
_IMAGE_COLUMNS = (
    "image",
    "images",
    *_PATH_COLUMNS,
    "img",
    "photo",
    "picture",
    "file",
    "file_path",
    "path",
    "image_url",
)
_NUMBERED_IMAGE_COLUMNS = tuple(f"image_{number}" for number in range(1, 33))
IMAGE_COLUMNS = (*_IMAGE_COLUMNS, *_NUMBERED_IMAGE_COLUMNS, "image_id", "decoded_image")
QUESTION_COLUMNS = ("question", "query", "prompt", "text")
_CHOICE_COLUMNS = ("choices", "options")

_MIN_BASE64_LENGTH = 65  # longer than a hexadecimal SHA-256, which may be a file name
_MAX_PATH_LENGTH = 4096


@dataclass(frozen=True)
class Question:
    """A row of a question file.

    Attributes:
        choices: The allowed answers, if the row has any.
        image_names: The `images` as the row names them.
        error: Why the row is invalid, if it is.
    """

    id: str | int
    images: tuple[TableImage, ...] = ()
    question: str = ""
    rationale: str = ""
    choices: tuple[str, ...] = ()
    image_names: tuple[str, ...] = ()
    error: str | None = None

    def get_content(self) -> list[Any]:
        """Return the JSON values that, with the images, decide the answer."""
        return [self.question, self.rationale, *([self.choices] if self.choices else [])]


def read_questions(path: Path, image_directory: Path | None = None) -> list[Question]:
    """Read `path`. Image paths are relative to `image_directory`, or else to the file or to images/ beside it."""
    rows = read_question_rows(path, image_directory, [IMAGE_COLUMNS, QUESTION_COLUMNS])
    questions = [require_images(question, record) for question, record in rows]
    check_ids([str(question.id) for question in questions], path)
    return questions


def read_question_rows(
    path: Path, image_directory: Path | None, columns: Collection[Column]
) -> list[tuple[Question, Record]]:
    """Return each row of `path` as a question, and as a record without its images. A header must have `columns`."""
    if image_directory and not image_directory.is_dir():
        raise InputError(f"{image_directory}: not a directory of images")
    directories = [image_directory] if image_directory else [path.parent, path.parent / "images"]
    parser = _RowParser(directories, ImageSpool())
    rows = [
        (parser.parse_question(record), record.drop_fields(IMAGE_COLUMNS)) for record in iterate_table(path, columns)
    ]
    return list(_resolve_image_indices(rows))


def require_images(question: Question, record: Record) -> Question:
    """Return `question`, with an error that names the line of `record` if it has no image."""
    if question.images or question.error:
        return question
    return replace(question, error=f"line {record.line_number}: no image is named")


def check_ids(ids: list[str], path: Path) -> None:
    """Raise `InputError` if the `ids` read from `path` are empty or not unique."""
    if not ids:
        raise InputError(f"{path}: holds no questions")
    if duplicates := [key for key, count in Counter(ids).items() if count > 1]:
        raise InputError(f"{path}: the id {duplicates[0]} is used more than once; give each row its own in a column id")


def get_image_names(record: Record) -> list[Any]:
    """Return the image cells of `record`, or the file name for GQA's `imageId`."""
    cell = record.find_value(_IMAGE_COLUMNS)
    decoded_image = record.find_value(["decoded_image"])  # MathVista's `image` is only a name
    if decoded_image is not None or cell is not None:
        return parse_list(decoded_image or cell)
    numbered_cells = [record.fields.get(name) for name in _NUMBERED_IMAGE_COLUMNS]
    if any(numbered_cells):
        return list(filter(None, numbered_cells))
    image_id = format_id(record.find_value(["image_id"]))
    if not image_id:
        return []
    return [image_id if Path(image_id).suffix else f"{image_id}.jpg"]


def resolve_image_path(name: str, image_directory: Path) -> Path:
    """Resolve `name`, which may use backslashes or ~, against `image_directory`."""
    return image_directory / os.path.expanduser(name.strip().replace("\\", "/"))  # noqa: PTH111 - Path's raises for ~x


def parse_list(cell: Any) -> list[Any]:
    """Return the items of `cell`, which is a list, a list written in JSON or Python syntax, or a single item."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, TypeError):
                return list(parse(cell.strip()))
    return cell if isinstance(cell, list) else [cell]


@dataclass(frozen=True)
class _RowParser:
    directories: list[Path]
    spool: ImageSpool

    def parse_question(self, record: Record) -> Question:
        question_id = record.find_value(ID_COLUMNS)
        if not isinstance(question_id, int):
            question_id = format_id(question_id) or f"line {record.line_number}"
        text = record.find_value(QUESTION_COLUMNS)
        question = Question(question_id, question=format_text(text))
        try:
            if record.error:
                raise InputError(record.error)
            if not all(isinstance(value, str | None) for value in (text, record.fields.get("rationale") or None)):
                raise InputError("the question and rationale must be text")
            cells = get_image_names(record)
            images = tuple(self._parse_image(cell, record) for cell in cells)
            choices = _parse_choices(record)
        except InputError as error:
            return replace(question, error=f"line {record.line_number}: {error}")
        image_names = tuple(
            format_id(cell) if isinstance(image, str) and not isinstance(cell, dict) else get_image_name(image)
            for cell, image in zip(cells, images, strict=True)
        )
        return replace(
            question, images=images, rationale=record.get_text("rationale"), choices=choices, image_names=image_names
        )

    def _parse_image(self, cell: Any, record: Record) -> str | EmbeddedImage:
        name = record.find_value(_PATH_COLUMNS)
        if isinstance(cell, dict):  # Hugging Face's image feature
            name = cell.get("path") or name
            cell = cell.get("bytes") or cell.get("path") or cell.get("url") or cell.get("src")
        name = name if isinstance(name, str) and len(name) < _MAX_PATH_LENGTH else ""
        if isinstance(cell, bytes):
            return self.spool.add(cell, name)
        text = format_id(cell)
        scheme = text[:8].lower().partition(":")[0] if ":" in text[:8] else ""
        if not text:
            raise InputError("an image cell is empty")
        if scheme in ("http", "https"):
            raise InputError("images are not fetched from URLs; download the image and give its path")
        if scheme == "data":
            return self.spool.add(decode_data_url(text), name)
        if len(text) >= _MAX_PATH_LENGTH:
            return self.spool.add(decode_base64(text), name)
        path_text = url2pathname(text, require_scheme=True) if scheme == "file" else text
        candidates = [resolve_image_path(path_text, directory) for directory in self.directories]
        existing_path = next(filter(Path.is_file, candidates), None)
        if not existing_path and len(text) >= _MIN_BASE64_LENGTH and re.fullmatch(r"[\w+/\r\n-]+=*", text):
            return self.spool.add(decode_base64(text), name)
        return str(existing_path or candidates[0])


def _parse_choices(record: Record) -> tuple[str, ...]:
    """Read a list, delimited text, or one column for each letter (A, B or choice_a, choice_b)."""
    cell = record.find_value(_CHOICE_COLUMNS)
    if cell is None:
        cells = [record.fields.get(letter, record.fields.get(f"choice_{letter}")) for letter in ascii_lowercase]
        texts = [*map(format_text, cells), ""]
        choices = texts[: texts.index("")]
        return tuple(choices) if len(choices) > 1 else ()
    items = list(cell.values()) if isinstance(cell, dict) else parse_list(cell)
    for separator in (r"\n", r"\|", ";", r"(?<!\d),|,(?!\d{3})"):
        if items == [cell]:
            items = re.split(separator, str(cell))
    choices = [format_text(item) for item in items if format_text(item)]
    if len(choices) == 1:
        raise InputError(f"choices has only {choices[0]!r}; give a list, or separate them with |")
    return tuple(choices)


def _resolve_image_indices(rows: list[tuple[Question, Record]]) -> Iterator[tuple[Question, Record]]:
    """In VLMEvalKit's files, a repeated image is given as the `index` of the row that embeds it."""
    questions_by_index = {
        format_id(record.fields["index"]): question
        for question, record in rows
        if "index" in record.fields and any(isinstance(image, EmbeddedImage) for image in question.images)
    }
    for question, record in rows:
        source = questions_by_index.get(question.image_names[0]) if len(question.image_names) == 1 else None
        if source and isinstance(question.images[0], str):
            question = replace(question, images=source.images, image_names=source.image_names)
        yield question, record
