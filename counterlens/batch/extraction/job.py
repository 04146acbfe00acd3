"""`extract`: the same typed fields from many images."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, create_model
from pydantic import Field as ModelField

from counterlens.batch.answers_file import ResumeMode, Row
from counterlens.batch.extraction.fields import FieldExtractor, run_procedure
from counterlens.batch.extraction.schema import Field, JsonSchema
from counterlens.batch.extraction.sources import PathLike, is_table, read_source_rows
from counterlens.batch.extraction.table import (
    Cell,
    ExtractionTable,
    create_cells,
    create_metadata,
    get_cell_id,
    get_table_fields,
)
from counterlens.batch.result_table import ResultTable
from counterlens.batch.runner import BatchRunner
from counterlens.datasets.embedded_images import load_table_images
from counterlens.datasets.questions import Question
from counterlens.datasets.table_writer import check_table_suffix
from counterlens.datasets.values import DateOrder
from counterlens.errors import InputError, format_error
from counterlens.graph.compiled import CounterlensGraph
from counterlens.graph.context import GraphContext
from counterlens.graph.settings import Settings
from counterlens.runtime.jobs import ProgressCallback, acquire_writer_lock


@dataclass(frozen=True)
class ExtractedRow[Model: BaseModel]:
    """The fields of one image.

    Attributes:
        image: The image's name.
        values: The JSON value of each field. None if the image does not show it.
        parsed: `values` as an instance of the pydantic class, if the schema is one. Empty fields are None in it.
        confidence: The confidence of each field; 1 for one that a person has reviewed.
        evidence: The evidence of each field.
        notes: The notes on each field.
        error: Why the image could not be read, or why the class rejected `values`.
    """

    image: str
    values: dict[str, Any]
    parsed: Model | None
    confidence: dict[str, float | None]
    evidence: dict[str, list[dict[str, Any]]]
    notes: dict[str, list[str]]
    error: str | None


@dataclass(frozen=True, kw_only=True)
class _FieldQuestion(Question):
    field: Field
    root_schema: JsonSchema
    date_order: DateOrder | None

    def get_content(self) -> list[Any]:
        return [_describe_field(self.field), self.date_order]


def extract[Model: BaseModel](
    source: PathLike | Sequence[PathLike],
    schema: type[Model] | JsonSchema,
    out: PathLike | None = None,
    settings: Settings | None = None,
    *,
    context: GraphContext | None = None,
    image_directory: Path | None = None,
    date_order: DateOrder | None = None,
    resume_mode: ResumeMode = ResumeMode.VERIFY,
    worker_count: int | None = None,
    progress: ProgressCallback | None = None,
) -> list[ExtractedRow[Model]]:
    """Ask for each field of `schema` in each image of `source`, and return a row for each image.

    Args:
        source: A directory, a glob pattern, a table of images or an image file, or a list of those.
        schema: A pydantic class or a JSON Schema. A field's `description` is its question.
        out: A .csv, .tsv, .xlsx, .parquet or .jsonl table to write, and to resume from.
        settings: The graph's settings.
        context: The graph's components, as in `build_graph`.
        image_directory: Where the paths in a `source` table start, if not beside it.
        date_order: How to read 01/02/2024: "dmy", "mdy" or "ymd". By default, as the field's other dates are written.
        resume_mode: What to do with the answers of an earlier run into `out`.
        worker_count: The number of Ray workers, which load their own components. None answers in this process.
        progress: Receives the number of answered cells and their total.

    Example:
        >>> class Receipt(BaseModel):
        ...     total: float = Field(description="What is the total amount?")
        >>> [row.parsed.total for row in extract("receipts", Receipt, "receipts.xlsx")]
    """
    model_class = None if isinstance(schema, dict) else schema
    json_schema = schema if isinstance(schema, dict) else schema.model_json_schema()
    fields = get_table_fields(json_schema)
    if date_order not in (None, "dmy", "mdy", "ymd"):
        raise InputError(f"date_order is {date_order!r}; use dmy, mdy or ymd")
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    source_rows = read_source_rows(sources, image_directory)
    source_tables = [
        path for path in (Path(name).expanduser() for name in sources) if path.is_file() and is_table(path)
    ]
    questions = _create_questions(source_rows, fields, json_schema, date_order)
    context = context.with_settings(settings or context.settings) if context else GraphContext(settings)
    runner = BatchRunner(context, worker_count, progress, _answer_field)
    metadata = create_metadata(json_schema, source_rows, source_tables, Path(out).resolve().parent if out else Path())
    if out is None:
        rows = create_cells(metadata, list(runner.iterate_rows(questions)))
    else:
        if Path(out).exists() and any(map(Path(out).samefile, source_tables)):
            raise InputError(f"{out}: this is the source table; choose another for --out")
        rows = _extract_into_table(runner, questions, Path(out), metadata, resume_mode)
    return [_create_extracted_row(cells, model_class) for cells in rows]


def _create_questions(
    source_rows: Sequence[Question], fields: Sequence[Field], schema: JsonSchema, date_order: DateOrder | None
) -> list[_FieldQuestion]:
    """Return a question for each field of each row. Rows that repeat an id and its images share theirs."""
    rows_by_id: dict[str, Question] = {}
    for row in source_rows:
        if rows_by_id.setdefault(str(row.id), row).images != row.images:
            raise InputError(f"two different images are called {row.id}; give each row its own value in a column id")
    return [
        _FieldQuestion(
            get_cell_id(row.id, field.name),
            row.images,
            field.question,
            image_names=row.image_names,
            error=row.error,
            field=field,
            root_schema=schema,
            date_order=date_order if _has_dates(field) else None,
        )
        for row in rows_by_id.values()
        for field in fields
    ]


def _has_dates(field: Field) -> bool:
    return field.is_date or any(map(_has_dates, field.children))


def _describe_field(field: Field) -> list[Any]:
    return [field.question, field.schema, [[child.name, _describe_field(child)] for child in field.children]]


def _answer_field(graph: CounterlensGraph, question: _FieldQuestion) -> Row:
    request = {"images": load_table_images(question.images)}
    extractor = FieldExtractor(question.root_schema, request, date_order=question.date_order)
    result = run_procedure(graph, extractor.extract(question.field))
    return {name: getattr(result, name) for name in ("value", "confidence", "text", "evidence", "notes", "tool_errors")}


def _extract_into_table(
    runner: BatchRunner, questions: Sequence[Question], path: Path, metadata: dict[str, Any], resume_mode: ResumeMode
) -> list[list[Cell]]:
    check_table_suffix(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with acquire_writer_lock(path):
        result_table = ResultTable(path)
        result_table.prepare(resume_mode)
        answers = runner.complete_answers_file(result_table.answers_path, questions, resume_mode)
        table = ExtractionTable(result_table, metadata, answers)
        table.write()
        return table.rows


def _create_extracted_row[Model: BaseModel](cells: list[Cell], model_class: type[Model] | None) -> ExtractedRow[Model]:
    values = {cell.field: cell.value for cell in cells}
    error = next((cell.error for cell in cells if cell.error), None)
    parsed = None
    if model_class and not error:
        try:
            parsed = _validate_model(model_class, values)
        except ValidationError as validation_error:
            error = format_error(validation_error)
    return ExtractedRow(
        image=cells[0].image,
        values=values,
        parsed=parsed,
        confidence={cell.field: 1.0 if cell.reviewed else cell.confidence for cell in cells},
        evidence={cell.field: cell.evidence for cell in cells},
        notes={cell.field: cell.notes for cell in cells},
        error=error,
    )


def _validate_model[Model: BaseModel](model_class: type[Model], values: dict[str, Any]) -> Model:
    """Validate `values`. If `model_class` rejects an empty field, use a subclass in which those default to None."""
    try:
        return model_class.model_validate_json(json.dumps(values))
    except ValidationError:
        empty_fields: dict[str, Any] = {
            name: (Any, ModelField(None, alias=info.alias))
            for name, info in model_class.model_fields.items()
            if values.get(info.alias or name) is None
        }
        if not empty_fields:
            raise
    subclass = create_model(model_class.__name__, __base__=model_class, **empty_fields)
    return subclass.model_validate_json(
        json.dumps({name: value for name, value in values.items() if value is not None})
    )
