"""Extracts labeled numbers from rows: tables, price lists, receipts and horizontal bar charts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import dropwhile

from counterlens.execution.text.cells import Cell, is_total_label
from counterlens.execution.text.layout import Row
from counterlens.execution.text.numbers import parse_amount
from counterlens.execution.tools.ocr import TextSpan

MAX_HEADER_ROWS = 3
MAX_FREQUENCY = 1000
_YEAR = re.compile(r"(19|20)\d\d\*?")
_LABEL_AND_AMOUNT = re.compile(r"(?P<label>.*[^\W\d]{2}\D*?)[\s:.]+(?P<amount>-?[$€£¥₹]?\d[\d.,]* ?[%€]?)")


def extract_table_cells(rows: Sequence[Row]) -> list[Cell]:
    """Return each number in `rows` that has a label to its left, with the header above it."""
    cells: list[Cell] = []
    header_rows: list[Row] = []
    rows_above: list[Row] = []  # since the last row with cells
    table_index = 0
    for row in rows:
        row_cells = [] if _is_header_of_years(row) else _extract_row_cells(row)
        if not row_cells:
            rows_above.append(row)
            continue
        # A title has one span. A header starts with a row of several, and may wrap.
        new_header_rows = list(dropwhile(lambda row: len(row.spans) == 1, rows_above[-MAX_HEADER_ROWS:]))
        if new_header_rows or len(rows_above) > MAX_HEADER_ROWS:
            header_rows = new_header_rows
            table_index += 1
        rows_above = []
        cells += [replace(cell, column=_find_header(cell, header_rows), table_index=table_index) for cell in row_cells]
        if is_total_label(row_cells[0].row):
            header_rows = []
            table_index += 1
    return cells


def expand_observations(cells: Sequence[Cell]) -> list[Cell]:
    """Return one cell for each observation if `cells` are a stem-and-leaf plot or a frequency table, else `cells`."""
    headers = {cell.column.lower() for cell in cells}
    row_values = [parse_amount(cell.row) for cell in cells]
    numbered_cells = [(value, cell) for value, cell in zip(row_values, cells, strict=True) if value is not None]
    observations: list[tuple[Fraction, Cell]] = []
    if headers in ({"leaf"}, {"leaves"}):
        for stem, cell in numbered_cells:
            observations += [(10 * stem + int(leaf), cell) for leaf in re.findall(r"\d", cell.text)]
    elif headers == {"frequency"} and all(0 <= cell.value <= MAX_FREQUENCY for cell in cells):
        for value, cell in numbered_cells:
            observations += [(value, cell)] * int(cell.value)
    return [replace(cell, row="", column="", value=value, text=str(value)) for value, cell in observations] or [*cells]


def _extract_row_cells(row: Row) -> list[Cell]:
    cells: list[Cell] = []
    label_parts: list[str] = []
    follows_number = False
    for index, span in enumerate(row.spans):
        value = _parse_cell_value(span)
        # In "2019 | 42" the first number is the label. In "2 | Coffee | 7.00" it is a quantity.
        if index == 0 and value is not None:
            label_parts, follows_number = [span.text], True
        elif value is not None:
            cells.append(Cell(" ".join(label_parts).rstrip(": "), "", value, span.text, span.box))
            follows_number = True
        else:
            label_parts = [span.text] if follows_number else [*label_parts, span.text]
            follows_number = False
    return cells or [cell for span in row.spans if (cell := _split_label_and_amount(span))]


def _parse_cell_value(span: TextSpan) -> Fraction | None:
    """Digits that are only separated by spaces, such as the leaves "0 2 5", also count as a value."""
    value = parse_amount(span.text)
    digits = span.text.replace(" ", "")
    return parse_amount(digits) if value is None and digits.isdecimal() else value


def _split_label_and_amount(span: TextSpan) -> Cell | None:
    """Return the cell of a span such as "Total: 12.75". A bare integer after a word is a name, as in "Table 2"."""
    match = _LABEL_AND_AMOUNT.fullmatch(span.text)
    if match is None or (match["amount"].isdigit() and ":" not in span.text):
        return None
    value = parse_amount(match["amount"])
    return None if value is None else Cell(match["label"].rstrip(":. "), "", value, match["amount"], span.box)


def _is_header_of_years(row: Row) -> bool:
    return len(row.spans) > 2 and all(_YEAR.fullmatch(span.text) for span in row.spans[1:])


def _find_header(cell: Cell, header_rows: Sequence[Row]) -> str:
    """Return the text of the span in each of `header_rows` that overlaps the column of `cell` the most."""

    def compute_overlap(span: TextSpan) -> float:
        return min(span.box.right, cell.box.right) - max(span.box.left, cell.box.left)

    spans = [max(row.spans, key=compute_overlap) for row in header_rows]
    return " ".join(span.text for span in spans if compute_overlap(span) > 0)
