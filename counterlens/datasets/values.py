"""Numbers and dates as people and documents write them."""

import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from dateutil import parser as date_parser

from counterlens.programs.inflection import NUMBER_WORDS

DateOrder = Literal["dmy", "mdy", "ymd"]

_CURRENCY = "[$€£¥₹₩₽]"
_DIGITS = (
    r"\d{1,3}(?:[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]\d{3})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,]\d+)*|(?<!\w)\.\d+"
)
_QUANTITY = re.compile(
    rf"(?P<sign>(?<!\w)[-+\N{{MINUS SIGN}}])?(?:(?P<prefix>{_CURRENCY}) ?(?P<inner_sign>-)?)?"
    rf"(?P<digits>{_DIGITS})(?: ?(?P<suffix>%|{_CURRENCY}))?"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_NUMERIC_DATE = re.compile(
    r"(?<!\d)(?:(\d{4}|\d{1,2}) ?[-/.] ?(\d{1,2}) ?[-/.] ?(\d{4}|\d{1,2})|(\d\d)(\d\d)((?:19|20)\d\d))(?!\d)"
)
_COMPACT_ISO_DATE = re.compile(r"(?<!\d)(?:19|20)\d{6}(?!\d)")
_WORDED_DATE = re.compile(
    rf"(?<!\d)(?:{_DAY}[-/ ]*(?:of )?{_MONTH}|{_MONTH}[-/ ]*{_DAY}\b)[-/, ]*(?:\d{{4}}|\d{{2}})(?![\d:])", re.IGNORECASE
)


class Quantity(NamedTuple):
    """A number, its currency symbol or percent sign if it has one, and its `digits` as they were written."""

    value: Decimal
    unit: str
    digits: str


def parse_quantity(text: str) -> Quantity | None:
    """Parse `text` if all of it is one number, such as "$1,234.50", "12,5 %" or "two"."""
    text = text.strip()
    if text.lower() in NUMBER_WORDS:
        return Quantity(Decimal(NUMBER_WORDS.index(text.lower())), "", text)
    match = _QUANTITY.fullmatch(text)
    return _create_quantity(match) if match else None


def find_quantities(text: str) -> list[Quantity]:
    """Return the numbers in `text` that are written in digits or, if there are none, those written as words."""
    quantities = [_create_quantity(match) for match in _QUANTITY.finditer(text)]
    return list(filter(None, quantities or map(parse_quantity, re.findall(r"[A-Za-z]+", text))))


def parse_dates(text: str) -> dict[DateOrder, date]:
    """Return the first full date in `text` under each order of day, month and year in which it is valid.

    The result is empty if `text` has no date with a day, a month and a year.
    """
    if match := _WORDED_DATE.search(text):
        with suppress(ValueError, OverflowError):
            parsed = date_parser.parse(match[0], dayfirst=True).date()
            return {"dmy": parsed, "mdy": parsed}
    if match := _COMPACT_ISO_DATE.search(text):
        with suppress(ValueError):
            return {"ymd": date.fromisoformat(match[0])}
    dates: dict[DateOrder, date] = {}
    if match := _NUMERIC_DATE.search(text):
        first, second, third = filter(None, match.groups())
        parts: dict[DateOrder, tuple[str, str, str]] = {
            "dmy": (third, second, first),
            "mdy": (third, first, second),
            "ymd": (first, second, third),
        }
        for order, (year, month, day) in parts.items():
            year_format = "%Y" if len(year) == 4 else "%y"
            with suppress(ValueError):
                dates[order] = datetime.strptime(f"{year}-{month}-{day}", f"{year_format}-%m-%d").date()
    return dates


def format_value(value: Any, answer: str = "") -> str:
    """Return a result's `value` as text: a bool as yes or no, and None as an empty string.

    A number keeps the spelling that it has in `answer` (12.50, 007, $3,000), which a JSON number loses.
    """
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    number = Decimal(str(value))
    for quantity in find_quantities(answer):
        if quantity.value == number and not quantity.digits.isalpha():
            whole_answer = answer.strip().removesuffix(".")
            return whole_answer if parse_quantity(whole_answer) else "-" * (number < 0) + quantity.digits
    return f"{number:f}".removesuffix(".0")


def _create_quantity(match: re.Match[str]) -> Quantity | None:
    digits = re.sub(r"[^\d.,]", "", match["digits"])
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+(\.\d{3}|,\d+)", digits):
        digits = digits.replace(".", "")
    digits = digits.replace(",", ".")
    if digits.count(".") > 1:  # a date, a version or a list
        return None
    is_negative = match["inner_sign"] or match["sign"] not in (None, "+")
    return Quantity(
        Decimal("-" * bool(is_negative) + digits), match["prefix"] or match["suffix"] or "", match["digits"]
    )
