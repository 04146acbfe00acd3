"""From a JSON Schema to a tree of fields, each with its type and its question."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from counterlens.errors import InputError
from counterlens.programs.inflection import is_plural

JsonSchema = dict[str, Any]
MAX_FIELD_COUNT = 256


class FieldType(StrEnum):
    """How a field is asked and parsed. `JSON` is a part of a schema that cannot be split into questions."""

    STRING = auto()
    NUMBER = auto()
    INTEGER = auto()
    BOOLEAN = auto()
    ENUM = auto()
    DATE = auto()
    TIME = auto()
    DATE_TIME = auto()
    ARRAY = auto()
    OBJECT = auto()
    JSON = auto()


_TYPES_BY_FORMAT = {"date": FieldType.DATE, "time": FieldType.TIME, "date-time": FieldType.DATE_TIME}
_JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_SCHEMAS_BY_OPTION_TYPE: dict[str, JsonSchema] = {
    "text": {"type": "string"},
    "number": {"type": "number"},
    "integer": {"type": "integer"},
    "boolean": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
    "time": {"type": "string", "format": "time"},
    "list": {"type": "array", "items": {"type": "string"}},
}
_OPTION_TYPE_ALIASES = {
    "": "text",
    "string": "text",
    "str": "text",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
}
_REQUEST_START = re.compile(
    r"(what|which|who|where|when|why|how|is|are|was|were|does|do|did|has|have|can"
    r"|describe|list(?! of| price)|name the|read|give|write|transcribe|summari[sz]e"
    r"|explain|count the|identify|extract)\b",
    re.IGNORECASE,
)
_QUESTION_MARK = re.compile("[?\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}]")
_GENERIC_NAMES = {"", "answer", "result", "response", "output", "value", "label"}


@dataclass(frozen=True)
class Field:
    """A node of a schema.

    Attributes:
        schema: Its schema without the null alternative. A `$ref` remains only inside it.
        choices: An enum's values, by the text that the model chooses among.
        children: An object's properties, or an array's one item field.
    """

    name: str
    type: FieldType
    question: str
    schema: JsonSchema
    is_required: bool = True
    is_nullable: bool = False
    choices: dict[str, Any] = field(default_factory=dict)
    children: tuple[Field, ...] = ()

    @property
    def is_date(self) -> bool:
        """Whether the value holds a day and a month."""
        return self.type in (FieldType.DATE, FieldType.DATE_TIME)


def parse_schema(schema: JsonSchema, instruction: str = "") -> Field:
    """Return the root field of `schema`. `instruction` is the question of a field that has no meaning of its own."""
    try:
        return _SchemaParser(schema, instruction).parse_field("", schema, references=("#",))
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"not a valid JSON Schema ({type(error).__name__}: {error})") from error


def parse_field_options(options: Sequence[str]) -> JsonSchema:
    """Return the properties for `options` of the form NAME[:TYPE][=QUESTION]. TYPE may list choices, as in a|b|c."""
    properties = {}
    for option in options:
        declaration, _, question = option.partition("=")
        name, _, type_name = (part.strip() for part in declaration.partition(":"))
        if "|" in type_name:
            schema: JsonSchema | None = {"enum": [choice.strip() for choice in type_name.split("|") if choice.strip()]}
        else:
            schema = _SCHEMAS_BY_OPTION_TYPE.get(_OPTION_TYPE_ALIASES.get(type_name.lower(), type_name.lower()))
        if not name or not schema:
            types = ", ".join(_SCHEMAS_BY_OPTION_TYPE)
            raise InputError(f"--field {option}: write NAME[:TYPE][=QUESTION], where TYPE is {types} or a|b|c")
        if name in properties:
            raise InputError(f"--field {option}: the name {name} is used twice")
        properties[name] = schema | ({"description": question.strip()} if question.strip() else {})
    return properties


class _SchemaParser:
    def __init__(self, root: JsonSchema, instruction: str) -> None:
        self._root = root
        self._instruction = instruction.strip()
        self._field_count = 0

    def parse_field(
        self, name: str, schema: Any, references: tuple[str, ...], is_required: bool = True, prefix: str = ""
    ) -> Field:
        """`references` are those being expanded, and `prefix` is the name of the enclosing object."""
        self._field_count += 1
        if self._field_count > MAX_FIELD_COUNT:
            raise InputError(f"the schema has more than {MAX_FIELD_COUNT} fields; split it")
        schema, is_nullable, references = self._resolve(schema if isinstance(schema, dict) else {}, references)
        field_type = _get_field_type(name, schema)
        children: tuple[Field, ...] = ()
        if field_type is FieldType.OBJECT:
            required_names = schema.get("required", [])
            children = tuple(
                self.parse_field(child_name, child_schema, references, child_name in required_names, name)
                for child_name, child_schema in schema["properties"].items()
            )
        elif field_type is FieldType.ARRAY:
            children = (self.parse_field("", schema.get("items", {"type": "string"}), references),)
        values = schema["enum"] if field_type is FieldType.ENUM else []
        choices = {_format_choice(value, values): value for value in values}
        description = (schema.get("description") or "").strip()
        if self._instruction and not _QUESTION_MARK.search(description) and name.lower() in _GENERIC_NAMES:
            question = self._instruction
        else:
            question = _create_question(f"{prefix} {name}", description, field_type)
        return Field(name, field_type, question, schema, is_required, is_nullable, choices, children)

    def _resolve(self, schema: JsonSchema, references: tuple[str, ...]) -> tuple[JsonSchema, bool, tuple[str, ...]]:
        """Return `schema` without wrappers and null, whether it allows null, and the extended `references`."""
        schema = dict(schema)
        is_nullable = bool(schema.pop("nullable", False))
        inner: JsonSchema | None
        while True:
            keyword = next((keyword for keyword in ("anyOf", "oneOf", "allOf") if keyword in schema), "")
            if "$ref" in schema and schema["$ref"] not in references:
                references += (schema["$ref"],)
                inner = self._look_up(schema.pop("$ref"))
            elif keyword:
                alternatives = [option for option in schema[keyword] if option.get("type") != "null"]
                is_nullable |= len(alternatives) < len(schema[keyword])
                if (inner := _merge_alternatives(alternatives)) is None:
                    break
                del schema[keyword]
            else:
                break
            schema = inner | schema
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if None in schema.get("enum", []):
            is_nullable = True
            schema["enum"] = [value for value in schema["enum"] if value is not None]
        if isinstance(schema.get("type"), list):
            types = [name for name in schema["type"] if name != "null"]
            is_nullable |= len(types) < len(schema["type"])
            schema["type"] = types[0] if len(types) == 1 else types
        return schema, is_nullable, references

    def _look_up(self, reference: str) -> JsonSchema:
        if not reference.startswith("#"):
            raise InputError(f"the schema's $ref {reference} is outside it; put that definition in $defs")
        target = self._root
        for key in reference.split("/")[1:]:
            target = target[key.replace("~1", "/").replace("~0", "~")]
        return target


def _merge_alternatives(alternatives: list[JsonSchema]) -> JsonSchema | None:
    """Return one schema whose values are valid under `alternatives`, or None if there is no natural one."""
    if len(alternatives) == 1:
        return alternatives[0]
    if alternatives and all("const" in option for option in alternatives):
        return {"enum": [option["const"] for option in alternatives]}
    by_type = {str(option.get("type")): option for option in alternatives}
    if by_type.keys() <= {"number", "integer", "string"}:  # pydantic writes a Decimal as a number or a string
        return by_type.get("number")
    return None


def _get_field_type(name: str, schema: JsonSchema) -> FieldType:
    if schema.keys() & {"$ref", "anyOf", "oneOf", "allOf", "prefixItems"} or isinstance(schema.get("type"), list):
        return FieldType.JSON
    if schema.get("enum"):
        return FieldType.ENUM
    type_name = schema.get("type", "object" if "properties" in schema else "array" if "items" in schema else "string")
    if type_name not in _JSON_TYPES:
        advice = '; a date is {"type": "string", "format": "date"}' if type_name == "date" else ""
        raise InputError(
            f"the type {type_name!r} of {name or 'the schema'} is not one of {', '.join(_JSON_TYPES)}{advice}"
        )
    if type_name == "null" or (type_name == "object" and not schema.get("properties")):
        return FieldType.JSON
    if type_name == "string":
        return _TYPES_BY_FORMAT.get(schema.get("format", ""), FieldType.STRING)
    return FieldType(type_name)


def _format_choice(value: Any, values: list[Any]) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    text = value.replace("_", " ")
    return value if text != value and text in values else text


def _create_question(name: str, description: str, field_type: FieldType) -> str:
    """Return `description` if it is a question or a request. Otherwise form a question from it, or from `name`."""
    if _QUESTION_MARK.search(description) or _REQUEST_START.match(description):
        return description
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_-]+", " ", name).strip().lower()
    phrase, _, remark = description.removesuffix(".").partition(". ")
    if phrase[1:2].islower() or phrase[:2] == "A ":
        phrase = phrase[0].lower() + phrase[1:]
    return f"{_convert_phrase_to_question(phrase or words, field_type)} {remark}".strip()


def _convert_phrase_to_question(phrase: str, field_type: FieldType) -> str:
    if field_type is FieldType.BOOLEAN:
        if match := re.fullmatch(r"(?:whether(?: or not)?|true (?:if|when)|if) (.+)", phrase):
            return _invert_clause(match[1])
        if match := re.fullmatch(r"(?:has|contains|shows) (.+)|(.+) (?:present|visible)", phrase):
            noun = match[1] or match[2]
            return f"Are there any {noun}?" if is_plural(noun) else f"Is there any {noun}?"
        return f"Is it {phrase.removeprefix('is ')}?"
    phrase = re.sub(r"^(?:the|an?) ", "", phrase)
    if field_type is FieldType.INTEGER and (
        match := re.fullmatch(r"(?:(?:number|count) of|num|n) (.+)|(.+) count", phrase)
    ):
        return f"How many {match[1] or match[2]} are there?"
    if field_type is FieldType.ARRAY:
        return f"What are the {phrase.removeprefix('list of ').removeprefix('the ')}?"
    return f"What is the {phrase}?"


def _invert_clause(clause: str) -> str:
    """Return "Is the door open?" for the `clause` "the door is open"."""
    if match := re.fullmatch(r"(.+?) (is|are|was|were|can) (.+)", clause):
        return f"{match[2].capitalize()} {match[1]} {match[3]}?"
    return f"Is it true that {clause}?"
