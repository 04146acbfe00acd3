"""Groups text spans into rows, in reading order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from counterlens.execution.tools.ocr import TextSpan
from counterlens.images.boxes import Box

COLUMN_SEPARATOR = " | "
MIN_COLUMN_GAP = 2.0  # in character widths
MIN_ROW_OVERLAP = 0.5  # of the height of the shorter span
MAX_HEIGHT_RATIO = 3.0  # a span that is this much taller, such as a logo or vertical text, is on its own row


@dataclass(frozen=True)
class Row:
    """The spans that share a line, from left to right."""

    spans: tuple[TextSpan, ...]

    @property
    def box(self) -> Box:
        return merge_boxes(span.box for span in self.spans)

    @property
    def text(self) -> str:
        """The spans' text, with `COLUMN_SEPARATOR` at each wide gap that does not follow a colon."""
        text = self.spans[0].text
        for left, right in pairwise(self.spans):
            character_width = left.box.width / len(left.text)
            is_column_gap = right.box.left - left.box.right > MIN_COLUMN_GAP * character_width
            text += COLUMN_SEPARATOR if is_column_gap and not left.text.endswith(":") else " "
            text += right.text
        return text


def group_into_rows(spans: Sequence[TextSpan]) -> list[Row]:
    """Return `spans` as rows, from top to bottom. A row grows from left to right, so it follows a skewed line."""
    rows: list[list[TextSpan]] = []
    for span in sorted(spans, key=lambda span: span.box.left):
        best_row = max(rows, key=lambda row: _compute_row_overlap(row[-1].box, span.box), default=None)
        if best_row and _compute_row_overlap(best_row[-1].box, span.box) > MIN_ROW_OVERLAP:
            best_row.append(span)
        else:
            rows.append([span])
    rows.sort(key=lambda row: sum(span.box.center[1] for span in row) / len(row))
    return [Row(tuple(row)) for row in rows]


def merge_boxes(boxes: Iterable[Box]) -> Box:
    """Return the smallest box that contains all `boxes`."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))


def _compute_row_overlap(left: Box, right: Box) -> float:
    """Return the vertical overlap as a fraction of the smaller height, or 0 if `right` cannot follow `left`."""
    min_height, max_height = sorted((left.height, right.height))
    if right.center[0] < left.right or max_height >= MAX_HEIGHT_RATIO * min_height:
        return 0.0
    return (min(left.bottom, right.bottom) - max(left.top, right.top)) / min_height
