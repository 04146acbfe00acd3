from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Literal

import pytest
from langchain_core.runnables import RunnableLambda
from pydantic import BaseModel, Field

from counterlens.batch.extraction.fields import aextract_fields, extract_fields
from counterlens.batch.extraction.schema import parse_field_options, parse_schema
from counterlens.errors import InputError


class Payment(Enum):
    CASH = "cash"
    CARD = "credit_card"


class LineItem(BaseModel):
    name: str
    price: Decimal


class Receipt(BaseModel):
    shop: str = Field(description="Which shop is it?")
    day: date = Field(description="The date of the purchase")
    total: float
    payment: Payment
    is_signed: bool
    loyalty_number: str | None = None
    items: list[LineItem]
    kind: Literal["receipt"]


class TreeNode(BaseModel):
    children: list[TreeNode]


RECEIPT_VALUES = {
    "Which shop is it?": "007 Mart",
    "What is the date of the purchase?": "31/01/24",
    "What is the total?": "RM 1,234.50",
    "What is the payment?": "credit card",
    "Is it signed?": False,
    "What is the loyalty number?": None,
    "What are the items?": "Tea, Bun.",
    'What is the price for "Tea"?': 2.5,
    'What is the price for "Bun"?': "1,20",
}


def create_graph(values, requests=None, json_answers=None):
    """A graph that decides `values` by question, or `json_answers` for a constrained request."""

    def answer(request):
        if requests is not None:
            requests.append(request)
        is_constrained = json_answers and "json_schema" in request["options"]
        value = (json_answers if is_constrained else values)[request["question"].partition(" Give")[0]]
        confidence = 0.4 if "Bun" in request["question"] else 0.9
        evidence = [{"step": request["question"]}]
        return {
            "value": value,
            "answer": str(value),
            "confidence": confidence,
            "evidence": evidence,
            "answer_tokens": 1,
            "cut_off": "<cut off>" in str(value),
        }

    return RunnableLambda(answer)


def extract_property(schema, value, **options):
    root = {"properties": {"x": schema | {"description": "X?"}}, "required": ["x"]}
    return extract_fields(create_graph({"X?": value}, **options), root, ["a.png"], allow_missing=not options)


async def test_each_field_is_one_question_with_its_own_confidence_and_evidence():
    requests = []
    result = extract_fields(create_graph(RECEIPT_VALUES, requests), Receipt.model_json_schema(), ["a.png"])
    assert Receipt(**result.value) == Receipt(
        shop="007 Mart",
        day=date(2024, 1, 31),
        total=1234.5,
        payment=Payment.CARD,
        is_signed=False,
        items=[LineItem(name="Tea", price="2.5"), LineItem(name="Bun", price="1.2")],
        kind="receipt",
    )
    assert sorted(request["question"].partition(" Give")[0] for request in requests) == sorted(RECEIPT_VALUES)
    assert [request["choices"] for request in requests if "choices" in request] == [["cash", "credit card"]]
    assert (result.fields["total"].confidence, result.fields["items"].confidence) == (0.9, 0.4)
    assert (result.fields["total"].evidence, result.answer_tokens) == ([{"step": "What is the total?"}], 9)
    assert await aextract_fields(create_graph(RECEIPT_VALUES), Receipt.model_json_schema(), ["a.png"]) == result


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"type": "integer"}, "There are three.", 3),
        ({"type": ["integer", "null"]}, 0, 0),
        ({"type": "boolean"}, "Yes, it is.", True),
        ({"type": "string"}, "N/A", None),
        ({"enum": ["none", "some"]}, "none", "none"),
        ({"enum": [1, 2]}, 2, 2),
        ({"type": "string", "format": "time"}, "at 2:05 PM", "14:05:00"),
        ({"type": "string", "format": "date-time"}, "5 Jan 2024 09:30", "2024-01-05T09:30:00"),
        ({"type": "array", "items": {"type": "number"}}, "$1,000.50, 2", [1000.5, 2]),
        ({"type": "array", "items": {"enum": ["a", "b"]}}, "B, c, b", ["b"]),
        ({"type": "array"}, "tea, tea, and a bun.", ["tea", "tea", "a bun"]),
        ({"type": "array"}, "Items:\n1. Tea, large\n2. Bun", ["Tea, large", "Bun"]),
        ({"type": "array", "maxItems": 1}, "tea; bun", ["tea"]),
        ({"type": "array"}, "tea, tea, tea, do<cut off>", ["tea"]),
        ({"type": "array"}, "None.", []),
    ],
)
def test_an_answer_is_parsed_by_the_fields_type(schema, value, expected):
    assert extract_property(schema, value).value == {"x": expected}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "number"}, "a receipt"),
        ({"type": "number"}, "3 or 4"),
        ({"type": "integer"}, 2.5),
        ({"type": "integer", "minimum": 1}, 0),
        ({"type": "string", "pattern": "^(a+)+$"}, "a" * 50 + "b"),
        ({"type": "string", "format": "date"}, "March 2024"),
    ],
)
def test_an_answer_of_the_wrong_type_gives_an_empty_field_with_no_confidence(schema, value):
    result = extract_property(schema, value).fields["x"]
    assert (result.value, result.confidence) == (None, 0)
    assert str(value) in result.notes[0]


