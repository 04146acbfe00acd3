"""Compares words, and finds an answer in the printed text of a page."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from counterlens.execution.text.layout import Row, merge_boxes
from counterlens.execution.tools.ocr import TextSpan
from counterlens.images.boxes import Box
from counterlens.programs.inflection import singularize

MAX_ANSWER_LENGTH = 400
STOP_WORDS = frozenset(
    "a an and are as at be by did do does for from has have how in is it many much of on or s "  # noqa: SIM905
    "that the there this to was were what when where which who with".split()
)


class PrintedText(NamedTuple):
    """A run of printed words that resembles an answer.

    Attributes:
        text: The words, as printed.
        box: The box of their spans.
        similarity: 1 minus the normalized edit distance to the answer, over letters and digits.
        confidence: The lowest confidence of their spans.
    """

    text: str
    box: Box
    similarity: float
    confidence: float


def tokenize_words(text: str) -> list[str]:
    """Return the content words and numbers of `text`, in lower case and singular."""
    words = re.findall(r"[^\W\d_]+|\d+", text.casefold())
    return [singularize(word) for word in words if word not in STOP_WORDS] or words


def normalize_text(text: str) -> str:
    """Return the letters and digits of `text` in lower case, with each decimal point."""
    return "".join(re.findall(r"[^\W_]|(?<=\d)\.(?=\d)", text.casefold()))


def find_printed_text(answer: str, rows: Sequence[Row], min_similarity: float) -> PrintedText | None:
    """Return the consecutive words in `rows` that are most similar to `answer`, if they reach `min_similarity`."""
    target = normalize_text(answer)
    if not 0 < len(target) <= MAX_ANSWER_LENGTH:
        return None
    words = [(word, span) for row in rows for span in row.spans for word in _split_words(span.text)]
    normalized_words = [normalize_text(word) for word, _ in words]
    best_similarity, best_slice = 0.0, slice(0)
    for start in range(len(words)):
        window = ""
        for end in range(start, len(words)) if normalized_words[start] else ():
            window += normalized_words[end]
            if min_similarity * len(window) > len(target):
                break
            similarity = Levenshtein.normalized_similarity(window, target, score_cutoff=min_similarity)
            if similarity > best_similarity:
                best_similarity, best_slice = similarity, slice(start, end + 1)
    return _join_words(words[best_slice], best_similarity) if best_similarity else None


def _split_words(text: str) -> list[str]:
    """Split at spaces, and after the colon of a label, which is often recognized with no space behind it."""
    return re.sub(r"(?<=[^\W\d]):(?=[^\s/])", ": ", text).split()


def _join_words(words: Sequence[tuple[str, TextSpan]], similarity: float) -> PrintedText:
    text = " ".join(word for word, _ in words).strip(",;:*=•·●■ ")
    spans = [span for _, span in words]
    return PrintedText(text, merge_boxes(span.box for span in spans), similarity, min(s.confidence for s in spans))
