"""Restricts a JSON Schema so that a small model can complete it. Output stays valid under the original."""

import json
from collections.abc import Callable, Iterator
from typing import Any

JsonSchema = dict[str, Any]

MAX_ARRAY_ITEMS = 3
_TOKENS_PER_WORD = 3
_TOKENS_PER_KEY = 6
_WORD_PATTERN = r"\S{1,40}"
_LAST_WORD_PATTERN = r"[A-Za-z]{1,12}[.,!?]?"  # if only spaces are masked, a model continues with hyphens and digits
_OPEN_OBJECT_KEYWORDS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_BRANCH_KEYWORDS = ("anyOf", "oneOf", "allOf")
_GRAMMAR_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")


def describe_fields(schema: JsonSchema) -> str:
    """List the properties of `schema` for a prompt. A small model would copy the schema itself into the values."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return "any that fit"
    fields = []
    for name, subschema in properties.items():
        description = subschema.get("description") if isinstance(subschema, dict) else None
        fields.append(f"{name} ({description})" if description else name)
    return "; ".join(fields)


def forbid_additional_properties(schema: JsonSchema) -> JsonSchema:
    """Allow only the properties that `schema` lists. Otherwise a small model adds more until its token limit."""

    def close_object(subschema: JsonSchema) -> JsonSchema:
        if subschema.get("properties") and not subschema.keys() & _OPEN_OBJECT_KEYWORDS:
            return subschema | {"additionalProperties": False}
        return subschema

    return _map_subschemas(schema, close_object)


def rewrite_unsupported_keywords(schema: JsonSchema) -> JsonSchema:
    """Rewrite what pydantic emits and a grammar cannot enforce: `uniqueItems`, `propertyNames` and custom formats.

    Pass the output through `remove_duplicate_items`, which enforces `uniqueItems` after decoding.
    """

    def rewrite_subschema(subschema: JsonSchema) -> JsonSchema:
        subschema = {keyword: value for keyword, value in subschema.items() if keyword != "uniqueItems"}
        if subschema.get("format") == "uuid4":
            subschema |= {"format": "uuid", "pattern": "^.{14}4.{4}[89ab]"}
        if "format" in subschema and subschema["format"] not in _GRAMMAR_FORMATS:  # only an annotation
            del subschema["format"]
        for names in _iter_branches(subschema.get("propertyNames"), schema):
            keys = [names["const"]] if "const" in names else names.get("enum")
            if isinstance(keys, list) and "properties" not in subschema:
                del subschema["propertyNames"]
                properties = {str(key): subschema.get("additionalProperties", True) for key in keys}
                return subschema | {"properties": properties, "additionalProperties": False}
        return subschema

    return _map_subschemas(schema, rewrite_subschema)


def remove_duplicate_items(document: Any, schema: JsonSchema) -> Any:
    """Return `document` without the repeated items of each array for which `schema` sets `uniqueItems`."""

    def visit_value(value: Any, subschemas: list[Any]) -> Any:
        branches = [branch for subschema in subschemas for branch in _iter_branches(subschema, schema)]
        if isinstance(value, dict):
            return {key: visit_value(item, _get_property_schemas(branches, key)) for key, item in value.items()}
        if not isinstance(value, list):
            return value
        items = [visit_value(item, _get_item_schemas(branches, index)) for index, item in enumerate(value)]
        if any(branch.get("uniqueItems") for branch in branches):
            return list({json.dumps(item, sort_keys=True): item for item in items}.values())
        return items

    return visit_value(document, [schema])


def bound_schema(schema: JsonSchema, max_tokens: int) -> tuple[JsonSchema, int]:
    """Bound the strings and arrays of `schema`, so that a model that repeats itself ends within `max_tokens`.

    Returns:
        The bounded schema, and the maximum number of words in a string.
    """
    subschemas = _list_subschemas(schema)
    repeat_count = MAX_ARRAY_ITEMS if any(map(_is_unbounded_array, subschemas)) else 1
    token_budget = max_tokens // repeat_count - _TOKENS_PER_KEY * len(subschemas)
    string_count = max(sum(map(_is_unbounded_string, subschemas)), 1)
    max_words = min(max(token_budget // (_TOKENS_PER_WORD * string_count), 2), 100)
    pattern = f"^{_WORD_PATTERN}( {_WORD_PATTERN}){{0,{max_words - 2}}}( {_LAST_WORD_PATTERN})?$"

    def bound_subschema(subschema: JsonSchema) -> JsonSchema:
        if _is_unbounded_string(subschema):
            return subschema | {"pattern": pattern}
        if _is_unbounded_array(subschema):
            return subschema | {"maxItems": MAX_ARRAY_ITEMS}
        return subschema

    return _map_subschemas(schema, bound_subschema), max_words


def _is_unbounded_string(schema: JsonSchema) -> bool:
    constraints = schema.keys() & {"pattern", "format", "enum", "const", "minLength", "maxLength"}
    return schema.get("type") in ("string", ["string", "null"]) and not constraints


def _is_unbounded_array(schema: JsonSchema) -> bool:
    return schema.get("type") == "array" and not schema.keys() & {"minItems", "maxItems", "prefixItems"}


def _get_property_schemas(schemas: list[JsonSchema], key: str) -> list[Any]:
    return [schema.get("properties", {}).get(key, schema.get("additionalProperties")) for schema in schemas]


def _get_item_schemas(schemas: list[JsonSchema], index: int) -> list[Any]:
    return [next(iter(schema.get("prefixItems", [])[index:]), schema.get("items")) for schema in schemas]


def _iter_branches(subschema: Any, root: JsonSchema) -> Iterator[JsonSchema]:
    """Yield `subschema` and each schema that applies to the same value, through `$ref` into `root` or a combinator."""
    pending = [subschema]
    visited_ids = set()
    while pending:
        branch = pending.pop()
        if not isinstance(branch, dict) or id(branch) in visited_ids:
            continue
        visited_ids.add(id(branch))
        yield branch
        pending.append(_resolve_reference(branch.get("$ref"), root))
        for keyword in _BRANCH_KEYWORDS:
            if isinstance(branch.get(keyword), list):
                pending += branch[keyword]


def _resolve_reference(reference: Any, root: JsonSchema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _list_subschemas(schema: JsonSchema) -> list[JsonSchema]:
    subschemas = []

    def record_subschema(subschema: JsonSchema) -> JsonSchema:
        subschemas.append(subschema)
        return subschema

    _map_subschemas(schema, record_subschema)
    return subschemas


def _map_subschemas(schema: Any, transform: Callable[[JsonSchema], JsonSchema]) -> Any:
    """Return a copy of `schema` with `transform` applied to every subschema, children first."""
    if not isinstance(schema, dict):
        return schema
    children: JsonSchema = {}
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(keyword), dict):
            children[keyword] = {name: _map_subschemas(child, transform) for name, child in schema[keyword].items()}
    for keyword in ("anyOf", "prefixItems"):
        if isinstance(schema.get(keyword), list):
            children[keyword] = [_map_subschemas(child, transform) for child in schema[keyword]]
    for keyword in ("items", "additionalProperties"):
        if keyword in schema:
            children[keyword] = _map_subschemas(schema[keyword], transform)
    return transform(schema | children)