def test_only_a_request_for_prose_is_not_brief():
    requests = []
    schema = {"properties": parse_field_options(["color", "caption"])}
    extract_fields(create_graph({"What is the color?": "red", "What is the caption?": "A ball."}, requests), schema, [])
    assert {request["question"]: request["options"]["brief"] for request in requests} == {
        "What is the color?": True,
        "What is the caption?": False,
    }


def test_an_ambiguous_date_halves_the_confidence():
    result = extract_property({"type": "string", "format": "date"}, "01/02/2024").fields["x"]
    assert (result.value, result.confidence, len(result.notes)) == ("2024-02-01", 0.45, 1)


@pytest.mark.parametrize(("type_name", "expected"), [("integer", 0), (["integer", "null"], None)])
def test_without_allow_missing_only_a_nullable_field_is_null(type_name, expected):
    assert extract_property({"type": type_name}, None, json_answers={"X?": '{"x": 0}'}).value == {"x": expected}


@pytest.mark.parametrize(
    "schema", [TreeNode.model_json_schema(), {"properties": {"children": {"items": {"$ref": "#"}}}}]
)
def test_a_recursive_part_is_one_constrained_generation_whose_references_resolve(schema):
    requests = []
    graph = create_graph({"What are the children?": '{"children": [{"children": []}]}'}, requests)
    assert extract_fields(graph, schema, ["a.png"]).value == {"children": [{"children": []}]}
    sent_schema = requests[0]["options"]["json_schema"]
    definition_name = sent_schema["properties"]["children"]["items"]["$ref"].removeprefix("#/$defs/")
    assert "children" in sent_schema["$defs"][definition_name]["properties"]


@pytest.mark.parametrize(
    ("option", "expected_question"),
    [
        ("people_count:integer", "How many people are there?"),
        ("n:int=Number of chairs", "How many chairs are there?"),
        ("hasHelmet:bool", "Is there any helmet?"),
        ("open:boolean=Whether the door is open.", "Is the door open?"),
        ("vat:number=VAT amount. Ignore the tip.", "What is the VAT amount? Ignore the tip"),
        ("caption=Describe it: x=y", "Describe it: x=y"),
        ("size:small|large", "What is the size?"),
        ("answer:integer", "How many cats?"),
    ],
)
def test_a_question_is_formed_from_the_description_or_the_name(option, expected_question):
    root = parse_schema({"properties": parse_field_options([option])}, instruction="How many cats?")
    assert root.children[0].question == expected_question


@pytest.mark.parametrize(
    ("schema", "expected_message"),
    [
        ({"properties": {"x": {"type": "date"}}}, '"format": "date"'),
        ({"properties": {"x": {"$ref": "other.json"}}}, "is outside it"),
        ({"properties": {"x": {"$ref": "#/$defs/gone"}}}, "not a valid JSON Schema"),
        ({"properties": {f"x{index}": {} for index in range(300)}}, "more than 256 fields"),
    ],
)
def test_an_unusable_schema_is_refused_with_the_cause(schema, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_schema(schema)
