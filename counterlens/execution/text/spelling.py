"""Turns a model's output into the text that is printed, with the probability that it is the right answer."""

import re
from dataclasses import dataclass

from scipy.special import expit

from counterlens.decoders.types import CompletionOutput
from counterlens.execution.text.fields import trim_to_date
from counterlens.execution.text.matching import PrintedText, find_printed_text, normalize_text
from counterlens.execution.text.page import PageText
from counterlens.execution.values import compute_logit
from counterlens.images.boxes import Box

MIN_SIMILARITY = 0.75
MIN_GUESS_SIMILARITY = 0.4  # for a doubtful answer about a photograph, where few texts can be meant
MAX_GUESS_CONFIDENCE = 0.5
MIN_RECOGNIZER_CONFIDENCE = 0.9
MIN_FRAGMENT_LENGTH = 4
MIN_CORRECTED_DIGITS = 6  # a shorter number that differs from a printed one is another number, not a misspelling
# A logistic model of correctness, fitted for SmolVLM-500M on the training questions that docs/benchmarks.md names.
INTERCEPT = -0.55
CONFIDENCE_COEFFICIENT = 0.6
PRINTED_COEFFICIENT = 0.56


@dataclass(frozen=True)
class Reading:
    """An answer from one page.

    Attributes:
        text: The answer.
        probability: The calibrated probability that it is right.
        box: Where it is printed, or None if the recognizer did not find it.
    """

    text: str
    probability: float
    box: Box | None = None


def create_reading(output: CompletionOutput, page: PageText, question: str) -> Reading:
    """Return the answer in `output`, spelled as `page` prints it."""
    text = trim_to_date(output.text.strip().removesuffix("."), question)
    confidence = 0.0 if output.cut_off else output.confidence or 0.0
    is_guess = confidence < MAX_GUESS_CONFIDENCE
    min_similarity = MIN_GUESS_SIMILARITY if is_guess and not page.is_document else MIN_SIMILARITY
    is_yes_or_no = text.lower() in ("yes", "no")
    printed = None if is_yes_or_no else find_printed_text(text, page.rows, min_similarity)
    box = None
    if printed and _is_same_text(text, printed, page, is_guess):
        text, box = _choose_spelling(text, printed.text), printed.box
    elif len(normalize_text(text)) >= MIN_FRAGMENT_LENGTH:  # the recognizer may have joined it to its neighbors
        box = next((span.box for span in page.spans if normalize_text(text) in normalize_text(span.text)), None)
    logit = INTERCEPT + CONFIDENCE_COEFFICIENT * compute_logit(confidence) + PRINTED_COEFFICIENT * (box is not None)
    return Reading(text, float(expit(logit)), box)


def _is_same_text(answer: str, printed: PrintedText, page: PageText, is_guess: bool) -> bool:
    """Return whether the model meant `printed`. Where the two differ, the recognizer is not always the one to trust."""
    if printed.similarity == 1:
        return answer.startswith("-") == printed.text.startswith("-") or not answer[-1].isdigit()
    if printed.confidence < MIN_RECOGNIZER_CONFIDENCE:
        return False
    if not re.search(r"[^\W\d]", answer):
        return len(normalize_text(answer)) >= MIN_CORRECTED_DIGITS and not page.chart_cells
    # In a photograph the recognizer often sees only part of a word, which a confident model completes.
    return page.is_document or is_guess or bool(re.search(r"\d", printed.text))


def _choose_spelling(answer: str, printed: str) -> str:
    """Return `printed`, unless it differs from `answer` only by spaces, which the recognizer often misplaces."""
    if answer.replace(" ", "").casefold() != printed.replace(" ", "").casefold():
        return printed
    return printed if answer.count(" ") == printed.count(" ") else answer
