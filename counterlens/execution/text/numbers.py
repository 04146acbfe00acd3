"""Parses printed amounts into exact fractions, and formats computed ones."""

import re
from fractions import Fraction

from counterlens.datasets.values import parse_quantity

MAX_AMOUNT_LENGTH = 40
# A currency code may precede the number, and a unit or a footnote mark may follow it.
_AMOUNT = re.compile(
    r"(?:[A-Z]{2,3}\.? ?|Rs\.? ?)?(?P<quantity>[^\w]{0,3}[\d.,' ]*\d ?[^\w\s/*]?)"
    r" ?(?:\*|(?:/|per )? ?[^\W\d]{1,12}\.?)?"
)
_MIXED_FRACTION = re.compile(r"(?:(\d+)[ +]+)?(\d+) ?/ ?([1-9]\d*)")


def parse_amount(text: str) -> Fraction | None:
    """Return the value of `text` if it is one amount, such as "$1,250.00", "EUR 12,75" or "3 per kg", else None."""
    match = _AMOUNT.fullmatch(text.strip()) if len(text) <= MAX_AMOUNT_LENGTH else None
    quantity = parse_quantity(match["quantity"]) if match else None
    return None if quantity is None else Fraction(quantity.value)


def parse_literal(text: str) -> Fraction | None:
    """Return the value of a number in a question or an answer. It may also be a word or a fraction, as "1 1/2" is."""
    if len(text) > MAX_AMOUNT_LENGTH:
        return None
    if match := _MIXED_FRACTION.fullmatch(text.strip()):
        whole, numerator, denominator = match.groups(default="0")
        return int(whole) + Fraction(int(numerator), int(denominator))
    quantity = parse_quantity(text)
    return parse_amount(text) if quantity is None else Fraction(quantity.value)


def format_number(value: Fraction) -> str:
    """Return `value` as an integer, or with two to four decimals."""
    if value.denominator == 1:
        return str(value.numerator)
    return re.sub(r"0{1,2}$", "", f"{value:.4f}")
