"""Structured output: conversion of a user's schema to JSON Schema, and parsing of the model's output."""

import json
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import PydanticOutputParser
from langchain_core.utils.function_calling import convert_to_json_schema
from langchain_core.utils.json import parse_json_markdown
from langchain_core.utils.pydantic import is_basemodel_subclass

from counterlens.decoders.json_schemas import JsonSchema, forbid_additional_properties
from counterlens.errors import InputError

ANY_OBJECT_SCHEMA = {"type": "object"}


def convert_output_schema(schema: Any) -> JsonSchema:
    """Return the JSON Schema of `schema`: a pydantic class, a TypedDict, a JSON Schema or a function definition."""
    if schema is None:
        return ANY_OBJECT_SCHEMA
    is_json_schema = isinstance(schema, dict) and not schema.keys() & {"function", "parameters", "input_schema"}
    return forbid_additional_properties(schema if is_json_schema else convert_to_json_schema(schema))


def convert_response_format(response_format: Any) -> JsonSchema | None:
    """Return the JSON Schema that OpenAI's `response_format` requests, or None for plain text.

    As in `ChatOpenAI`, `response_format` may also be a pydantic class or a TypedDict.
    """
    match response_format:
        case None | {"type": "text"}:
            return None
        case type():
            return convert_output_schema(response_format)
        case {"type": "json_object"}:
            return ANY_OBJECT_SCHEMA
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return forbid_additional_properties(schema)
    raise InputError("response_format must be of type text, json_object, or json_schema with a schema")


def parse_structured_output(schema: Any, message: AIMessage) -> Any:
    """Parse the JSON in `message`, into an instance if `schema` is a pydantic class.

    Truncated JSON raises `OutputParserException`, because a repair would turn "dog" into "do".
    """
    if message.response_metadata.get("finish_reason") == "length":
        raise OutputParserException("the JSON was cut off; raise max_tokens", llm_output=message.text)
    if isinstance(schema, type) and is_basemodel_subclass(schema):
        return PydanticOutputParser(pydantic_object=schema).parse(message.text)
    try:
        return parse_json_markdown(message.text, parser=json.loads)
    except json.JSONDecodeError as error:
        raise OutputParserException(f"the reply is not JSON: {error}", llm_output=message.text) from error
