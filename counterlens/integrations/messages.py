"""Converts LangChain messages to the graph's input."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, ToolCall
from PIL import Image

from counterlens.agents.prompts import PromptTemplates
from counterlens.decoders.messages import ContentPart
from counterlens.errors import InputError
from counterlens.graph.inputs import check_image_count
from counterlens.images.loading import ImageInput, ImageSource
from counterlens.images.sources import ImageResolver, decode_base64

ContentBlock = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "ai": "assistant",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_BLOCK_TYPES = ("text", "text-plain", "input_text", "output_text")
_IGNORED_BLOCK_TYPES = (
    *("reasoning", "thinking", "redacted_thinking", "refusal"),
    *("tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use"),
)
_IMAGE_SOURCE_KEYS = ("base64", "data", "file_data", "url", "path", "image")


@dataclass(frozen=True)
class ToolResult:
    """What the tool `name` returned, as text and images, for a call with `arguments`."""

    name: str
    arguments: dict[str, Any]
    parts: list[ContentPart]

    @property
    def text(self) -> str:
        return _join_text(self.parts)


@dataclass
class ChatTurn:
    """One message. A user's turn also holds the results of the tool calls that were made to answer it."""

    role: Literal["system", "user", "assistant"]
    parts: list[ContentPart]
    tool_results: list[ToolResult] = field(default_factory=list)

    @property
    def text(self) -> str:
        return _join_text(self.parts)

    def render_parts(self, prompts: PromptTemplates) -> list[ContentPart]:
        """Return the text and images in the order that the model sees them: the tool results, then the message.

        The order is the sender's, except that images precede a single run of text, as in the model's training data.
        """
        parts: list[ContentPart] = []
        for result in self.tool_results:
            arguments = json.dumps(result.arguments, ensure_ascii=False)
            parts.append(prompts.fill("tool-result", name=result.name, arguments=arguments, result=result.text))
            parts += _get_images(result.parts)
        parts += self.parts
        runs = [list(run) for _, run in groupby(parts, key=lambda part: isinstance(part, str))]
        if len(runs) == 2 and isinstance(parts[0], str):
            runs.reverse()
        return [part for run in runs for part in ([_join_text(run)] if isinstance(run[0], str) else run)]

    def to_graph_turn(self, prompts: PromptTemplates) -> dict[str, Any]:
        """Return this turn as an item of the graph's `history`."""
        parts = self.render_parts(prompts)
        turn: dict[str, Any] = {"role": self.role, "text": _join_text(parts), "images": _get_images(parts)}
        if len(parts) > 1 and any(isinstance(part, str) for part in parts[:-1]):
            image_indices = iter(range(len(parts)))
            turn["parts"] = [part if isinstance(part, str) else next(image_indices) for part in parts]
        return turn


@dataclass(frozen=True)
class Conversation:
    """The messages of one call.

    Attributes:
        history: The turns before the question.
        question: The user's last turn.
        answer_prefix: The text of a trailing assistant message, which the answer continues.
    """

    history: list[ChatTurn]
    question: ChatTurn
    answer_prefix: str = ""

    @property
    def has_images(self) -> bool:
        return any(_get_images(turn.parts) for turn in [*self.history, self.question])

    def to_graph_input(self, prompts: PromptTemplates) -> dict[str, Any]:
        """Return the graph's input. An image with no text is described."""
        turn = self.question.to_graph_turn(prompts)
        del turn["role"]
        question = turn.pop("text").strip()
        if not question and turn["images"]:
            question = prompts.fill("describe")
        return turn | {"question": question, "history": [turn.to_graph_turn(prompts) for turn in self.history]}


def image_block(source: ImageSource) -> ContentBlock:
    """Return LangChain's standard block for `source`: the path or bytes of an image or a PDF, or a PIL image."""
    image = ImageInput.read(source)
    image.validate()
    block_type = "image" if image.mime_type.startswith("image/") else "file"
    return {"type": block_type, "base64": base64.b64encode(image.data).decode(), "mime_type": image.mime_type}


