"""The text of one page, with its layout, and the choice of the lines that bear on a question."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from counterlens.execution.text.cells import Cell
from counterlens.execution.text.charts import extract_chart_cells
from counterlens.execution.text.layout import group_into_rows, merge_boxes
from counterlens.execution.text.matching import tokenize_words
from counterlens.execution.text.tables import extract_table_cells
from counterlens.execution.tools.ocr import TextSpan
from counterlens.images.boxes import Box
from counterlens.retrieval.embeddings import embed_text, embed_texts

LEXICAL_WEIGHT = 0.6  # beside the cosine similarity
NEXT_LINE_WEIGHT = 0.8  # a value often follows its label
PREVIOUS_LINE_WEIGHT = 0.65
HEAD_LINE_COUNT = 6  # the title, sender and address, which rarely carry a label
HEAD_BONUS = 0.15
PASSAGE_TEMPERATURE = 0.15
MIN_DOCUMENT_ROWS = 3
MIN_DOCUMENT_SPANS = 12  # a photograph with more text than this is also read as a document
DATE_PATTERN = re.compile(
    r"\b(?:(?:19|20)\d\d([/.-])[01]?\d\1[0-3]?\d|[0-3]?\d([/.-])[0-3]?\d\2(?:(?:19|20)\d\d|\d\d\b))"
)
WORDED_DATE_PATTERN = re.compile(r"\b(jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec)\D{0,8}\d")
# The encoder takes little meaning from digits, so a line is embedded with the names of the values in it.
_VALUE_PATTERNS = {
    "date": re.compile(f"{DATE_PATTERN.pattern}|{WORDED_DATE_PATTERN.pattern}"),
    "time": re.compile(r"\b\d{1,2}:\d\d\b"),
    "amount": re.compile(r"[$€£¥₹] ?\d|\d\.\d\d\b(?![./-])"),
    "address": re.compile(r"[a-z],? \d{5}\b|\b\d{5},? [a-z]{3}"),
}


class Line(NamedTuple):
    """A line of text for a prompt: a row of the page, or a chart's category with its values."""

    text: str
    box: Box


class PageText:
    """The text of a page. Its tables and embeddings are computed at first use.

    Args:
        spans: The recognized text, in any order.
    """

    def __init__(self, spans: Sequence[TextSpan]) -> None:
        self.spans = [span for span in spans if span.text.strip()]
        self.rows = group_into_rows(self.spans)

    @property
    def is_document(self) -> bool:
        """Whether the page has as much text as a document, a table or a chart."""
        return len(self.spans) >= MIN_DOCUMENT_SPANS and len(self.rows) >= MIN_DOCUMENT_ROWS

    @cached_property
    def words(self) -> set[str]:
        """The words of all lines, as `tokenize_words` returns them."""
        return set().union(*self._line_words)

    @cached_property
    def chart_cells(self) -> list[Cell]:
        """The printed values of the page's chart. Empty if it has none."""
        return extract_chart_cells(self.rows)

    @cached_property
    def cells(self) -> list[Cell]:
        """The labeled numbers of the page's chart or tables."""
        return self.chart_cells or extract_table_cells(self.rows)

    @cached_property
    def lines(self) -> list[Line]:
        """The rows, from top to bottom. In a chart, each value is beside its category, and the axes are left out."""
        lines = []
        for category, group in groupby(self.chart_cells, key=lambda cell: cell.row):
            cells = list(group)
            values = ", ".join(f"{cell.column} {cell.text.replace(' ', '')}".strip() for cell in cells)
            lines.append(Line(f"{category}: {values}", merge_boxes(cell.box for cell in cells)))
        chart_text = " ".join(line.text for line in lines)
        for row in self.rows:
            new_words = [word for word in re.findall(r"[^\W\d]{2,}", row.text) if word not in chart_text]
            if new_words or not self.chart_cells:
                lines.append(Line(row.text, row.box))
        return lines

    def score_lines(self, query: str) -> np.ndarray:
        """Return the relevance of each line to `query`: its similarity in meaning, plus the rare words in common."""
        if not self.lines:
            return np.zeros(0)
        return self._embeddings @ embed_text(query) + LEXICAL_WEIGHT * _score_shared_words(self._line_words, query)

    def find_line(self, box: Box) -> Line | None:
        """Return the line that contains most of `box`, if one does."""
        line = max(self.lines, key=lambda line: box.compute_coverage(line.box), default=None)
        return line if line and box.compute_coverage(line.box) > 0.9 else None

    def select_lines(self, query: str, max_characters: int) -> list[Line]:
        """Return the lines most relevant to `query` and their neighbors, in page order, within `max_characters`."""
        if sum(len(line.text) for line in self.lines) <= max_characters:
            return self.lines
        scores = self._score_lines_in_context(query)
        selected: dict[int, Line] = {}
        remaining_characters = max_characters
        for index in np.argsort(-scores, kind="stable"):
            line = self.lines[index]
            if selected and len(line.text) > remaining_characters:
                break
            selected[index] = line._replace(text=line.text[:max_characters])
            remaining_characters -= len(line.text)
        return [selected[index] for index in sorted(selected)]

    def find_passage(self, query: str, line_count: int) -> list[Line]:
        """Return the `line_count` consecutive lines that are most relevant to `query`."""
        weights = np.exp(self._score_lines_in_context(query) / PASSAGE_TEMPERATURE)
        start = int(np.convolve(weights, np.ones(min(line_count, len(weights))), "valid").argmax())
        return self.lines[start : start + line_count]

    def _score_lines_in_context(self, query: str) -> np.ndarray:
        line_scores = self.score_lines(query)
        scores = line_scores.copy()
        scores[1:] = np.maximum(scores[1:], NEXT_LINE_WEIGHT * line_scores[:-1])
        scores[:-1] = np.maximum(scores[:-1], PREVIOUS_LINE_WEIGHT * line_scores[1:])
        scores[:HEAD_LINE_COUNT] += HEAD_BONUS
        scores[-1] += HEAD_BONUS  # the footer and the page number
        return scores

    @cached_property
    def _line_words(self) -> list[set[str]]:
        return [set(tokenize_words(line.text)) for line in self.lines]

    @cached_property
    def _embeddings(self) -> np.ndarray:
        return embed_texts([_prepend_value_types(line.text.lower()) for line in self.lines])


def score_pages(pages: Sequence[PageText], query: str) -> list[float]:
    """Return the relevance of each of `pages` to `query`: that of its best line, plus the words that set it apart."""
    lexical_scores = _score_shared_words([page.words for page in pages], query)
    return [page.score_lines(query).max(initial=0.0) + score for page, score in zip(pages, lexical_scores, strict=True)]


def _score_shared_words(word_sets: Sequence[set[str]], query: str) -> np.ndarray:
    """Return the share of the words of `query` in each of `word_sets`, weighted by inverse document frequency."""
    query_words = set(tokenize_words(query))
    counts = Counter(word for words in word_sets for word in words & query_words)
    weights = {word: math.log(1 + len(word_sets) / (1 + counts[word])) for word in query_words}
    shared_weights = [sum(weights[word] for word in words & query_words) for words in word_sets]
    return np.array(shared_weights) / (sum(weights.values()) or 1.0)


def _prepend_value_types(text: str) -> str:
    value_types = [name for name, pattern in _VALUE_PATTERNS.items() if pattern.search(text)]
    return " ".join([*value_types, text])
