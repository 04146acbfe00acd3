"""Extracts the printed values of a chart that has a value axis, with their categories and legend entries."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from counterlens.execution.text.cells import Cell
from counterlens.execution.text.layout import Row, group_into_rows
from counterlens.execution.text.numbers import parse_amount
from counterlens.execution.tools.ocr import TextSpan
from counterlens.images.boxes import Box

MIN_TICKS = 3
MAX_TICK_ERROR = 0.02  # of the axis's length
MAX_LABEL_DISTANCE = 4  # from the axis, in text heights

Tick = tuple[float, Fraction, TextSpan]  # position along the axis, value, span


def extract_chart_cells(rows: Sequence[Row]) -> list[Cell]:
    """Return the cells of a bar or line chart in `rows`, or nothing if there is no value axis."""
    spans = [span for row in rows for span in row.spans]
    return _extract_vertical_chart(spans) or _extract_horizontal_chart(rows)


def _extract_vertical_chart(spans: Sequence[TextSpan]) -> list[Cell]:
    numbers = _parse_numbers(spans)
    if not numbers:
        return []
    leftmost = min((span.box for _, span in numbers), key=lambda box: box.right)
    column = [(-span.box.center[1], value, span) for value, span in numbers if span.box.left < leftmost.right]
    ticks = _find_axis_ticks(column)
    if not ticks:
        return []
    origin = ticks[0].box
    plot_spans = [span for span in spans if span not in ticks and span.box.center[0] > origin.right]
    rows_below = group_into_rows([span for span in plot_spans if span.box.top > origin.center[1]])
    if not rows_below or rows_below[0].box.top > origin.bottom + MAX_LABEL_DISTANCE * origin.height:
        return []
    categories = _append_wrapped_lines(rows_below[0].spans, rows_below[1:2])
    centers = [category.box.center[0] for category in categories]
    max_offset = max((right - left for left, right in pairwise(centers)), default=1.0) / 2
    groups: dict[TextSpan, list[Cell]] = {category: [] for category in categories}
    for value, span in sorted(_parse_plotted_values(plot_spans, ticks), key=lambda number: number[1].box.left):
        category = min(categories, key=lambda category: abs(category.box.center[0] - span.box.center[0]))
        is_aligned = abs(category.box.center[0] - span.box.center[0]) <= max_offset
        if is_aligned and span.box.top < origin.center[1]:
            groups[category].append(Cell(category.text, "", value, span.text, span.box))
    return _assign_legend(list(groups.values()), rows_below[1:])


def _extract_horizontal_chart(rows: Sequence[Row]) -> list[Cell]:
    for index, row in reversed(list(enumerate(rows))):
        numbers = [(span.box.center[0], value, span) for value, span in _parse_numbers(row.spans)]
        ticks = _find_axis_ticks(numbers)
        if ticks and any(value == 0 for _, value, _ in numbers):  # bars start at 0, and numbered columns do not
            plot_spans = [span for plot_row in rows[:index] for span in plot_row.spans]
            return _assign_legend(_group_horizontal_bars(plot_spans, ticks), rows[index + 1 :])
    return []


def _group_horizontal_bars(spans: Sequence[TextSpan], ticks: Sequence[TextSpan]) -> list[list[Cell]]:
    axis_start = ticks[0].box.center[0]
    label_rows = group_into_rows([span for span in spans if span.box.right < axis_start + ticks[0].box.height])
    numbers = _parse_plotted_values([span for span in spans if span.box.left > axis_start], ticks)
    categories: list[TextSpan] = []
    for row in label_rows:
        is_wrapped = categories and row.box.top < categories[-1].box.bottom and row.text[0].islower()
        if is_wrapped:
            categories[-1:] = _append_wrapped_lines(categories[-1:], [row])
        else:
            categories.append(TextSpan(row.text, row.box))
    groups: dict[TextSpan, list[Cell]] = {category: [] for category in categories}
    for value, span in numbers if categories else ():
        category = min(categories, key=lambda category: abs(category.box.center[1] - span.box.center[1]))
        if span.box.left < ticks[-1].box.right + ticks[-1].box.width:
            groups[category].append(Cell(category.text, "", value, span.text, span.box))
    return list(groups.values())


def _parse_numbers(spans: Sequence[TextSpan]) -> list[tuple[Fraction, TextSpan]]:
    return [(value, span) for span in spans if (value := parse_amount(span.text)) is not None]


def _parse_plotted_values(spans: Sequence[TextSpan], ticks: Sequence[TextSpan]) -> list[tuple[Fraction, TextSpan]]:
    """Return the numbers of `spans` that the axis of `ticks` covers. Its last tick may be missing."""
    tick_values = [value for value, _ in _parse_numbers(ticks)]
    margin = 2 * (max(tick_values) - min(tick_values)) / len(ticks)
    low, high = min(tick_values) - margin, max(tick_values) + margin
    return [(value, span) for value, span in _parse_numbers(spans) if low <= value <= high]


def _find_axis_ticks(candidates: Sequence[Tick]) -> list[TextSpan]:
    """Return the spans of `candidates` in axis order if most lie on one linear scale, which may not be of years."""
    ticks = sorted(candidates, key=lambda tick: tick[0])
    if len(ticks) < MIN_TICKS or all(1900 <= value <= 2100 for _, value, _ in ticks):
        return []
    length = ticks[-1][0] - ticks[0][0]
    for (start, start_value, _), (end, end_value, _) in pairwise(ticks):
        if end_value <= start_value:
            continue
        scale = (end - start) / float(end_value - start_value)
        errors = [abs(start + scale * float(value - start_value) - position) for position, value, _ in ticks]
        inlier_count = sum(error <= MAX_TICK_ERROR * length for error in errors)
        if inlier_count >= max(MIN_TICKS, 0.7 * len(ticks)):
            return [span for _, _, span in ticks]
    return []


def _append_wrapped_lines(labels: Sequence[TextSpan], rows: Sequence[Row]) -> list[TextSpan]:
    """Return `labels`, each extended by the spans of `rows` that touch it from below."""
    extended = []
    for label in labels:
        for span in (span for row in rows for span in row.spans):
            is_below = span.box.left < label.box.right and label.box.left < span.box.right
            if is_below and span.box.top < label.box.bottom + 0.3 * span.box.height:
                box = Box(label.box.left, label.box.top, label.box.right, span.box.bottom)
                label = TextSpan(f"{label.text} {span.text}", box)
        extended.append(label)
    return extended


def _assign_legend(groups: Sequence[list[Cell]], rows_below: Sequence[Row]) -> list[Cell]:
    """Name the bars of each full group after the legend, which is a row with one entry for each bar.

    Stacked bars and lines are not side by side, so their order says nothing and they stay unnamed.
    """
    group_size = max(map(len, groups), default=0)
    entry_lists = [[entry for span in row.spans for entry in _split_legend_entries(span.text)] for row in rows_below]
    legend = next((entries for entries in entry_lists if len(entries) == group_size > 1), [])
    cells = []
    for group in groups:
        is_side_by_side = all(_is_beside(first.box, second.box) for first, second in pairwise(group))
        if len(group) == len(legend) and is_side_by_side:
            group = [replace(cell, column=entry) for cell, entry in zip(group, legend, strict=True)]
        cells += group
    return cells


def _split_legend_entries(text: str) -> list[str]:
    return [entry.strip() for entry in re.split("[•●■·]", text) if entry.strip()]


def _is_beside(first: Box, second: Box) -> bool:
    return abs(second.center[0] - first.center[0]) > first.width / 2
