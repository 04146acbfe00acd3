"""OpenAI's chat completions format, to and from the chat model's messages."""

import json
import time
import uuid
from typing import Annotated, Any, Literal, TypedDict

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, ToolCall, ToolMessage
from pydantic import BaseModel, Field, field_validator

_FORWARDED_FIELDS = {
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "logprobs", "top_logprobs"),
    *("response_format", "tools", "tool_choice"),
    *("rationale", "rationale_weight", "brief", "choices", "image_edge", "early_exit"),
}
# Excludes `examples`, which holds paths on the server.
_RESULT_FIELDS = (
    *("value", "confidence", "evidence", "fields", "overruled", "abstained", "route", "program", "writer"),
    *("rationale_weight", "check", "notes", "seconds"),
)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class RefusalPart(TypedDict):
    type: Literal["refusal"]


class ImageUrl(TypedDict):
    url: str


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FileData(TypedDict):
    file_data: str


class FilePart(TypedDict):
    type: Literal["file"]
    file: FileData


RequestPart = Annotated[TextPart | RefusalPart | ImagePart | FilePart, Field(discriminator="type")]


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None

    def parse_arguments(self) -> dict[str, Any]:
        """Return `arguments` as an object. Malformed text, as another model may have written it, is kept as text."""
        if not isinstance(self.arguments, str):
            return self.arguments or {}
        try:
            arguments = json.loads(self.arguments or "{}")
        except ValueError, RecursionError:
            arguments = self.arguments
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}


class RequestToolCall(BaseModel):
    id: str | None = None
    function: FunctionCall


class RequestMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[RequestPart] | str | None = None
    name: str | None = None
    tool_calls: list[RequestToolCall] | None = None
    tool_call_id: str | None = None

    def to_langchain_message(self) -> BaseMessage:
        if self.role == "assistant" and self.tool_calls:
            tool_calls = [
                ToolCall(name=call.function.name, args=call.function.parse_arguments(), id=call.id)
                for call in self.tool_calls
            ]
            return AIMessage("", tool_calls=tool_calls)
        content: Any = self.content or ""
        if self.role == "tool":
            return ToolMessage(content, tool_call_id=self.tool_call_id or "", name=self.name)
        return ChatMessage(role=self.role, content=content, name=self.name)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatCompletionRequest(BaseModel):
    """A request body. Unsupported fields are refused if they change the response's shape, and otherwise ignored."""

    messages: list[RequestMessage] = Field(min_length=1, max_length=1000)
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str | None] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    n: Literal[1] | None = None
    rationale: str | None = None
    rationale_weight: float | None = None
    brief: bool | None = None
    choices: list[str] | None = None
    image_edge: int | None = None
    early_exit: bool | None = None

    @field_validator("max_tokens", "max_completion_tokens", "seed", mode="before")
    @classmethod
    def _replace_unset_marker(cls, value: Any) -> Any:
        """Clients written for llama.cpp and Ollama send -1 for no value."""
        return None if value == -1 else value

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def to_langchain_messages(self) -> list[BaseMessage]:
        """Return `messages` for the chat model."""
        return [message.to_langchain_message() for message in self.messages]

    def get_options(self) -> dict[str, Any]:
        """Return the chat model's keyword arguments. None stands for the server's setting."""
        options = {name: getattr(self, name) for name in _FORWARDED_FIELDS}
        options["max_tokens"] = self.max_completion_tokens or self.max_tokens
        if self.seed is not None:
            options["seed"] = self.seed % 2**63
        if self.stop is not None:
            options["stop"] = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]
        if self.top_p == 0:  # only the most probable token remains
            options |= {"top_p": None, "temperature": 0.0}
        return options


class CompletionBuilder:
    """Builds one completion for `model`, whole or in chunks. The rationale is its `reasoning_content`."""

    def __init__(self, model: str) -> None:
        self._common_fields = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._is_first_chunk = True

    def create_response(self, message: AIMessage) -> dict[str, Any]:
        """Return the response body for the complete `message`."""
        content = None if message.tool_calls else message.text
        choice = _create_choice(message)
        choice["message"] = {"role": "assistant", "content": content} | _convert_message(message)
        response = self._common_fields | {"object": "chat.completion", "choices": [choice]}
        return response | {"usage": _get_usage(message)} | _get_result_fields(message)

    def create_chunks(self, chunk: AIMessage, include_usage: bool) -> list[dict[str, Any]]:
        """Return the events for `chunk`. With `include_usage`, the last chunk is followed by the token counts."""
        delta = _convert_message(chunk)
        for index, tool_call in enumerate(delta.get("tool_calls", ())):
            tool_call["index"] = index
        if self._is_first_chunk:
            delta["role"] = "assistant"
            self._is_first_chunk = False
        common_fields = self._common_fields | {"object": "chat.completion.chunk"}
        events = [common_fields | {"choices": [_create_choice(chunk) | {"delta": delta}]} | _get_result_fields(chunk)]
        if include_usage and chunk.usage_metadata:
            events.append(common_fields | {"choices": [], "usage": _get_usage(chunk)})
        return events


def create_error_body(status_code: int, message: str, code: str | None = None) -> dict[str, Any]:
    """Return OpenAI's error object for `status_code`, with `message` and the machine-readable `code`."""
    error_type = "server_error" if status_code >= 500 else _ERROR_TYPES.get(status_code, "invalid_request_error")
    return {"error": {"message": message, "type": error_type, "param": None, "code": code}}


def _create_choice(message: AIMessage) -> dict[str, Any]:
    metadata = message.response_metadata
    return {"index": 0, "finish_reason": metadata.get("finish_reason"), "logprobs": metadata.get("logprobs")}


def _convert_message(message: AIMessage) -> dict[str, Any]:
    """Return those of `content`, `reasoning_content` and `tool_calls` that `message` has."""
    tool_calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["args"], ensure_ascii=False)},
        }
        for call in message.tool_calls
    ]
    reasoning = message.additional_kwargs.get("reasoning_content")
    fields = {"content": message.text, "reasoning_content": reasoning, "tool_calls": tool_calls}
    return {name: value for name, value in fields.items() if value}


def _get_result_fields(message: AIMessage) -> dict[str, Any]:
    metadata = message.response_metadata
    return {"counterlens": {name: metadata.get(name) for name in _RESULT_FIELDS}} if "finish_reason" in metadata else {}


def _get_usage(message: AIMessage) -> dict[str, Any]:
    usage: Any = message.usage_metadata
    return {
        "prompt_tokens": usage["input_tokens"],
        "completion_tokens": usage["output_tokens"],
        "total_tokens": usage["total_tokens"],
        "completion_tokens_details": {"reasoning_tokens": usage["output_token_details"]["reasoning"]},
    }
