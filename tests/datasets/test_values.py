from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.datasets.values import find_quantities, format_value, parse_dates, parse_quantity


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,234.50", "1234.5"),
        ("1.234,50 €", "1234.5"),
        ("1 234,50", "1234.5"),
        ("1.234.567", "1234567"),
        ("12,34,567", "1234567"),
        ("12,5", "12.5"),
        ("0,125", "0.125"),
        (".5", "0.5"),
        ("-$3", "-3"),
        ("$-3", "-3"),
        ("\N{MINUS SIGN}5 %", "-5"),
        ("Two", "2"),
        ("1.2.3", None),
        ("5 apples", None),
    ],
)
def test_parse_quantity_reads_separators_and_signs(text, expected):
    quantity = parse_quantity(text)
    assert (quantity and quantity.value) == (expected and Decimal(expected))


def test_find_quantities_takes_no_hyphen_for_a_sign():
    assert [quantity.value for quantity in find_quantities("RM12.50, item A-3, change -2")] == [12.5, 3, -2]


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from([(",", "."), (".", ","), (" ", ","), ("", ".")]))
def test_an_amount_survives_any_locale(amount, separators):
    text = f"{amount:,.2f}".translate(str.maketrans(dict(zip(",.", separators, strict=True))))
    assert parse_quantity(text).value == amount


@given(
    st.dates(date(1990, 1, 1), date(2040, 1, 1)),
    st.sampled_from(
        [
            ("%d/%m/%Y", "dmy"),
            ("%d.%m.%y", "dmy"),
            ("%m-%d-%Y", "mdy"),
            ("%Y-%m-%d", "ymd"),
            ("%Y%m%d", "ymd"),
            ("%d %b %Y", "mdy"),
            ("%d-%b-%y", "dmy"),
            ("%B %d, %Y", "dmy"),
        ]
    ),
)
def test_a_date_is_found_in_any_common_format(expected, variant):
    date_format, order = variant
    assert parse_dates(f"Date: {expected:{date_format}} 14:05")[order] == expected


@pytest.mark.parametrize("text", ["March 2024", "May 5", "12.50", "31/31/2024", "Tuesday", ""])
def test_no_part_of_a_date_is_invented(text):
    assert parse_dates(text) == {}


@pytest.mark.parametrize(
    ("value", "answer", "expected"),
    [
        (True, "Yes, it is.", "yes"),
        (2, "There are two.", "2"),
        (7.0, "", "7"),
        (12.5, "The total is RM 12.50.", "12.50"),
        (3000, "$3,000.", "$3,000"),
        (-5, "It fell by -5 points.", "-5"),
        (None, "There is no dog.", ""),
    ],
)
def test_format_value_keeps_the_spelling_of_a_number(value, answer, expected):
    assert format_value(value, answer) == expected
