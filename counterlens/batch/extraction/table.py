"""The table that `extract` writes: its cells with their evidence, and a person's corrections to them."""

import base64
import json
import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from counterlens.batch.answers_file import Row, hash_image
from counterlens.batch.extraction.fields import AMBIGUOUS_DATE_NOTE, AMBIGUOUS_DATE_PROBABILITY
from counterlens.batch.extraction.parsing import format_cell_value, is_ambiguous_date, parse_field_text
from counterlens.batch.extraction.schema import Field, FieldType, JsonSchema, parse_schema
from counterlens.batch.extraction.sources import read_source_rows
from counterlens.batch.result_table import ResultTable
from counterlens.datasets.embedded_images import EmbeddedImage
from counterlens.datasets.questions import Question
from counterlens.datasets.tables import read_json
from counterlens.datasets.values import DateOrder, parse_dates
from counterlens.errors import InputError, SetupError
from counterlens.runtime.files import write_atomically
from counterlens.runtime.jobs import JsonlWriter, acquire_writer_lock

__all__ = ["Cell", "ExtractionTable", "format_cell_value"]

CORRECTIONS_FORMAT_VERSION = 1
_COMPOSITE_TYPES = (FieldType.ARRAY, FieldType.OBJECT, FieldType.JSON)


@dataclass(frozen=True)
class Cell:
    """One field of one row.

    Attributes:
        row_index: The row's index in the table.
        image: The name of the row's image.
        value: A JSON value: the person's if `reviewed`, and otherwise the model's.
        confidence: The model's confidence in its own value.
        choices: The options of an enum.
        error: Why the field could not be asked, if so.
    """

    row_index: int
    image: str
    field: str
    question: str
    value: Any
    confidence: float | None
    evidence: list[dict[str, Any]]
    notes: list[str]
    schema: JsonSchema
    choices: tuple[str, ...] = ()
    reviewed: bool = False
    error: str | None = None


def get_table_fields(schema: JsonSchema) -> tuple[Field, ...]:
    """Return the properties of `schema`. Raise `InputError` if they cannot be the columns of a table."""
    root = parse_schema(schema)
    if root.type is not FieldType.OBJECT:
        raise InputError('the schema has no fields; write {"type": "object", "properties": {...}}, or use --field')
    columns = Counter(["image", "error", *_list_field_columns(root.children)])
    if duplicates := [name for name, count in columns.items() if count > 1]:
        raise InputError(f"the table would have two columns named {duplicates[0]}; rename that field")
    return root.children


def get_cell_id(row_id: str | int, field_name: str) -> str:
    """Return the id under which the answers file holds the field `field_name` of the row `row_id`."""
    return f"{row_id}#{field_name}"


def create_metadata(
    schema: JsonSchema, source_rows: Sequence[Question], source_tables: Sequence[Path], directory: Path
) -> dict[str, Any]:
    """Return what `ExtractionTable` needs beside the answers. Paths are relative to `directory`, to move with it."""

    def describe_row(row: Question) -> Row:
        paths = [None if isinstance(image, EmbeddedImage) else _make_relative(image, directory) for image in row.images]
        digests = [hash_image(image) for image in row.images]
        return {"id": row.id, "image": ", ".join(row.image_names), "paths": paths, "digests": digests}

    return {
        "schema": schema,
        "rows": [describe_row(row) for row in source_rows],
        "source_tables": [_make_relative(path, directory) for path in source_tables],
    }


def create_cells(metadata: dict[str, Any], answers: Sequence[Row]) -> list[list[Cell]]:
    """Return the cells of each row in `metadata`, from the rows `answers` of an answers file."""
    answers_by_id = {answer["id"]: answer for answer in answers}
    columns = []
    for field in get_table_fields(metadata["schema"]):
        missing_answer = {"error": "not answered yet; run `counterlens extract` again"}
        column = [answers_by_id.get(get_cell_id(row["id"], field.name), missing_answer) for row in metadata["rows"]]
        if field.is_date:
            column = _resolve_ambiguous_dates(field, column)
        pairs = enumerate(zip(metadata["rows"], column, strict=True))
        columns.append([_create_cell(index, row["image"], field, answer) for index, (row, answer) in pairs])
    return [list(cells) for cells in zip(*columns, strict=True)]


