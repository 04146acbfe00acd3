"""From the text of an answer or a correction to a value of a field's type."""

import json
import re
from datetime import date, datetime, time
from typing import Any

from dateutil import parser as date_parser
from pydantic_core import SchemaError, SchemaValidator, ValidationError, core_schema

from counterlens.batch.extraction.schema import Field, FieldType
from counterlens.datasets.values import DateOrder, find_quantities, format_value, parse_dates
from counterlens.errors import InputError

_BOOLEANS = {"yes": True, "true": True, "y": True, "1": True, "no": False, "false": False, "n": False, "0": False}
_CLOCK_TIME = re.compile(r"\d{1,2}:\d\d(?::\d\d)?(?: ?[ap]\.?m\b)?|\d{1,2} ?[ap]\.?m\b", re.IGNORECASE)
_NUMBER_CONSTRAINTS = {
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
}
_STRING_CONSTRAINTS = {"minLength": "min_length", "maxLength": "max_length", "pattern": "pattern"}


def parse_field_text(field: Field, text: str, date_order: DateOrder | None = None) -> Any:
    """Return `text` as a JSON value of the type of `field`. An ambiguous date is read in `date_order`, or day first.

    Raises:
        InputError: `text` holds no such value, or the value violates the field's constraints.
    """
    match field.type:
        case FieldType.STRING:
            return _check_constraints(text, field, core_schema.str_schema(), _STRING_CONSTRAINTS)
        case FieldType.NUMBER | FieldType.INTEGER:
            return _check_constraints(
                _parse_number(field, text), field, core_schema.float_schema(), _NUMBER_CONSTRAINTS
            )
        case FieldType.BOOLEAN:
            return _look_up(re.split(r"[\s,.!]", text)[0], _BOOLEANS, "yes or no")
        case FieldType.ENUM:
            values = field.choices | {format_value(value): value for value in field.choices.values()}
            return _look_up(text, values, f"one of {', '.join(field.choices)}")
        case FieldType.DATE:
            return _parse_date(text, date_order).isoformat()
        case FieldType.TIME:
            return _parse_time(text).isoformat()
        case FieldType.DATE_TIME:
            clock_time = _parse_time(text) if _CLOCK_TIME.search(text) else time()
            return datetime.combine(_parse_date(text, date_order), clock_time).isoformat()
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InputError(f"{text!r} is not JSON ({error})") from error
    return _convert_json(field, value, date_order)


def split_list(text: str) -> list[str]:
    """Return the items of `text`: its lines, or else its parts between semicolons or commas, without bullets."""
    items = text.strip().splitlines()
    for separator in (";", r"(?<!\d),|,(?!\d)"):
        if len(items) == 1:
            items = re.split(separator, items[0])
    items = [re.sub(r"^(?:[-*•]|\d{1,2}[.)]|and) +|[.,;]$", "", item.strip()) for item in items]
    return [item for item in items if item and not item.endswith(":")]


def is_ambiguous_date(text: str) -> bool:
    """Return whether `text` holds a date that differs with the day or the month read first."""
    dates = parse_dates(text)
    return dates.keys() >= {"dmy", "mdy"} and dates["dmy"] != dates["mdy"]


def format_cell_value(value: Any) -> str:
    """Return `value` as the text that `parse_field_text` reads back. None is an empty string."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else format_value(value)


def _convert_json(field: Field, value: Any, date_order: DateOrder | None) -> Any:
    if value is None or field.type is FieldType.JSON:
        return value
    if field.type is FieldType.ARRAY:
        if not isinstance(value, list):
            raise InputError(f"{value!r} is not a JSON list")
        return [_convert_json(field.children[0], item, date_order) for item in value]
    if field.type is FieldType.OBJECT:
        names = [child.name for child in field.children]
        if not isinstance(value, dict) or value.keys() - set(names):
            raise InputError(f"{value!r} is not a JSON object with the keys {', '.join(names)}")
        return {child.name: _convert_json(child, value.get(child.name), date_order) for child in field.children}
    return parse_field_text(field, format_cell_value(value), date_order)


def _look_up(text: str, values: dict[str, Any], expected: str) -> Any:
    if text in values:
        return values[text]
    for key, value in values.items():
        if key.casefold() == text.casefold().removesuffix("."):
            return value
    raise InputError(f"{text!r} is not {expected}")


def _parse_number(field: Field, text: str) -> int | float:
    values = {quantity.value for quantity in find_quantities(text)}
    if len(values) != 1:
        raise InputError(f"{text!r} is not one number")
    value = values.pop()
    if field.type is FieldType.NUMBER:
        return float(value)
    if value != value.to_integral_value():
        raise InputError(f"{text!r} is not an integer")
    return int(value)


def _parse_date(text: str, date_order: DateOrder | None) -> date:
    dates = parse_dates(text)
    if not dates:
        raise InputError(f"{text!r} is not a date with a day, a month and a year, such as 2024-12-31")
    return dates.get(date_order or "dmy") or next(iter(dates.values()))


def _parse_time(text: str) -> time:
    match = _CLOCK_TIME.search(text)
    try:
        return date_parser.parse(match[0] if match else "").time()
    except ValueError as error:
        raise InputError(f"{text!r} is not a time, such as 14:30") from error


def _check_constraints(value: Any, field: Field, base_schema: Any, parameters: dict[str, str]) -> Any:
    """Return `value` if it is valid. pydantic's regular expressions take linear time, whoever wrote the pattern."""
    constraints = {parameters[keyword]: limit for keyword, limit in field.schema.items() if keyword in parameters}
    try:
        SchemaValidator(base_schema | constraints).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{value!r} is not valid: {error.errors()[0]['msg'].lower()}") from error
    except (SchemaError, TypeError) as error:
        raise InputError(f"the constraints {constraints} of {field.name} cannot be checked") from error
    return value
