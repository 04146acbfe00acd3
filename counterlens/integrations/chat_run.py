"""One call of the chat model: a tool call, structured output or a text answer, each made by runs of the graph."""

import json
import uuid
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.runtime import RunControl

from counterlens.batch.extraction.fields import FieldResult, extract_fields
from counterlens.decoders.json_schemas import (
    MAX_ARRAY_ITEMS,
    JsonSchema,
    bound_schema,
    remove_duplicate_items,
    rewrite_unsupported_keywords,
)
from counterlens.errors import InputError
from counterlens.graph.compiled import CounterlensGraph
from counterlens.graph.graph_cache import GraphCache
from counterlens.integrations.logprobs import create_logprobs
from counterlens.integrations.messages import Conversation
from counterlens.integrations.streaming import ChunkConverter
from counterlens.integrations.tool_calling import MAX_CALLS_PER_TOOL, ToolConfig, ToolDefinition, ToolSelector

GraphResult = dict[str, Any]
ResultStream = Generator[ChatGenerationChunk, None, GraphResult]  # yields chunks, and returns the result


@dataclass(frozen=True)
class ChatRequest:
    """The arguments of one call.

    Attributes:
        conversation: The messages.
        graph_overrides: The settings that select another graph, such as `method`.
        input_fields: The graph's `rationale` and `choices` inputs, if given.
        options: The graph's per-call options.
        schema: The JSON Schema that the answer follows.
        tool_config: The tools that the response may call.
        logprobs: Report the log-probability of each token of the answer.
    """

    conversation: Conversation
    graph_overrides: dict[str, Any] = field(default_factory=dict)
    input_fields: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    schema: JsonSchema | None = None
    tool_config: ToolConfig = field(default_factory=ToolConfig)
    logprobs: bool = False


