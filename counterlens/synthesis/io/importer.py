"""Import pairs and single examples from a table into a store."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from counterlens.datasets.gqa import parse_gqa_program
from counterlens.datasets.questions import get_image_names, resolve_image_path
from counterlens.datasets.tables import Record, read_table
from counterlens.errors import InputError, format_error
from counterlens.images.loading import ImageInput
from counterlens.programs.pairs import Example, Pair, assign_split
from counterlens.programs.parser import parse_program
from counterlens.programs.schema import Program, program_from_json
from counterlens.retrieval.store import DATABASE, PairStore
from counterlens.runtime.jobs import ProgressCallback, acquire_writer_lock
from counterlens.synthesis.building import BuildReport
from counterlens.synthesis.editing.canvas import normalize_for_storage

EXAMPLE_COLUMNS = ("image", "question", "answer", "program", "knowledge")
COUNTERFACTUAL_COLUMNS = tuple(f"counterfactual_{name}" for name in EXAMPLE_COLUMNS)
COLUMNS = (*EXAMPLE_COLUMNS, *COUNTERFACTUAL_COLUMNS, "edits", "split", "source", "model_labelled")
_SPLIT_ALIASES = {"val": "validation", "valid": "validation", "dev": "validation", "training": "train"}
_SPLIT_PRIORITIES = {"test": 0, "validation": 1}
_BATCH_SIZE = 64


class _LoadedImage(NamedTuple):
    source_digest: str  # The digest of the file, before conversion for storage.
    image: ImageInput


@dataclass(frozen=True)
class PairImporter:
    """Imports the rows of a table into a pair store.

    Attributes:
        table_path: A JSON Lines, CSV or Parquet file, or GQA's questions file.
        plan_program: Returns the program for the question of a row that has none.
        image_directory: The base of relative image paths. Defaults to the table's directory.
        column_mapping: Maps names in `COLUMNS` to the table's column names, where they differ.
    """

    table_path: Path
    plan_program: Callable[[str], Program]
    image_directory: Path | None = None
    column_mapping: Mapping[str, str] | None = None

    def import_into(self, store_directory: Path, on_progress: ProgressCallback | None = None) -> BuildReport:
        """Add the rows to the store in `store_directory`, and report row counts to `on_progress`. Idempotent."""
        # Held-out rows are added first, so that an image which the table assigns to two splits is held out.
        rows = sorted(self._read_rows(), key=lambda row: _SPLIT_PRIORITIES.get(_get_split(row), 2))
        store = PairStore(store_directory, create=True)
        report = BuildReport()
        with acquire_writer_lock(store_directory / DATABASE):
            initial_pair_count = len(store)
            processed_count = 0
            for batch in batched(rows, _BATCH_SIZE, strict=False):
                self._add_rows(batch, store, report)
                processed_count += len(batch)
                if on_progress:
                    on_progress(processed_count, len(rows))
            report.added_count = len(store) - initial_pair_count
        return report

    def _read_rows(self) -> list[Record]:
        mapping = {name.strip().lower(): alias.strip().lower() for name, alias in (self.column_mapping or {}).items()}
        if unknown_columns := mapping.keys() - COLUMNS:
            raise InputError(f"{unknown_columns.pop()} is not a column to map; the columns are {', '.join(COLUMNS)}")
        rows = read_table(self.table_path, [mapping.get(name) or name for name in ("image", "question", "answer")])
        table_columns = {name for row in rows for name in row.fields}
        if missing_columns := {"question", "answer", *mapping.values()} - {"", *table_columns, *mapping}:
            raise InputError(
                f"{self.table_path}: has no column {min(missing_columns)}; it has {', '.join(sorted(table_columns))}"
            )
        return [_apply_column_mapping(row, mapping) for row in rows]

    def _add_rows(self, rows: Sequence[Record], store: PairStore, report: BuildReport) -> None:
        pairs_by_line: dict[int, Pair] = {}
        images: set[ImageInput] = set()
        for row in rows:
            try:
                pair, pair_images = self._parse_pair(row)
            except (InputError, ValidationError) as error:
                report.errors.append(f"line {row.line_number}: {format_error(error)}")
                continue
            pairs_by_line[row.line_number] = pair
            images.update(pair_images)
        rejected_pairs = store.add(list(pairs_by_line.values()), images)
        for line_number, pair in pairs_by_line.items():
            if pair in rejected_pairs:
                report.errors.append(f"line {line_number}: its images are in two splits")

    def _parse_pair(self, row: Record) -> tuple[Pair, list[ImageInput]]:
        if row.error:
            raise InputError(row.error)
        image_names = get_image_names(row)
        if len(image_names) != 1:
            raise InputError("a row names one image")
        source_digest, original_image = self._load_cell_image(image_names[0])
        images = [original_image]
        original = self._parse_example(row, "", original_image, None)
        counterfactual = None
        if any(row.fields.get(name) for name in COUNTERFACTUAL_COLUMNS):
            counterfactual_image = self._load_cell_image(row.fields.get("counterfactual_image") or "").image
            images.append(counterfactual_image)
            counterfactual = self._parse_example(row, "counterfactual_", counterfactual_image, original)
        edits = row.fields.get("edits") or []
        fields = {
            "original": original,
            "counterfactual": counterfactual,
            "edits": edits if isinstance(edits, list) else [str(edits)],
            "source": row.get_text("source") or f"{self.table_path.stem}/{row.get_text('id') or row.line_number}",
            "source_image": row.get_text("source_image") or source_digest,
            "model_labelled": row.get_text("model_labelled") or False,
            "split": _get_split(row) or assign_split(original_image.digest),
            "graph_size": row.fields.get("graph_size") or None,
        }
        return Pair.model_validate(fields), images

    def _parse_example(self, row: Record, prefix: str, image: ImageInput, original: Example | None) -> Example:
        """Parse the columns of `row` that start with `prefix`. The question and program default to `original`'s."""
        question = row.get_text(f"{prefix}question") or (original.question if original else "")
        answer = row.get_text(f"{prefix}answer")
        if not question:
            raise InputError(f"it has no {prefix}question")
        if not answer:
            raise InputError(f"it has no {prefix}answer")
        if program_cell := row.fields.get(f"{prefix}program"):
            program = _parse_program_cell(program_cell)
        elif original and question == original.question:
            program = original.program
        elif row.fields.get("semantic") and not prefix:
            program = parse_gqa_program(row.fields)
        else:
            program = self.plan_program(question)
        knowledge = row.get_text(f"{prefix}knowledge")
        return Example(image=image.digest, question=question, program=program, knowledge=knowledge, answer=answer)

    def _load_cell_image(self, cell: Any) -> _LoadedImage:
        """Load the image of `cell`, which is a file name or, in Parquet, a mapping with `bytes` or `path`."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if not cell:
            raise InputError("an image is not named")
        if isinstance(cell, bytes):
            return _load_image(cell)
        return _load_image(resolve_image_path(str(cell), self.image_directory or self.table_path.parent))


@lru_cache(maxsize=64)
def _load_image(source: bytes | Path) -> _LoadedImage:
    image = ImageInput.read(source)
    return _LoadedImage(image.digest, normalize_for_storage(image))


def _apply_column_mapping(row: Record, mapping: Mapping[str, str]) -> Record:
    mapped_fields = {name: row.fields.get(alias) for name, alias in mapping.items()}
    return replace(row, fields={**row.fields, **mapped_fields})


def _get_split(row: Record) -> str:
    split = row.get_text("split").lower()
    return _SPLIT_ALIASES.get(split, split)


def _parse_program_cell(cell: Any) -> Program:
    """Parse program text, a list of step strings or a list of step objects. A list may be JSON text."""
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        return parse_program(cell)
    try:
        steps = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError) as error:
        raise InputError(f"the program is not valid JSON ({error})") from error
    if isinstance(steps, list) and all(isinstance(step, str) for step in steps):
        return parse_program(", ".join(steps))
    return program_from_json(steps)
