"""The labeled numbers of a page, and lookups among them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from counterlens.execution.text.matching import tokenize_words
from counterlens.images.boxes import Box

ALL_COLUMNS = "all"  # the label of a `ReadSeries` that names no column
_TOTAL_LABEL = re.compile(r"\b(sub ?)?total\b", re.IGNORECASE)


@dataclass(frozen=True)
class Cell:
    """A number in a table or a chart.

    Attributes:
        row: The label of its row, or its category in a chart.
        column: The header of its column, or its entry in a chart's legend. It may be empty.
        value: The number.
        text: The number as printed.
        box: The box of `text`.
        table_index: Cells with the same index belong to one table.
    """

    row: str
    column: str
    value: Fraction
    text: str
    box: Box
    table_index: int = 0

    @property
    def label(self) -> str:
        return ", ".join(part for part in (self.row, self.column) if part)


def find_cell(cells: Sequence[Cell], label: str, question: str) -> Cell | None:
    """Return the cell that `label` names, or None if there is none or cells with different values fit equally.

    The other words of `question` break ties, for example between the columns of a row.
    """
    label_words = set(tokenize_words(label))
    question_words = label_words | set(tokenize_words(question))
    ranked_cells: dict[tuple[int, ...], list[Cell]] = {}
    for cell in cells:
        row_words, column_words = set(tokenize_words(cell.row)), set(tokenize_words(cell.column))
        cell_words = row_words | column_words
        if not row_words & question_words or not cell_words & label_words:
            continue
        if row_words <= question_words or label_words <= cell_words:
            extra_word_count = len(row_words - question_words)
            rank = (len(cell_words & label_words), -extra_word_count, len(cell_words & question_words))
            ranked_cells.setdefault(rank, []).append(cell)
    best_cells = ranked_cells[max(ranked_cells)] if ranked_cells else []
    return best_cells[0] if len({cell.value for cell in best_cells}) == 1 else None


def select_series(cells: Sequence[Cell], label: str, question: str) -> list[Cell]:
    """Return the column of the page's largest table that `label` or `question` names, or else the whole table.

    Rows of totals are left out, so that a sum does not count an amount twice.
    """
    tables: dict[int, list[Cell]] = {}
    for cell in cells:
        if not is_total_label(cell.row):
            tables.setdefault(cell.table_index, []).append(cell)
    table = max(tables.values(), key=len, default=[])
    label_words, question_words = set(tokenize_words(label)), set(tokenize_words(question))
    if label == ALL_COLUMNS and len(_find_mentioned_rows(table, question)) == 1:
        return table  # the question names one cell, as a share of all of them

    def rank_column(cell: Cell) -> tuple[int, int]:
        column_words = set(tokenize_words(cell.column))
        return len(column_words & label_words), len(column_words & question_words)

    best_rank = max(map(rank_column, table), default=None)
    return [cell for cell in table if rank_column(cell) == best_rank]


def filter_mentioned_rows(cells: Sequence[Cell], question: str) -> list[Cell]:
    """Return the cells of the rows that `question` names if it names several, as "A or B?" does, else all `cells`."""
    rows = _find_mentioned_rows(cells, question)
    return [cell for cell in cells if len(rows) < 2 or cell.row in rows]


def is_total_label(label: str) -> bool:
    """Return whether a row with `label` adds up the rows above it."""
    return bool(_TOTAL_LABEL.search(label))


def _find_mentioned_rows(cells: Sequence[Cell], question: str) -> set[str]:
    question_words = set(tokenize_words(question))
    return {cell.row for cell in cells if set() < set(tokenize_words(cell.row)) <= question_words}
