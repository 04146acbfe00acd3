"""Rows from JSON Lines, JSON, CSV, TSV, .xlsx or Parquet. All but a JSON document are read incrementally."""

import csv
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, time
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from counterlens.errors import InputError, format_error
from counterlens.runtime.files import open_text, read_text

Column = str | tuple[str, ...]  # a name, or alternative names
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
UNSUPPORTED_WORKBOOK_SUFFIXES = (".xls", ".ods", ".numbers")
FORMULA_PREFIX = r"\s*[=+\-@]"  # a spreadsheet evaluates a CSV cell that starts like this

_MAX_CELL_LENGTH = 2**28  # VLMEvalKit keeps whole images in cells
_MAX_HEADER_LINES = 20  # the number of lines that are searched for the header
_PARQUET_BATCH_SIZE = 8


@dataclass(frozen=True)
class Record:
    """A row of a table."""

    line_number: int  # the row number, in a format without lines
    fields: Mapping[str, Any]  # by lower-case name
    error: str | None = None  # why the row could not be read

    def get_text(self, name: str) -> str:
        """Return the field `name` as text, or an empty string if it is absent."""
        value = self.fields.get(name)
        return format_id(value) if name == "id" else format_text(value)

    def find_field(self, names: Iterable[str]) -> str:
        """Return the first field among `names` that is not blank, or an empty string. "Image Path" is image_path."""
        for name in names:
            field = self._fields_by_name.get(_normalize_name(name), "")
            value = self.fields.get(field) if field else None
            if value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
                return field
        return ""

    def find_value(self, names: Iterable[str]) -> Any:
        """Return the value of the first field among `names` that is not blank, or None."""
        field = self.find_field(names)
        return self.fields[field] if field else None

    def drop_fields(self, names: Iterable[str]) -> Record:
        """Return the record without the fields that `names` match."""
        dropped = {self._fields_by_name.get(_normalize_name(name)) for name in names}
        return replace(self, fields={field: value for field, value in self.fields.items() if field not in dropped})

    @cached_property
    def _fields_by_name(self) -> dict[str, str]:
        return {_normalize_name(field): field for field in self.fields}


def format_text(value: Any) -> str:
    """Return the cell `value` as text without surrounding whitespace."""
    return "" if value is None else str(value).replace("\N{NO-BREAK SPACE}", " ").strip()


def format_id(value: Any) -> str:
    """Return the cell `value` as an id. A spreadsheet may have written 2 as 2.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", format_text(value))


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`."""
    return _parse_json(read_text(path), path)


def read_table(path: Path, columns: Collection[Column]) -> list[Record]:
    """Return all the records of `iterate_table(path, columns)`."""
    return list(iterate_table(path, columns))


