"""The reading and arithmetic functions of a program. Numbers are exact fractions, and no model computes with them."""

import operator
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, cast

from counterlens.decoders.base import TokenCallback
from counterlens.errors import ProgramError
from counterlens.execution.operators import COMPARISONS, OperatorCall
from counterlens.execution.text.cells import Cell, filter_mentioned_rows, find_cell, select_series
from counterlens.execution.text.fields import find_requested_field
from counterlens.execution.text.layout import merge_boxes
from counterlens.execution.text.matching import tokenize_words
from counterlens.execution.text.numbers import format_number, parse_amount, parse_literal
from counterlens.execution.text.reader import Page, TextReader
from counterlens.execution.text.spelling import Reading
from counterlens.execution.text.tables import expand_observations
from counterlens.execution.values import Distribution, EvidenceSource, Observation, Value
from counterlens.images.boxes import Box

# How often a lookup in each kind of layout is right, on the training questions that docs/benchmarks.md names.
TABLE_PROBABILITY = 0.9
CHART_PROBABILITY = 0.78
MIN_SERIES_SHARE = 0.25  # of the page's rows; numbers that are scattered through a text are not a series
MAX_LISTED_CELLS = 12
_RANK_WORDS = {"second": 1, "2nd": 1, "third": 2, "3rd": 2, "fourth": 3, "4th": 3}
_SMALLEST_WORD = re.compile("least|(low|small|few|short|cheap|slow|young|light)est")
STATISTICS: dict[str, Callable[[list[Fraction]], Any]] = {
    "sum": sum,
    "mean": statistics.mean,
    "median": statistics.median,
    "mode": statistics.mode,
    "range": lambda values: max(values) - min(values),
    "max": max,
    "min": min,
    "count": len,
}


@dataclass(frozen=True)
class TextBackend:
    """What a program about printed text runs on: one `page`, for one `question`."""

    reader: TextReader
    page: Page
    question: str
    on_token: TokenCallback | None = None

    @property
    def cell_probability(self) -> float:
        """The probability that a cell of the page was read and labeled correctly."""
        return CHART_PROBABILITY if self.page.text.chart_cells else TABLE_PROBABILITY

    def read_number(self, label: str) -> tuple[Fraction, Reading]:
        """Return the number that `label` names: from the page's tables if that is unambiguous, else from the model."""
        question = f"What is the value of {label}?"
        text = self.page.text
        field = find_requested_field(text, question)
        cell = None if field else find_cell(text.cells, label, self.question)
        if cell:
            return cell.value, Reading(cell.text, self.cell_probability, cell.box)
        # Asked about a label that is not printed, a model would pick some other number.
        may_ask = not text.chart_cells and (set(tokenize_words(label)) <= text.words or not text.is_document or field)
        reading = self.reader.read(self.page, question, self.on_token) if may_ask else None
        value = parse_amount(reading.text) if reading and reading.box else None
        if reading is None or value is None:
            raise ProgramError(f"no number is printed for {label!r}")
        return value, reading

    def read_series(self, label: str) -> list[Cell]:
        """Return the numbers of the column that `label` names, or of the whole table or chart."""
        text = self.page.text
        cells = select_series(text.cells, label, self.question)
        row_count = len({cell.row for cell in cells})
        if len(cells) < 2 or not (text.chart_cells or row_count >= MIN_SERIES_SHARE * len(text.rows)):
            raise ProgramError("no table or chart of numbers was found")
        return expand_observations(cells)

    def create_value(self, outcome: Any, probability: float, statement: str, box: Box | None = None) -> Distribution:
        """Return a step's value, with the `statement` that a trace makes of it."""
        observation = Observation(statement, probability, self.page.index, box)
        return Distribution({outcome: probability}, EvidenceSource.TEXT, observations=(observation,))


def run_read_number(call: OperatorCall) -> Distribution[Fraction]:
    """`ReadNumber(label)`."""
    backend, label = _get_backend(call), call.args[0]
    value, reading = backend.read_number(label)
    return backend.create_value(value, reading.probability, f'Read "{reading.text}" for {label}.', reading.box)


def run_read_series(call: OperatorCall) -> Distribution[tuple[Cell, ...]]:
    """`ReadSeries(label)`."""
    backend = _get_backend(call)
    cells = backend.read_series(call.args[0])
    statement = f"Read {len(cells)} values: {_list_cells(cells)}."
    return backend.create_value(tuple(cells), backend.cell_probability, statement, _merge_cell_boxes(cells))


def run_number(call: OperatorCall) -> Distribution[Fraction]:
    """`Number(literal)`."""
    value = parse_literal(call.args[0])
    if value is None:
        raise ProgramError(f"{call.args[0]!r} is not a number")
    return Distribution({value: 1.0}, EvidenceSource.TEXT)


