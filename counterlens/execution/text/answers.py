"""Answers a question from one page: by running its program on the printed numbers, or else by reading."""

import logging
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, cast

from counterlens.datasets.values import parse_quantity
from counterlens.execution.interpreter import run_program
from counterlens.execution.text.cells import find_cell
from counterlens.execution.text.fields import find_requested_field
from counterlens.execution.text.modes import is_text_program
from counterlens.execution.text.numbers import format_number, parse_amount
from counterlens.execution.text.operators import TEXT_OPERATORS, TextBackend
from counterlens.execution.text.page import PageText
from counterlens.execution.text.spelling import Reading
from counterlens.execution.trace import StepEvidence, collect_evidence
from counterlens.execution.values import Distribution, Observation
from counterlens.programs.schema import Program, Step

logger = logging.getLogger(__name__)

ABSENCE_PROBABILITY = 0.7
_ASKS_FOR_AMOUNT = re.compile(
    r"\bhow (much|many)\b|\b(total|amount|sum|price|cost|value|percent\w*|share|rate|average|balance|tax|change|"
    r"number of|pa(y|id))\b",
    re.IGNORECASE,
)
_ASKS_FOR_FRACTION = re.compile(r"\b(fractions?|probability)\b", re.IGNORECASE)


@dataclass(frozen=True)
class TextAnswer:
    """A decision that was read or computed.

    Attributes:
        value: A bool, a number or a text. None if the page does not have what was asked for.
        text: `value` as it is printed, or "" if it is None.
        confidence: The probability that `value` is right.
        evidence: What each step read or computed.
    """

    value: Any
    text: str
    confidence: float
    evidence: list[StepEvidence]


def answer_from_page(backend: TextBackend, program: Program) -> TextAnswer:
    """Return the answer to the question of `backend`. `program` is its plan, or () if it has none."""
    is_computed = is_text_program(program) and len(program) > 1
    if is_computed and not find_requested_field(backend.page.text, backend.question):
        answer = _run_program(backend, program)
        if answer:
            return answer
    step = program[0] if len(program) == 1 else Step(function="Read", args=("answer",))
    reading = _look_up_number(backend, step) or backend.reader.read(backend.page, backend.question, backend.on_token)
    if reading is None:
        observation = Observation("No printed text answers the question.", ABSENCE_PROBABILITY, backend.page.index)
        return TextAnswer(None, "", ABSENCE_PROBABILITY, [StepEvidence(step, observation)])
    observations = _describe_reading(backend, reading)
    value = _parse_value(reading.text, backend, step)
    return TextAnswer(value, reading.text, reading.probability, [StepEvidence(step, each) for each in observations])


def _run_program(backend: TextBackend, program: Program) -> TextAnswer | None:
    execution = run_program(program, cast("Any", backend), operators=TEXT_OPERATORS)
    if execution.error:
        logger.debug("reading the answer instead, because the program stopped at %s", execution.describe_error())
        return None
    evidence = collect_evidence(execution)
    reads = {item.step.args: item.observation.box for item in evidence if item.step.function == "ReadNumber"}
    if len(set(reads.values())) < len(reads):  # the plan split one label in two, as "research and development"
        return None
    result = cast("Distribution", execution.values[-1])
    value = result.mode
    if isinstance(value, bool):
        text = "Yes" if value else "No"
    elif isinstance(value, Fraction):
        text = str(value) if _ASKS_FOR_FRACTION.search(backend.question) else format_number(value)
        value = _convert_fraction(value)
    else:
        text = value
    return TextAnswer(value, text, result.get_probability(result.mode), evidence)


def _look_up_number(backend: TextBackend, step: Step) -> Reading | None:
    """Return the cell that a lone `ReadNumber` names, on a page that is just a table or a chart."""
    text = backend.page.text
    is_tabular = text.chart_cells or 2 * len({cell.row for cell in text.cells}) >= len(text.rows)
    if step.function != "ReadNumber" or not is_tabular or find_requested_field(text, backend.question):
        return None
    cell = find_cell(text.cells, step.args[0], backend.question)
    return Reading(cell.text, backend.cell_probability, cell.box) if cell else None


def _describe_reading(backend: TextBackend, reading: Reading) -> list[Observation]:
    page = backend.page
    if reading.box:
        statement = f'Read "{reading.text}"{_quote_context(page.text, reading)}.'
        return [Observation(statement, reading.probability, page.index, reading.box)]
    scores = page.text.score_lines(backend.question)
    lines = [page.text.lines[scores.argmax()]] if len(scores) else []
    observations = [Observation(f'Read "{line.text}".', 1.0, page.index, line.box) for line in lines]
    statement = f'The model answers "{reading.text}", which is not among the recognized text.'
    return [*observations, Observation(statement, reading.probability, page.index)]


def _quote_context(text: PageText, reading: Reading) -> str:
    line = text.find_line(reading.box) if reading.box else None
    return f' in the line "{line.text}"' if line and len(line.text) > len(reading.text) + 2 else ""


def _parse_value(text: str, backend: TextBackend, step: Step) -> Any:
    """Only an amount becomes a number. An identifier, such as a license plate or a postal code, stays a text."""
    if text.lower() in ("yes", "no"):
        return text.lower() == "yes"
    amount = parse_amount(text)
    is_chart = bool(backend.page.text.chart_cells)
    is_amount = step.function == "ReadNumber" or _ASKS_FOR_AMOUNT.search(backend.question)
    has_unit = text[-1:].isalpha() and not parse_quantity(text)  # "5 million" is not 5, unless a chart's axis says so
    if amount is None or not is_amount or (has_unit and not is_chart) or re.match(r"0\d", text):
        return text
    return _convert_fraction(amount)


def _convert_fraction(value: Fraction) -> int | float:
    return value.numerator if value.denominator == 1 else float(value)