class ExtractionTable:
    """The extraction results at `table`, which `metadata` describes and whose answers file has the rows `answers`.

    Attributes:
        path: The table's path.
        labels_path: The reviewed cells, as a file for `eval custom` and `calibrate custom`.
    """

    def __init__(self, table: ResultTable, metadata: dict[str, Any], answers: Sequence[Row]) -> None:
        self.path = table.path
        self.labels_path = table.state_directory / "labels.jsonl"
        self._table = table
        self._metadata = metadata
        self._fields = {field.name: field for field in get_table_fields(metadata["schema"])}
        self._corrections_path = table.state_directory / "corrections.json"
        self._corrections = self._read_corrections()
        self._manifest = table.read_manifest()
        self._lock = threading.Lock()
        self._model_rows = create_cells(metadata, answers)

    @classmethod
    def open(cls, path: Path) -> ExtractionTable:
        """Open the table that `extract` wrote to `path`."""
        table = ResultTable(Path(path))
        metadata = table.read_manifest()
        if "schema" not in metadata:
            raise InputError(f"{path}: not a table from `counterlens extract`, or {table.state_directory} is missing")
        return cls(table, metadata, JsonlWriter(table.answers_path).read())

    @property
    def rows(self) -> list[list[Cell]]:
        """The cells of each row, with the corrections applied."""
        return [[self._apply_correction(cell) for cell in cells] for cells in self._model_rows]

    @property
    def cells(self) -> list[Cell]:
        """The cells that can be reviewed, from the least confident. Reviewing does not change their order."""
        cells = [cell for row in self.rows for cell in row if not cell.error]
        return sorted(cells, key=lambda cell: cell.confidence or 0.0)

    def load_images(self, cell: Cell) -> list[Path | bytes]:
        """Return the images of the row of `cell`, which its evidence indexes."""
        row = self._metadata["rows"][cell.row_index]
        images: list[Path | bytes] = []
        for path, digest in zip(row["paths"], row["digests"], strict=True):
            if path is None and digest not in self._embedded_images:
                raise InputError(f"{cell.image}: is no longer in {', '.join(self._metadata['source_tables'])}")
            images.append(self._resolve_path(path) if path else self._embedded_images[digest].read())
        return images

    def accept(self, cell: Cell) -> Cell:
        """Record that the value of `cell` is right, save the table, and return the reviewed cell."""
        return self._review(cell, cell.value)

    def correct(self, cell: Cell, text: str) -> Cell:
        """Set `cell` to the value written as `text`, which may be empty, save the table, and return the cell."""
        field = self._fields[cell.field]
        if field.is_date and is_ambiguous_date(text):
            raise InputError(f"in {text!r} the day and the month could be swapped; write it as 2024-12-31")
        return self._review(cell, parse_field_text(field, text.strip()) if text.strip() else None)

    def write(self) -> None:
        """Write the table and the labeled file. The caller holds the writer lock."""
        rows = self.rows
        has_own_ids = "id" not in self._fields and any(
            row["id"] != row["image"] for row in self._metadata["rows"] if row["digests"]
        )
        columns = ["id"] * has_own_ids + ["image", *_list_field_columns(self._fields.values())]
        if any(cell.error for cells in rows for cell in cells):
            columns.append("error")
        self._table.write(columns, [self._create_table_row(cells) for cells in rows], self._metadata)
        self._manifest = self._table.read_manifest()
        if self._corrections:
            reviewed_cells = [cell for cells in rows for cell in cells if cell.reviewed]
            labels = [
                self._create_label(cell)
                for cell in reviewed_cells
                if self._fields[cell.field].type not in _COMPOSITE_TYPES
            ]
            JsonlWriter(self.labels_path).rewrite(labels)

    def _review(self, cell: Cell, value: Any) -> Cell:
        with self._lock, acquire_writer_lock(self.path):
            self._table.check_unmodified()
            if self._table.read_manifest() != self._manifest or self._read_corrections() != self._corrections:
                raise SetupError(f"{self.path}: was written by another run since it was opened; open it again")
            corrections = self._corrections | {self._get_correction_key(cell): value}
            document = {"format": CORRECTIONS_FORMAT_VERSION, "values": corrections}
            write_atomically(self._corrections_path, json.dumps(document, indent=1).encode())
            self._corrections = corrections
            try:
                self.write()
            finally:  # a failed write, as when a spreadsheet locks the table, has changed the manifest too
                self._manifest = self._table.read_manifest()
        return self._apply_correction(cell)

    def _read_corrections(self) -> dict[str, Any]:
        if not self._corrections_path.exists():
            return {}
        document = read_json(self._corrections_path)
        if document.get("format") != CORRECTIONS_FORMAT_VERSION:
            raise SetupError(f"{self._corrections_path}: was written by a newer counterlens")
        return document["values"]

    def _get_correction_key(self, cell: Cell) -> str:
        """A correction follows the image's content, and lapses when the field's question or type changes."""
        digests = self._metadata["rows"][cell.row_index]["digests"]
        return json.dumps([cell.field, self._fields[cell.field].type, cell.question, *digests])

    def _apply_correction(self, cell: Cell) -> Cell:
        key = self._get_correction_key(cell)
        return replace(cell, value=self._corrections[key], reviewed=True) if key in self._corrections else cell

    def _create_table_row(self, cells: list[Cell]) -> Row:
        errors = dict.fromkeys(cell.error for cell in cells if cell.error)
        row_id = self._metadata["rows"][cells[0].row_index]["id"]
        row = {"id": row_id, "image": cells[0].image, "error": "; ".join(errors) or None}
        for cell in cells:
            is_date = self._fields[cell.field].type is FieldType.DATE and cell.value
            row[cell.field] = date.fromisoformat(cell.value) if is_date else cell.value
            confidence = 1.0 if cell.reviewed else cell.confidence
            row[f"{cell.field}_confidence"] = None if confidence is None else round(confidence, 3)
        return row

    def _create_label(self, cell: Cell) -> Row:
        field = self._fields[cell.field]
        row = self._metadata["rows"][cell.row_index]
        images = [
            _make_relative(image, self.labels_path.parent)
            if isinstance(image, Path)
            else f"data:;base64,{base64.b64encode(image).decode()}"
            for image in self.load_images(cell)
        ]
        label = {
            "id": f"{cell.row_index + 1}:{get_cell_id(row['id'], cell.field)}",
            "image": images,
            "question": cell.question,
            "category": cell.field,
        }
        if cell.value is None:
            return label | {"answers": ["none"]}
        if len(field.choices) > 1:
            choice = next((text for text, value in field.choices.items() if value == cell.value), None)
            if choice is not None:
                return label | {"answers": [choice], "choices": list(field.choices)}
        return label | {"answers": [format_cell_value(cell.value)]}

    def _resolve_path(self, path: str) -> Path:
        return (self.path.parent.resolve() / path).resolve()

    @cached_property
    def _embedded_images(self) -> dict[str, EmbeddedImage]:
        rows = read_source_rows([self._resolve_path(path) for path in self._metadata["source_tables"]])
        return {image.digest: image for row in rows for image in row.images if isinstance(image, EmbeddedImage)}