def run_arithmetic(function: Callable[[Fraction, Fraction], Any], template: str, call: OperatorCall) -> Distribution:
    """`Add()` and the like. `template` states the operation on the two inputs."""
    left, right = (value.mode for value in call.inputs)
    try:
        result = function(left, right)
    except ZeroDivisionError as error:
        raise ProgramError("the divisor is 0") from error
    statement = f"{template.format(format_number(left), format_number(right))} = {format_number(result)}."
    return _derive_value(call, result, statement)


def run_compare(call: OperatorCall) -> Distribution[bool]:
    """`Compare(comparison)`."""
    left, right = (value.mode for value in call.inputs)
    relation = "equal to" if left == right else "more than" if left > right else "less than"
    statement = f"{format_number(left)} is {relation} {format_number(right)}."
    return _derive_value(call, COMPARISONS[call.args[0]](left, right), statement)


def run_keep(call: OperatorCall) -> Distribution[tuple[Cell, ...]]:
    """`Keep(bound)`."""
    cells, limit = (value.mode for value in call.inputs)
    kept = tuple(cell for cell in cells if COMPARISONS[call.args[0]](cell.value, limit))
    bound = {"more": "more than", "fewer": "less than", "equal": "equal to"}.get(call.args[0], call.args[0])
    statement = f"The values {bound} {format_number(limit)}: {_list_cells(kept) or 'none'}."
    return _derive_value(call, kept, statement, _merge_cell_boxes(kept))


def run_aggregate(call: OperatorCall) -> Distribution[Fraction]:
    """`Aggregate(statistic)`."""
    statistic = call.args[0]
    cells = call.inputs[0].mode
    if statistic != "count":
        cells = filter_mentioned_rows(cells, _get_backend(call).question)
    if not cells and statistic not in ("count", "sum"):
        raise ProgramError(f"there are no values to take the {statistic} of")
    result = Fraction(STATISTICS[statistic]([cell.value for cell in cells]))
    return _derive_value(call, result, f"The {statistic} of the {len(cells)} values is {format_number(result)}.")


def run_extremum(is_largest: bool, call: OperatorCall) -> Distribution[str]:
    """`ArgMax()` or `ArgMin()`, among the rows that the question names, and at the rank that it names."""
    question = _get_backend(call).question
    cells = filter_mentioned_rows(call.inputs[0].mode, question)
    rank_match = re.search(rf"\b({'|'.join(_RANK_WORDS)})[ -](\w+est|most|least)\b", question.lower())
    rank = _RANK_WORDS[rank_match[1]] if rank_match else 0
    if len({cell.row for cell in cells}) < len(cells):
        raise ProgramError("a label has several values")
    if rank_match:  # the planner has no ranks, and its direction for such a question is arbitrary
        is_largest = not _SMALLEST_WORD.fullmatch(rank_match[2])
    ranked_cells = sorted(cells, key=lambda cell: cell.value, reverse=is_largest)
    if rank >= len(ranked_cells) or not ranked_cells[rank].row:
        raise ProgramError("the values have no such label")
    cell = ranked_cells[rank]
    superlative = f"{rank_match[1] + ' ' if rank_match else ''}{'largest' if is_largest else 'smallest'}"
    return _derive_value(call, cell.row, f"The {superlative} is {cell.text}, for {cell.label}.", cell.box)


def _get_backend(call: OperatorCall) -> TextBackend:
    return cast("TextBackend", call.backend)


def _derive_value(call: OperatorCall, outcome: Any, statement: str, box: Box | None = None) -> Distribution:
    """Errors on one page are correlated, so a result is as probable as its least probable input."""
    probability = min(value.get_probability(value.mode) for value in call.inputs)
    return _get_backend(call).create_value(outcome, probability, statement, box)


def _list_cells(cells: Sequence[Cell]) -> str:
    items = [f"{cell.label} {cell.text}".strip() for cell in cells[:MAX_LISTED_CELLS]]
    return "; ".join([*items, "…"] if len(cells) > MAX_LISTED_CELLS else items)


def _merge_cell_boxes(cells: Sequence[Cell]) -> Box | None:
    return merge_boxes(cell.box for cell in cells) if cells else None


# `Read` is always a whole program, which `answer_from_page` answers with the question as it was asked.
TEXT_OPERATORS: dict[str, Callable[[OperatorCall], Value]] = {
    "ReadNumber": run_read_number,
    "ReadSeries": run_read_series,
    "Number": run_number,
    "Add": partial(run_arithmetic, operator.add, "{} + {}"),
    "Subtract": partial(run_arithmetic, operator.sub, "{} - {}"),
    "Multiply": partial(run_arithmetic, operator.mul, "{} × {}"),
    "Divide": partial(run_arithmetic, operator.truediv, "{} / {}"),
    "Difference": partial(run_arithmetic, lambda left, right: abs(left - right), "|{} - {}|"),
    "Compare": run_compare,
    "Keep": run_keep,
    "Aggregate": run_aggregate,
    "ArgMax": partial(run_extremum, True),
    "ArgMin": partial(run_extremum, False),
}