def parse_turns(messages: Sequence[BaseMessage], resolver: ImageResolver) -> list[ChatTurn]:
    """Return the turns of `messages`. `resolver` reads the paths and URLs that their blocks name."""
    contents = [_get_content_blocks(message) for message in messages]
    check_image_count(sum(_is_image_block(block) for blocks in contents for block in blocks))
    turns: list[ChatTurn] = []
    tool_calls: dict[str | None, ToolCall] = {}
    for message, blocks in zip(messages, contents, strict=True):
        role: Any = _ROLES.get(getattr(message, "role", message.type.removesuffix("MessageChunk").lower()), "user")
        parts = _read_parts(blocks, resolver)
        if role == "tool":
            tool_call = tool_calls.get(getattr(message, "tool_call_id", None))
            name = tool_call["name"] if tool_call else message.name or "tool"
            result = ToolResult(name, tool_call["args"] if tool_call else {}, parts)
            turns[_find_last_user_turn(turns)].tool_results.append(result)
        elif isinstance(message, AIMessage) and message.tool_calls:  # each call is shown with its result
            tool_calls |= {tool_call["id"]: tool_call for tool_call in message.tool_calls}
        elif parts or role == "user":
            turns.append(ChatTurn(role, parts))
    return turns


def parse_conversation(messages: Sequence[BaseMessage], resolver: ImageResolver) -> Conversation:
    """Split `messages` at the user's last message. `resolver` reads the paths and URLs that their blocks name."""
    turns = parse_turns(messages, resolver)
    question_index = _find_last_user_turn(turns)
    trailing_turns = turns[question_index + 1 :]
    history = turns[:question_index] + [turn for turn in trailing_turns if turn.role == "system"]
    answer_prefix = "\n".join(turn.text for turn in trailing_turns if turn.role == "assistant")
    return Conversation(history, turns[question_index], answer_prefix)


def _find_last_user_turn(turns: list[ChatTurn]) -> int:
    for index in reversed(range(len(turns))):
        if turns[index].role == "user":
            return index
    raise InputError("the messages have no user message to answer")


def _join_text(parts: Sequence[ContentPart]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _get_images(parts: Sequence[ContentPart]) -> list[ContentPart]:
    return [part for part in parts if not isinstance(part, str)]


def _read_parts(blocks: list[ContentBlock], resolver: ImageResolver) -> list[ContentPart]:
    parts: list[ContentPart] = []
    for block in blocks:
        block_type = block.get("type")
        if _is_image_block(block):
            parts.append(ImageInput.read(_read_image_block(block, resolver)))
        elif block_type in _TEXT_BLOCK_TYPES and isinstance(block.get("text"), str):
            if block["text"].strip():
                parts.append(block["text"])
        elif block_type not in _IGNORED_BLOCK_TYPES:
            raise InputError(
                f"a content block of type {str(block_type)[:40]} cannot be read; send text, images or PDF files"
            )
    return parts


def _get_content_blocks(message: BaseMessage) -> list[ContentBlock]:
    try:
        return [_unwrap_block(block) for block in message.content_blocks]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError("a content block is malformed; send text, images or PDF files") from error


def _unwrap_block(block: Any) -> ContentBlock:
    """Return the payload of a block that `content_blocks` does not normalize: Google's, or OpenAI's bare file data."""
    if block["type"] == "non_standard" and isinstance(block.get("value"), dict):
        block = block["value"]
    if isinstance(block.get("inline_data"), dict):
        return block["inline_data"]
    if isinstance(block.get("file"), dict):
        return block["file"] | {"type": "file"}
    return block


def _is_image_block(block: ContentBlock) -> bool:
    has_image_mime_type = str(block.get("mime_type")).startswith(("image/", "application/pdf"))
    return block.get("type") in ("image", "file") or has_image_mime_type


def _read_image_block(block: ContentBlock, resolver: ImageResolver) -> ImageSource:
    key = next((key for key in _IMAGE_SOURCE_KEYS if block.get(key) is not None), "")
    value = block.get(key)
    if isinstance(value, bytes | Path | Image.Image):  # JSON cannot hold these, so the caller is a trusted program
        return value
    if not isinstance(value, str):
        raise InputError("an image or file block needs base64 data or a url; file ids are not supported")
    if key in ("base64", "data", "file_data") and not value.startswith("data:"):
        return decode_base64(value)
    return resolver.read(value)