def _list_field_columns(fields: Iterable[Field]) -> list[str]:
    return [column for field in fields for column in (field.name, f"{field.name}_confidence")]


def _make_relative(path: str | Path, directory: Path) -> str:
    try:
        return os.path.relpath(Path(path).resolve(), directory.resolve())
    except ValueError:  # another Windows drive, or a name with a null byte
        return str(Path(path).absolute())


def _create_cell(row_index: int, image: str, field: Field, answer: Row) -> Cell:
    return Cell(
        row_index=row_index,
        image=image,
        field=field.name,
        question=field.question,
        value=answer.get("value"),
        confidence=answer.get("confidence"),
        evidence=answer.get("evidence", []),
        notes=answer.get("notes", []),
        schema=field.schema,
        choices=tuple(field.choices),
        error=answer.get("error"),
    )


def _resolve_ambiguous_dates(field: Field, answers: list[Row]) -> list[Row]:
    """Read a date such as 01/02/2024 in the order that most of the unambiguous dates in `answers` have."""
    order_sets = [parse_dates(answer["text"]).keys() - {"ymd"} for answer in answers if answer.get("value")]
    votes = Counter(order for orders in order_sets if len(orders) == 1 for order in orders)
    if votes["dmy"] == votes["mdy"]:
        return answers
    order: DateOrder = "dmy" if votes["dmy"] > votes["mdy"] else "mdy"
    probability = (votes[order] + 1) / (votes.total() + 2)  # Laplace's rule of succession
    resolved_answers = []
    for answer in answers:
        if AMBIGUOUS_DATE_NOTE in answer.get("notes", []):
            first_part = "day" if order == "dmy" else "month"
            note = f"the {first_part} was read first, as in {votes[order]} of {votes.total()} unambiguous dates"
            answer = answer | {
                "value": parse_field_text(field, answer["text"], order),
                "confidence": answer["confidence"] and answer["confidence"] * probability / AMBIGUOUS_DATE_PROBABILITY,
                "notes": [note if text == AMBIGUOUS_DATE_NOTE else text for text in answer["notes"]],
            }
        resolved_answers.append(answer)
    return resolved_answers
