"""Decides whether a question needs the text in its images."""

import re
from collections.abc import Sequence
from enum import StrEnum
from functools import cache

import numpy as np

from counterlens.execution.text.matching import tokenize_words
from counterlens.execution.text.page import PageText
from counterlens.programs.schema import OPEN_ENDED, TEXT_FUNCTIONS, Program
from counterlens.retrieval.embeddings import embed_text, embed_texts
from counterlens.runtime.files import read_package_toml

NEIGHBOR_COUNT = 2
# By how much a question must resemble the examples of reading more than the visual ones, given its plan and image.
DOCUMENT_MARGIN = -0.15
PLANNED_READING_MARGIN = -0.1
UNPLANNED_MARGIN = 0.0
VISUAL_PLAN_MARGIN = 0.15
VISUAL_ATTRIBUTES = ("color", "material", "shape", "size", "location", "position", "side", "activity", "pose")
MIN_PAGE_SIMILARITY = 0.62
MIN_VALUE_SIMILARITY = 0.4
MAX_FIELD_NAME_WORDS = 3  # as in "invoice number?"
MIN_PRINTED_QUESTION_WORDS = 2
_READING_CUE = re.compile(
    r"\b(says?|written|writing on|printed|spell\w*|words?|letters|lettering|text|inscri\w+"
    r"|brand|company|business|sponsor\w*|advertis\w+|name on|titled?|numbers?\b(?! of))\b",
    re.IGNORECASE,
)
_SEVERAL_IMAGES = re.compile(
    r"\b(both|each|every|all|two|which|these)( of)?( the| these)? "
    r"(images?|pictures?|photos?|pages?|documents?|receipts?|invoices?)\b|\bcompare\b",
    re.IGNORECASE,
)
_SHORT_QUESTION = re.compile(
    r"\b(what|which|who|whom|whose|when|where|how (many|much|long|old|far)|true or false)\b"
    r"|(^|[.,] )(is|are|was|were|does|do|did|has|have|can)\b(?! you)",
    re.IGNORECASE,
)
_YES_NO_START = re.compile(r"(is|are|was|were|does|do|did|has|have|can)\b(?! you)", re.IGNORECASE)


class ReadingMode(StrEnum):
    """What a question needs of the text in its images."""

    NONE = "none"
    VALUE = "value"  # a printed word or number, or one that is computed from printed numbers
    PAGE = "page"  # the whole page, as a summary or a transcription does


def select_reading_mode(pages: Sequence[PageText], question: str, program: Program) -> ReadingMode:
    """Return the mode for `question` about images with the text `pages`.

    `program` is its plan, or `OPEN_ENDED` if no plan covers it.
    """
    text_page_count = sum(bool(page.spans) for page in pages)
    has_cue = bool(_READING_CUE.search(question))
    if not (has_cue or text_page_count or is_text_program(program)):
        return ReadingMode.NONE
    is_document = any(page.is_document for page in pages)
    scores = _score_modes(question)
    spans_several_images = text_page_count > 1 and _SEVERAL_IMAGES.search(question)
    if spans_several_images or _is_page_request(question, program, scores):
        return ReadingMode.PAGE if is_document or has_cue else ReadingMode.NONE
    margin = scores[ReadingMode.VALUE] - scores[ReadingMode.NONE]
    question_words = set(tokenize_words(question))
    quotes_text = any(len(question_words & page.words) >= MIN_PRINTED_QUESTION_WORDS for page in pages)
    is_yes_no = bool(_YES_NO_START.match(question))
    if is_text_program(program):
        is_computed = len(program) > 1
        needs_reading = is_computed or is_document or has_cue or quotes_text or margin > PLANNED_READING_MARGIN
    elif is_document:
        trusts_text = program == OPEN_ENDED or any(page.cells for page in pages)
        needs_reading = has_cue or quotes_text or margin > (DOCUMENT_MARGIN if trusts_text else 0)
    elif program == OPEN_ENDED:
        needs_reading = has_cue or quotes_text or (margin > UNPLANNED_MARGIN and not is_yes_no)
    else:
        # A photograph's incidental text never answers a plan about a color, a count, a position or a relation.
        asks_for_name = program[-1].function in ("Query", "Lookup") and program[-1].args[0] not in VISUAL_ATTRIBUTES
        has_relation = any(step.function == "Relate" for step in program)
        needs_reading = asks_for_name and (has_cue or (margin > VISUAL_PLAN_MARGIN and not has_relation))
    return ReadingMode.VALUE if needs_reading else ReadingMode.NONE


def is_text_program(program: Program) -> bool:
    """Return whether `program` reads or computes, and finds no object."""
    functions = {step.function for step in program}
    return bool(functions & TEXT_FUNCTIONS) and "Find" not in functions


def _is_page_request(question: str, program: Program, scores: dict[ReadingMode, float]) -> bool:
    """Return whether `question` asks for free text, and not for one value."""
    resembles_page_request = scores[ReadingMode.PAGE] >= max(scores.values())
    if resembles_page_request and scores[ReadingMode.PAGE] >= MIN_PAGE_SIMILARITY:
        return True
    if program != OPEN_ENDED or _SHORT_QUESTION.search(question):
        return False
    is_field_name = len(question.split()) <= MAX_FIELD_NAME_WORDS or scores[ReadingMode.VALUE] >= MIN_VALUE_SIMILARITY
    return resembles_page_request or not is_field_name


def _score_modes(question: str) -> dict[ReadingMode, float]:
    """Return the mean cosine similarity of `question` to its nearest examples of each mode in `modes.toml`."""
    embedding = embed_text(question)
    return {
        mode: float(np.sort(examples @ embedding)[-NEIGHBOR_COUNT:].mean())
        for mode, examples in _embed_examples().items()
    }


@cache
def _embed_examples() -> dict[ReadingMode, np.ndarray]:
    examples = read_package_toml(__package__, "modes.toml")
    return {mode: embed_texts(examples[mode]) for mode in ReadingMode}
