"""Rows, numbers, tables, charts and fields, from laid-out text."""

import random
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.execution.text.cells import find_cell
from counterlens.execution.text.fields import find_requested_field
from counterlens.execution.text.layout import group_into_rows
from counterlens.execution.text.numbers import format_number, parse_amount, parse_literal
from counterlens.execution.text.page import PageText
from counterlens.execution.text.tables import expand_observations
from counterlens.execution.tools.ocr import TextSpan
from counterlens.images.boxes import Box
from tests.fake_recognizer import RECEIPT, lay_out_spans

FARES = """
           Ferry fares
    Route         Bicycle     Car
    North Pier      $2        $15
    Old Harbor      $3        $11
"""
VERTICAL_CHART = """
    30            27
                              22
    20      18

    10                   9

     0
            2019         2020

          North    South
"""
HORIZONTAL_CHART = """
    Kenya                    41
    Ghana           17
           0       20       40       60
"""


def create_page(text):
    return PageText(lay_out_spans(text))


def list_cells(text):
    return [(cell.row, cell.column, cell.value) for cell in create_page(text).cells]


@given(st.randoms())
def test_rows_do_not_depend_on_span_order(rng: random.Random):
    spans = lay_out_spans(FARES)
    rng.shuffle(spans)
    assert [row.text for row in group_into_rows(spans)][2:] == ["North Pier | $2 | $15", "Old Harbor | $3 | $11"]


def test_row_follows_a_skewed_line():
    boxes = [Box(0.2 * index, 0.1 + 0.01 * index, 0.2 * index + 0.19, 0.13 + 0.01 * index) for index in range(5)]
    assert len(group_into_rows([TextSpan("word", box) for box in boxes])) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$1,250.50", "1250.5"),
        ("EUR 12,75", "12.75"),
        ("12 345", "12345"),
        ("-6.8%", "-6.8"),
        ("$3 per kg", "3"),
        ("03/11/2024", None),
        ("555-010-4477", None),
        ("14:05", None),
        ("9" * 5000, None),
    ],
)
def test_parse_amount(text, expected):
    assert parse_amount(text) == (expected and Fraction(expected))


@pytest.mark.parametrize(("text", "expected"), [("three", 3), ("1 1/2", 1.5), ("4+1/2", 4.5), ("1/0", None)])
def test_parse_literal(text, expected):
    assert parse_literal(text) == expected


@given(st.integers(-(10**9), 10**9))
def test_formatted_amount_parses_to_the_same_value(cents):
    assert parse_amount(format_number(Fraction(cents, 100))) == Fraction(cents, 100)


@given(st.lists(st.text("0123456789.,-$%: aZ", min_size=1, max_size=9), max_size=12), st.randoms())
def test_arbitrary_spans_give_no_error(texts, rng):
    spans = []
    for text in texts:
        left, top = rng.randrange(8) / 10, rng.randrange(8) / 10
        spans.append(TextSpan(text, Box(left, top, left + rng.choice([0, 0.1]), top + rng.choice([0, 0.1]))))
    page = PageText(spans)
    assert all(any(cell.text in span.text for span in spans) for cell in page.cells)
    assert len(page.lines) <= len(spans)


def test_table_cell_is_found_by_row_and_column():
    cells = create_page(FARES).cells
    assert find_cell(cells, "Old Harbor", "What does a car cost to Old Harbor?").value == 11
    assert find_cell(cells, "Old Harbor", "What does Old Harbor cost?") is None
    assert find_cell(cells, "East Dock", "What does a car cost to East Dock?") is None


def test_vertical_chart_has_categories_and_legend_but_no_ticks():
    expected = [("2019", "North", 18), ("2019", "South", 27), ("2020", "North", 9), ("2020", "South", 22)]
    assert list_cells(VERTICAL_CHART) == expected


def test_horizontal_chart_has_no_ticks():
    assert list_cells(HORIZONTAL_CHART) == [("Kenya", "", 41), ("Ghana", "", 17)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Stem    Leaf\n1       0 5\n3       7", [10, 15, 37]),
        ("Pets    Frequency\n0       2\n1       0\n4       1", [0, 0, 4]),
    ],
)
def test_grouped_table_expands_to_observations(text, expected):
    assert [cell.value for cell in expand_observations(create_page(text).cells)] == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Which shop is this from?", "Harbor Supplies Ltd"),
        ("Who is the vendor?", "Harbor Supplies Ltd"),
        ("Where is the store?", "14 Quay Street, Unit 2, Portwick 40321"),
        ("Give me the merchant's address.", "14 Quay Street, Unit 2, Portwick 40321"),
        ("How much did I have to pay?", "12.75"),
        ("What is the total for the rope?", None),
        ("What was the final amount charged, including tax?", "12.75"),
        ("How much did the customer spend at the shop?", "12.75"),
        ("On what day was the purchase made?", "03/11/2024"),
        ("What is the business called?", "Harbor Supplies Ltd"),
        ("What is the total tax?", None),
        ("What is the shipping address?", None),
        ("What is the customer's address?", None),
        ("Who is the store's manager?", None),
        ("How much is the lantern?", None),
        ("What is the store's phone number?", None),
        ("When was this issued?", "03/11/2024"),
        ("When is the payment due?", None),
        ("What is the email address?", None),
    ],
)
def test_conventional_field_is_found_only_when_it_is_requested(question, expected):
    field = find_requested_field(create_page(RECEIPT), question)
    assert (field and field.text) == expected


def test_lines_are_selected_by_meaning():
    filler = [f"The committee noted item {number} without discussion." for number in range(20)]
    page = create_page("\n".join([*filler[:12], "Physician: Dr. Okafor", *filler[12:]]))
    assert "Physician: Dr. Okafor" in [line.text for line in page.select_lines("Who is the doctor?", 130)]
