"""Tables as CSV, TSV, .xlsx, Parquet or JSON Lines. No text becomes a spreadsheet formula."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from counterlens.datasets.tables import FORMULA_PREFIX, UNSUPPORTED_WORKBOOK_SUFFIXES
from counterlens.errors import InputError

Row = Mapping[str, Any]
_MAX_WORKBOOK_CELL_LENGTH = 32_767
_MAX_WORKBOOK_INTEGER = 10**15  # a workbook keeps 15 significant digits
_MAX_COLUMN_WIDTH = 50


def check_table_suffix(path: Path) -> None:
    """Raise `InputError` if the suffix of `path` names a workbook format that cannot be written."""
    if path.suffix.lower() in UNSUPPORTED_WORKBOOK_SUFFIXES:
        raise InputError(f"{path}: {path.suffix} cannot be written; use .xlsx, .csv, .parquet or .jsonl")


def encode_table(suffix: str, columns: Sequence[str], rows: Sequence[Row]) -> bytes:
    """Return the `columns` of `rows` as a file of the type `suffix`. An unknown `suffix` gives JSON Lines.

    Values are JSON values or dates. Only JSON Lines keeps lists and objects nested; the others hold them as JSON text.
    """
    match suffix.lower():
        case ".csv":
            return _encode_delimited(columns, rows, ",")
        case ".tsv":
            return _encode_delimited(columns, rows, "\t")
        case ".xlsx":
            return _encode_workbook(columns, rows)
        case ".parquet":
            return _encode_parquet(columns, rows)
    return "".join(json.dumps({name: row.get(name) for name in columns}, default=str) + "\n" for row in rows).encode()


def _flatten_value(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    # A file name that is not UTF-8 has lone surrogates.
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _encode_delimited(columns: Sequence[str], rows: Sequence[Row], delimiter: str) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(_flatten_value(row.get(name))) for name in columns] for row in rows)
    return buffer.getvalue().encode()


def _escape_formula(value: Any) -> Any:
    if isinstance(value, str) and re.match(FORMULA_PREFIX, value) and not re.fullmatch(r"-[\d.,]+", value):
        return f"'{value}"
    return value


def _encode_workbook(columns: Sequence[str], rows: Sequence[Row]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Font

    workbook = Workbook()
    sheet = workbook.active
    for column_number, name in enumerate(columns, 1):
        values = [name, *(_flatten_value(row.get(name)) for row in rows)]
        for row_number, value in enumerate(values, 1):
            cell = sheet.cell(row_number, column_number)
            if isinstance(value, str) or (isinstance(value, int) and abs(value) >= _MAX_WORKBOOK_INTEGER):
                cell.value = ILLEGAL_CHARACTERS_RE.sub("", str(value))[:_MAX_WORKBOOK_CELL_LENGTH]
                cell.data_type = "s"  # openpyxl takes text that starts with = for a formula
                cell.quotePrefix = bool(re.match(FORMULA_PREFIX, cell.value))  # it stays text when it is edited
            else:
                cell.value = value
        header_cell = sheet.cell(1, column_number)
        header_cell.font = Font(bold=True)
        width = max(len(str(value)) for value in values) + 2
        sheet.column_dimensions[header_cell.column_letter].width = min(width, _MAX_COLUMN_WIDTH)
    sheet.freeze_panes = "A2"
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _encode_parquet(columns: Sequence[str], rows: Sequence[Row]) -> bytes:
    import pyarrow
    from pyarrow import parquet

    arrays = {}
    for name in columns:
        values = [_flatten_value(row.get(name)) for row in rows]
        types = {type(value) for value in values if value is not None}
        is_uniform = types <= {int, float} or types in ({bool}, {date})
        if not is_uniform or any(isinstance(value, int) and abs(value) >= 2**53 for value in values):
            values = [None if value is None else str(value) for value in values]
        arrays[name] = pyarrow.array(values)
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.table(arrays), buffer)
    return buffer.getvalue()