class ChatRun:
    """Answers `request` with the graphs of `graph_cache`. Draining `control` cancels it from any thread."""

    def __init__(self, graph_cache: GraphCache, request: ChatRequest, control: RunControl) -> None:
        self._graph_cache = graph_cache
        self._request = request
        self._control = control
        self._graph = graph_cache.get_graph(**request.graph_overrides)
        self._context = self._graph.context
        self._converter = ChunkConverter()

    def stream(self) -> Generator[ChatGenerationChunk]:
        """Yield the response's chunks."""
        metadata: dict[str, Any] = {"model_name": self._context.model_name}
        tool_call = yield from self._generate_tool_call()
        if tool_call:
            tool, result = tool_call
            chunk = tool_call_chunk(name=tool.name, args=result["answer"], id=f"call_{uuid.uuid4().hex[:24]}", index=0)
            metadata |= {"finish_reason": "tool_calls", "value": None}
            yield from self._converter.finish_response(result | {"answer": ""}, metadata, tool_call_chunks=[chunk])
            return
        result = yield from self._generate_answer()
        if "fields" in result:
            metadata["fields"] = result["fields"]
        start = result.get("prefix_length", 0)
        if self._request.logprobs:
            confidence = None if result.get("abstained") else result["confidence"]
            top_count = self._request.options.get("top_logprobs", 0)
            tokens = self._converter.tokens
            metadata["logprobs"] = create_logprobs(result["answer"], tokens, confidence, start, top_count)
        yield from self._converter.finish_response(result | {"answer": result["answer"][start:]}, metadata)

    def _generate_answer(self) -> ResultStream:
        request = self._request
        conversation = request.conversation
        graph_input = conversation.to_graph_input(self._context.prompts) | request.input_fields
        graph_input["options"] = request.options
        # Tool results take the role of a rationale, and the planner would parse them as part of the question.
        has_tool_results = bool(conversation.question.tool_results) and "rationale" not in request.input_fields
        graph = self._get_direct_graph() if has_tool_results else self._graph
        if request.schema is not None:
            if graph.context.method.uses_glance and self._can_extract_fields(request.schema):
                return self._extract_fields(graph_input, request.schema)
            return (yield from self._generate_json(graph, graph_input, request.schema))
        if conversation.answer_prefix:
            result = yield from self._continue_answer(graph, graph_input)
            if result["answer"][result["prefix_length"] :].strip():
                return result
            graph_input = _reuse_rationale(graph_input, result)  # the prefix was complete, so answer again
        return (yield from self._run_graph(graph, graph_input, stream_answer=True))

    def _continue_answer(self, graph: CounterlensGraph, graph_input: dict[str, Any]) -> ResultStream:
        """Continue the trailing assistant message. The result's `prefix_length` is the part that the caller has."""
        prefix = self._request.conversation.answer_prefix.lstrip()
        options = graph_input["options"] | {"answer_prefix": prefix.rstrip()}  # a token holds its leading space
        result = yield from self._run_graph(graph, graph_input | {"options": options})
        repeated_prefix = next(text for text in (prefix, prefix.rstrip(), "") if result["answer"].startswith(text))
        return result | {"prefix_length": len(repeated_prefix)}

    def _can_extract_fields(self, schema: JsonSchema) -> bool:
        request = self._request
        return bool(schema.get("properties")) and request.conversation.has_images and not request.input_fields

    def _extract_fields(self, graph_input: dict[str, Any], schema: JsonSchema) -> GraphResult:
        """Answer each field of `schema` as its own question."""
        question = self._request.conversation.question
        history = graph_input["history"]
        if "parts" in graph_input:  # the message's text labels its images, so it precedes each field's question
            history = [*history, question.to_graph_turn(self._context.prompts)]
        extraction = extract_fields(
            self._graph.bind(control=self._control),
            rewrite_unsupported_keywords(schema),
            graph_input["images"],
            instruction=question.text,
            history=history,
            options=_remove_stop(graph_input["options"]),
            allow_missing=False,
        )
        value = remove_duplicate_items(extraction.value, schema)
        return _convert_field(extraction) | {
            "answer": json.dumps(value, ensure_ascii=False),
            "value": value,
            "route": "fields",
            "abstained": False,
            "rationale": extraction.rationale,
            "prompt_tokens": extraction.prompt_tokens,
            "answer_tokens": extraction.answer_tokens,
            "cut_off": extraction.cut_off,
            "notes": extraction.notes,
            "tool_errors": extraction.tool_errors,
        }

    def _generate_json(self, graph: CounterlensGraph, graph_input: dict[str, Any], schema: JsonSchema) -> ResultStream:
        """Decode one document under `schema`. If it reaches the token limit, retry once with a bounded schema."""
        grammar_schema = rewrite_unsupported_keywords(schema)
        options = _remove_stop(graph_input["options"])
        result = yield from self._run_graph(graph, graph_input | {"options": options | {"json_schema": grammar_schema}})
        if result["cut_off"] and result["answer_tokens"] and not self._context.answers_remotely:
            bounded_schema, max_words = bound_schema(grammar_schema, result["answer_tokens"])
            if bounded_schema != grammar_schema:
                retry_input = graph_input | {"options": options | {"json_schema": bounded_schema}}
                retry = yield from self._run_graph(graph, _reuse_rationale(retry_input, result))
                note = f"it was written again, with at most {max_words} words a text and {MAX_ARRAY_ITEMS} items a list"
                result = result | {"notes": [*result["notes"], note]}
                result |= {name: retry[name] for name in ("answer", "confidence", "cut_off", "answer_tokens")}
        try:
            document = json.loads(result["answer"])
        except json.JSONDecodeError:  # truncated, an abstention, or from a remote model that ignores the schema
            return result | {"value": None}
        value = remove_duplicate_items(document, schema)
        answer = result["answer"] if value == document else json.dumps(value, ensure_ascii=False)
        return result | {"answer": answer, "value": value}

    def _generate_tool_call(self) -> Generator[ChatGenerationChunk, None, tuple[ToolDefinition, GraphResult] | None]:
        """Return the tool to call with the result that holds its arguments, or None if the model answers instead.

        A call that already has a result is repeated only if a call is required and no other is possible.
        """
        config = self._request.tool_config
        conversation = self._request.conversation
        if not config.tools or (conversation.answer_prefix and not config.is_required):
            return None
        selector = ToolSelector(self._context.get_model(), self._context.prompts, conversation)
        previous_calls = [(result.name, result.arguments) for result in conversation.question.tool_results]
        call_counts = Counter(name for name, _ in previous_calls)
        tools = [tool for tool in config.tools if call_counts[tool.name] < MAX_CALLS_PER_TOOL]
        if config.is_required and not tools:
            tools = list(config.tools)
        while tool := selector.select_tool(tools, config.is_required):
            result = yield from self._generate_arguments(tool)
            tools.remove(tool)
            if (tool.name, result["value"]) not in previous_calls or (config.is_required and not tools):
                return tool, result
        return None

    def _generate_arguments(self, tool: ToolDefinition) -> ResultStream:
        prompts = self._context.prompts
        conversation = self._request.conversation
        instruction = prompts.fill("tool-arguments", name=tool.name, description=tool.description)
        question = replace(conversation.question, parts=[*conversation.question.parts, instruction])
        graph_input = replace(conversation, question=question).to_graph_input(prompts)
        graph_input["options"] = self._request.options
        result = yield from self._generate_json(self._get_direct_graph(), graph_input, tool.parameters)
        if not isinstance(result["value"], dict):
            cause = "were cut off; raise max_tokens" if result["cut_off"] else "are not a JSON object"
            raise InputError(f"the arguments for the tool {tool.name} {cause}")
        return result

    def _get_direct_graph(self) -> CounterlensGraph:
        overrides = {"method": "direct", "abstain_below": 0.0}
        return self._graph_cache.get_graph(**self._request.graph_overrides | overrides)

    def _run_graph(
        self, graph: CounterlensGraph, graph_input: dict[str, Any], stream_answer: bool = False
    ) -> ResultStream:
        self._converter.tokens = []
        events: Any = graph.stream(graph_input, stream_mode=["custom", "values"], control=self._control)
        with closing(events):
            for mode, event in events:
                yield from self._converter.convert_event(mode, event, stream_answer)
        return self._converter.state


def _remove_stop(options: dict[str, Any]) -> dict[str, Any]:
    """A stop string inside a JSON document would truncate it."""
    return options | {"stop": []}


def _reuse_rationale(graph_input: dict[str, Any], result: GraphResult) -> dict[str, Any]:
    """Return `graph_input` with the rationale and the weight of `result`, so that a second run generates none."""
    if not result["rationale"]:
        return graph_input
    options = graph_input["options"] | {"rationale_weight": result["rationale_weight"]}
    return graph_input | {"rationale": result["rationale"], "options": options}


def _convert_field(result: FieldResult) -> dict[str, Any]:
    field_json = {"value": result.value, "confidence": result.confidence, "evidence": result.evidence}
    if result.fields:
        field_json["fields"] = {name: _convert_field(child) for name, child in result.fields.items()}
    return field_json