def iterate_table(path: Path, columns: Collection[Column]) -> Iterator[Record]:
    """Yield the rows of `path`. A sheet's header must have `columns`. A keyed JSON object gives its keys as "id"."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_WORKBOOK_SUFFIXES:
        raise InputError(f"{path}: {suffix} workbooks are not read; save the sheet as .xlsx or CSV (UTF-8)")
    if suffix == ".parquet":
        yield from _create_records(_iterate_parquet(path))
    elif suffix == ".xlsx":
        yield from _iterate_workbook(path, columns)
    else:
        with open_text(path) as file:
            leading_lines = _read_leading_lines(file)
            is_json = suffix == ".jsonl" or "".join(leading_lines).lstrip().startswith(("{", "["))
            if suffix in (".csv", ".tsv") or not is_json:
                yield from _parse_delimited(chain(leading_lines, file), columns, path)
            else:
                yield from _parse_json_records(leading_lines, file, path)


def read_rows(path: Path, columns: Collection[Column] = ()) -> list[Mapping[str, Any]]:
    """Read the fields of each row of `path`, as `read_table` does. Raise `InputError` if any row is invalid."""
    records = read_table(path, columns)
    if invalid_record := next((record for record in records if record.error), None):
        raise InputError(f"{path}, line {invalid_record.line_number}: {invalid_record.error}")
    return [record.fields for record in records]


@lru_cache(maxsize=1024)
def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.lower())


def _read_leading_lines(lines: Iterator[str]) -> list[str]:
    """Consume `lines` up to the second one that is not blank."""
    leading_lines = []
    nonblank_count = 0
    for line in lines:
        leading_lines.append(line)
        nonblank_count += bool(line.strip())
        if nonblank_count == 2:
            break
    return leading_lines


def _parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


def _parse_json_records(leading_lines: list[str], remaining_lines: Iterable[str], path: Path) -> Iterator[Record]:
    nonblank_lines = [line for line in leading_lines if line.strip()]
    lines: Iterable[str] = chain(leading_lines, remaining_lines)
    is_json_lines = len(nonblank_lines) == 2 and not _parse_json_line(1, nonblank_lines[0]).error
    if not is_json_lines:
        lines = list(lines)
        try:
            document = _parse_json("".join(lines), path)
        except InputError:
            if path.suffix.lower() == ".json":
                raise
        else:
            return _create_records(_list_document_rows(document))
    return (_parse_json_line(line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())


def _list_document_rows(document: Any) -> list[Any]:
    if isinstance(document, dict) and all(isinstance(row, dict) for row in document.values()):
        return [{"id": key, **row} for key, row in document.items()]
    return document if isinstance(document, list) else [document]


def _parse_json_line(line_number: int, line: str) -> Record:
    try:
        return _create_record(line_number, json.loads(line.rstrip().removesuffix(",")))
    except (ValueError, RecursionError) as error:
        return Record(line_number, {}, f"not valid JSON ({getattr(error, 'msg', error)})")


def _create_records(rows: Iterable[Any]) -> Iterator[Record]:
    return (_create_record(row_number, row) for row_number, row in enumerate(rows, 1))


def _create_record(line_number: int, row: Any) -> Record:
    if not isinstance(row, dict):
        return Record(line_number, {}, "not a JSON object")
    return Record(line_number, {key.strip().lower(): value for key, value in row.items()})


def _iterate_parquet(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException, default_memory_pool, parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(_PARQUET_BATCH_SIZE, use_threads=False):
                yield from batch.to_pylist()
        del file
        default_memory_pool().release_unused()  # a page of images is decoded whole, and may take a gigabyte
    except (OSError, ArrowException) as error:
        raise InputError(f"{path}: not a readable Parquet file ({format_error(error)})") from error


def _iterate_workbook(path: Path, columns: Collection[Column]) -> Iterator[Record]:
    """Read the first visible sheet that has a header with `columns`. A formula gives its last computed value."""
    from openpyxl import load_workbook

    try:
        with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
            for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # some writers record wrong dimensions, which would drop rows
                rows = enumerate(([*map(_convert_workbook_cell, row)] for row in sheet.values), 1)
                for _, cells in islice(rows, _MAX_HEADER_LINES):
                    if header := _match_header(cells, columns, path):
                        yield from _create_sheet_records(rows, header, "name the column")
                        return
    except (OSError, zipfile.BadZipFile, KeyError, ParseError) as error:
        raise InputError(f"{path}: not a readable .xlsx workbook ({format_error(error)})") from error
    raise _create_header_error(path, columns)


def _convert_workbook_cell(value: Any) -> Any:
    if isinstance(value, datetime) and value.time() == time():  # a workbook stores a date as its midnight
        return value.date().isoformat()
    return value


def _parse_delimited(lines: Iterator[str], columns: Collection[Column], path: Path) -> Iterator[Record]:
    """The header is the first line that names `columns` under one of the delimiters."""
    for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINES), 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line[:50_000]], delimiter=delimiter, skipinitialspace=True), [])
            if header := _match_header(cells, columns, path):
                rows = _parse_delimited_rows(lines, line_number, delimiter, path)
                return _create_sheet_records(rows, header, f"quote text that holds {delimiter!r}")
    raise _create_header_error(path, columns)


def _parse_delimited_rows(
    lines: Iterator[str], line_offset: int, delimiter: str, path: Path
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            unescaped_cells = [cell[1:] if re.match(f"'{FORMULA_PREFIX}", cell) else cell for cell in cells]
            yield line_offset + reader.line_num, unescaped_cells
    except csv.Error as error:
        raise InputError(f"{path}, line {line_offset + reader.line_num}: {error}; check its quotes") from error


def _match_header(cells: list[Any], columns: Collection[Column], path: Path) -> list[str] | None:
    """Return `cells` as a header if they name all of `columns`."""
    header = [format_text(cell).lower() for cell in cells]
    names = set(map(_normalize_name, header))
    alternatives = [[column] if isinstance(column, str) else column for column in columns]
    if not any(header) or not all(names.intersection(map(_normalize_name, column)) for column in alternatives):
        return None
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}: two columns are named {duplicates[0]}")
    return header


def _create_header_error(path: Path, columns: Collection[Column]) -> InputError:
    names = [column if isinstance(column, str) else column[0] for column in columns]
    return InputError(f"{path}: no header row names the columns {', '.join(names)}")


def _create_sheet_records(
    rows: Iterable[tuple[int, list[Any]]], header: list[str], overflow_advice: str
) -> Iterator[Record]:
    """Convert numbered `rows`, without blank rows and repeats of `header`."""
    for line_number, cells in rows:
        texts = [format_text(cell)[:200].lower() for cell in cells]
        if any(texts[len(header) :]):
            yield Record(line_number, {}, f"more cells than the header; {overflow_advice}")
        elif any(texts) and texts != header:
            yield Record(line_number, dict(zip(header, cells, strict=False)))
