"""The schemas that structured output is decoded with."""

import re
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from pydantic import UUID4, BaseModel, SecretStr, create_model

from counterlens.decoders.json_schemas import (
    bound_schema,
    describe_fields,
    forbid_additional_properties,
    remove_duplicate_items,
    rewrite_unsupported_keywords,
)


class Item(BaseModel):
    name: str
    note: str | None


class Inventory(BaseModel):
    parts: list[Item]
    counts: dict[str, int]


def test_additional_properties_are_forbidden_only_where_properties_are_listed():
    schema = forbid_additional_properties(Inventory.model_json_schema())
    assert schema["additionalProperties"] is False and schema["$defs"]["Item"]["additionalProperties"] is False
    assert schema["properties"]["counts"]["additionalProperties"] == {"type": "integer"}
    assert forbid_additional_properties({"type": "object"}) == {"type": "object"}


@given(st.integers(1, 10_000))
def test_bound_schema_bounds_every_string_and_array(max_tokens):
    schema, max_words = bound_schema(Inventory.model_json_schema(), max_tokens)
    item_properties = schema["$defs"]["Item"]["properties"]
    assert schema["properties"]["parts"]["maxItems"] == 3
    for string_schema in (item_properties["name"], item_properties["note"]["anyOf"][0]):
        assert re.match(string_schema["pattern"], "$1,000.50, " * (max_words - 1) + "cat.")
        assert not re.match(string_schema["pattern"], " ".join(["cat"] * (max_words + 1)))
        assert not re.match(string_schema["pattern"], "cat " * (max_words - 1) + "cat,cat")


def test_bound_schema_keeps_existing_constraints():
    properties = {"a": {"type": "string", "maxLength": 900}, "b": {"type": "array", "minItems": 9}}
    schema = {"type": "object", "properties": properties}
    assert bound_schema(schema, 50)[0] == schema


def test_describe_fields_lists_names_and_descriptions():
    assert (
        describe_fields({"properties": {"drink": {"description": "in the cup"}, "hot": True}})
        == "drink (in the cup); hot"
    )


@pytest.mark.parametrize(
    "annotation",
    [
        *(set[str], frozenset[int] | None, list[set[int]], dict[str, set[int]], tuple[int, set[int]]),
        *(Path, bytes, SecretStr, UUID4, dict[Literal["a", "b"], int]),
    ],
    ids=str,
)
def test_rewritten_pydantic_schema_compiles_to_a_grammar(annotation):
    schema = create_model("Document", value=(annotation, ...)).model_json_schema()
    assert LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
    assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(rewrite_unsupported_keywords(schema)))


def test_properties_named_like_keywords_are_kept():
    schema = {"type": "object", "properties": {"format": {"type": "string"}, "uniqueItems": {"type": "boolean"}}}
    assert rewrite_unsupported_keywords(schema) == schema


class Node(BaseModel):
    tags: set[int] | None
    counts: list[int]
    pair: tuple[int, set[int]]
    children: list[Node]


@given(st.lists(st.integers(0, 3)))
def test_duplicates_are_removed_only_from_sets(numbers):
    def create_document(items):
        leaf = {"tags": items, "counts": numbers, "pair": [0, items], "children": []}
        return leaf | {"children": [leaf]}

    expected = create_document(list(dict.fromkeys(numbers)))
    assert remove_duplicate_items(create_document(numbers), Node.model_json_schema()) == expected
