"""Tool calling for a model that was not trained for it: the next action is a multiple-choice question."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from string import ascii_uppercase
from typing import Any

from scipy.special import softmax

from counterlens.agents.prompts import PromptTemplates
from counterlens.decoders.base import LocalModel, TextGenerator
from counterlens.decoders.json_schemas import JsonSchema, forbid_additional_properties
from counterlens.decoders.messages import Prompt, create_user_prompt
from counterlens.decoders.types import SamplingParams
from counterlens.errors import InputError
from counterlens.integrations.messages import Conversation

MAX_TOOLS = 128
MAX_CALLS_PER_TOOL = 10  # for one question, so that an agent loop ends
MIN_CALL_PROBABILITY = 0.6  # if a call is optional; a small model spreads its probability when no tool fits

_MAX_TOOLS_PER_PROMPT = len(ascii_uppercase) - 1
_MAX_SUMMARY_LENGTH = 200  # characters of a description or a result in the multiple-choice prompt
_MAX_REQUEST_LENGTH = 2000


@dataclass(frozen=True)
class ToolDefinition:
    """A function that the model may call. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str
    parameters: JsonSchema


@dataclass(frozen=True)
class ToolConfig:
    """The `tools` that one response may call. With `is_required`, it must call one."""

    tools: tuple[ToolDefinition, ...] = ()
    is_required: bool = False


def parse_tool_config(tools: Sequence[dict[str, Any]] | None, tool_choice: Any) -> ToolConfig:
    """Return the configuration for `tools` in OpenAI's format and `tool_choice` in OpenAI's or LangChain's.

    A provider's built-in tools, such as web search, are never called.
    """
    if len(tools or ()) > MAX_TOOLS:
        raise InputError(f"tools has {len(tools or ())} items; the limit is {MAX_TOOLS}")
    definitions = tuple(_parse_tool(tool) for tool in tools or () if tool.get("type", "function") == "function")
    match tool_choice:
        case None | False | "auto" | {"type": "auto"}:
            return ToolConfig(definitions)
        case "none" | {"type": "none"}:
            return ToolConfig()
        case True | "any" | "required" | {"type": "any"}:
            if not definitions:
                raise InputError("tool_choice requires a tool call, but tools has no function")
            return ToolConfig(definitions, is_required=True)
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            named_tools = tuple(tool for tool in definitions if tool.name == name)
            if not named_tools:
                raise InputError(f"tool_choice names {name[:100]}, which is not in tools")
            return ToolConfig(named_tools, is_required=True)
    raise InputError("tool_choice must be auto, none, required, or the name of a function in tools")


@dataclass(frozen=True)
class ToolSelector:
    """Selects the next tool for `conversation`. It reads the last exchange and the tool results, not the images."""

    model: TextGenerator
    prompts: PromptTemplates
    conversation: Conversation

    def select_tool(self, tools: Sequence[ToolDefinition], is_required: bool) -> ToolDefinition | None:
        """Return the one of `tools` to call, or None to answer the user. With `is_required`, it is never None."""
        if len(tools) > _MAX_TOOLS_PER_PROMPT:
            groups = batched(tools, _MAX_TOOLS_PER_PROMPT, strict=False)
            tools = [tool for group in groups if (tool := self.select_tool(group, is_required))]
        if not tools:
            return None
        if is_required and len(tools) == 1:
            return tools[0]
        options = [f"{tool.name}: {_summarize(tool.description)}" for tool in tools]
        if not is_required:
            options.append(self._describe_direct_answer())
        index, probability = self._select_option(options)
        if is_required or (index < len(tools) and probability >= MIN_CALL_PROBABILITY):
            return tools[index]
        return None

    def _describe_direct_answer(self) -> str:
        results = self.conversation.question.tool_results
        if results:
            return self.prompts.fill("tool-none-result", result=_summarize(results[-1].text))
        return self.prompts.fill("tool-none-image" if self.conversation.has_images else "tool-none-text")

    def _select_option(self, options: list[str]) -> tuple[int, float]:
        """Return the index of the best of `options`, and its probability. A remote model's is 1."""
        letters = list(ascii_uppercase[: len(options)])
        if not isinstance(self.model, LocalModel):
            return self._generate_option_index(options, letters), 1.0
        # A small model prefers some letters, so the options are scored in both orders.
        candidates = [self.prompts.fill("tool-letter", letter=letter) for letter in letters]
        requests = [(self._build_prompt(order), candidates) for order in (options, options[::-1])]
        forward, backward = softmax(self.model.score_candidates(requests), axis=1)
        probabilities = (forward + backward[::-1]) / 2
        return int(probabilities.argmax()), float(probabilities.max())

    def _generate_option_index(self, options: list[str], letters: list[str]) -> int:
        """A reply that names no letter selects the last option."""
        properties = {"letter": {"type": "string", "enum": letters}}
        schema = forbid_additional_properties({"type": "object", "properties": properties, "required": ["letter"]})
        text = self.model.generate(self._build_prompt(options), SamplingParams(schema=schema)).text
        return next((index for index, letter in enumerate(letters) if json.dumps(letter) in text), len(letters) - 1)

    def _build_prompt(self, options: list[str]) -> Prompt:
        question = self.conversation.question
        earlier_turns = [turn for turn in self.conversation.history if turn.role != "system"][-2:]
        context = "".join(
            self.prompts.fill("tool-history", role=turn.role, text=_summarize(turn.text)) for turn in earlier_turns
        )
        results = "".join(
            self.prompts.fill("tool-done", name=result.name, result=_summarize(result.text))
            for result in question.tool_results
        )
        text = self.prompts.fill(
            "tool-selection",
            history=context,
            request=question.text[-_MAX_REQUEST_LENGTH:],
            results=results,
            options="\n".join(f"{ascii_uppercase[index]}. {option}" for index, option in enumerate(options)),
        )
        return create_user_prompt(text)


def _parse_tool(tool: dict[str, Any]) -> ToolDefinition:
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError('each item of tools must be {"type": "function", "function": {"name": ...}}')
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InputError(f"the parameters of the tool {function['name'][:100]} must be a JSON Schema")
    if not parameters.get("properties") and parameters.keys() <= {"type", "properties", "required", "title"}:
        parameters = {"additionalProperties": False}  # it takes no arguments
    parameters = forbid_additional_properties(parameters | {"type": "object"})
    return ToolDefinition(function["name"], str(function.get("description") or ""), parameters)


def _summarize(text: str) -> str:
    return " ".join(text[:_MAX_SUMMARY_LENGTH].split())
