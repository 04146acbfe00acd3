"""A `TextRecognizer` that returns the text that a test lays out."""

import re

from counterlens.execution.tools.ocr import TextSpan
from counterlens.images.boxes import Box

COLUMN_COUNT = 80

RECEIPT = """
           Blue Heron
    Harbor Supplies Ltd (77120-K)
    14 Quay Street, Unit 2,
    Portwick 40321
    Tel: 555-010-4477
    Date: 03/11/2024 14:05
    Cashier: Maren
    Rope               7.50
    Lantern            4.25
    Subtotal          11.75
    Tax                1.00
    Total             12.75
    Cash              20.00
"""


def lay_out_spans(text):
    """Return the spans of `text` as a monospaced page. Two or more spaces separate spans."""
    lines = text.strip("\n").splitlines()
    row_count = max(len(lines), 20)
    spans = []
    for row, line in enumerate(lines):
        for match in re.finditer(r"\S+(?: \S+)*", line):
            left, right = match.start() / COLUMN_COUNT, match.end() / COLUMN_COUNT
            spans.append(TextSpan(match[0], Box(left, row / row_count, right, (row + 0.8) / row_count)))
    return spans


class ScriptedRecognizer:
    """Returns `page_texts[n]` for page n of a document, and the first of them for any other image."""

    def __init__(self, *page_texts):
        self.page_texts = page_texts
        self.call_count = 0

    def recognize(self, image):
        self.call_count += 1
        return lay_out_spans(self.page_texts[image.page_index or 0])
