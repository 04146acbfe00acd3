"""Converts the graph's stream events and result to message chunks: the rationale first, then the answer."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from langchain_core.messages import AIMessageChunk
from langchain_core.messages.ai import UsageMetadata
from langchain_core.outputs import ChatGenerationChunk

from counterlens.graph.state import Result


class ChunkConverter:
    """Creates the chunks of one response, and tracks what it has already sent."""

    def __init__(self) -> None:
        self.tokens: list[dict[str, Any]] = []  # of the latest answer, with their log-probabilities
        self.state: dict[str, Any] = {}
        self._has_sent_rationale = False
        self._has_sent_answer = False
        self._separator = ""  # precedes the retry of a rationale that failed its check

    def convert_event(self, mode: str, event: dict[str, Any], stream_answer: bool) -> Iterator[ChatGenerationChunk]:
        """Yield the chunks for `event` of stream mode `mode`. Without `stream_answer`, the answer is withheld."""
        if mode == "values":
            self.state = event
            self._separator = "\n\n" if self._has_sent_rationale else ""
        elif "support" in event:
            self.tokens = event["support"]
        elif event.get("text") and event["node"] != "answer":
            yield self._create_reasoning_chunk(event["text"])
        elif event.get("text") and stream_answer:
            yield from self._create_answer_chunks(event["text"])

    def finish_response(
        self, result: dict[str, Any], metadata: dict[str, Any], **message_fields: Any
    ) -> Iterator[ChatGenerationChunk]:
        """Yield the answer of `result` unless it was streamed, then the last chunk with `metadata` and the usage."""
        self.state = result
        if not self._has_sent_answer and result["answer"]:
            yield from self._create_answer_chunks(result["answer"])
        result_fields = {name: result.get(name) for name in Result.__annotations__ if name != "answer"}
        yield _create_chunk(
            "",
            response_metadata=result_fields | {"finish_reason": "length" if result["cut_off"] else "stop"} | metadata,
            usage_metadata=_get_usage(result),
            chunk_position="last",
            **message_fields,
        )

    def _create_answer_chunks(self, text: str) -> Iterator[ChatGenerationChunk]:
        if not self._has_sent_rationale and self.state.get("rationale"):  # a supplied rationale has no events
            yield self._create_reasoning_chunk(self.state["rationale"])
        self._has_sent_answer = True
        yield _create_chunk(text)

    def _create_reasoning_chunk(self, text: str) -> ChatGenerationChunk:
        chunk = _create_chunk("", additional_kwargs={"reasoning_content": self._separator + text})
        self._separator = ""
        self._has_sent_rationale = True
        return chunk


async def iterate_in_thread[Item](items: Generator[Item], cancel: Callable[[], None]) -> AsyncGenerator[Item]:
    """Yield `items` from a thread of their own, and call `cancel` when the consumer stops or is cancelled.

    A thread of asyncio's default executor would be held for the whole run, and it has only a few.
    """
    loop = asyncio.get_running_loop()
    context = copy_context()
    executor = ThreadPoolExecutor(1, "counterlens-chat")

    def get_next_item() -> Item | None:
        return context.run(lambda: next(items, None))

    try:
        while (item := await loop.run_in_executor(executor, get_next_item)) is not None:
            yield item
    finally:
        cancel()
        executor.submit(context.run, items.close)
        executor.shutdown(wait=False)


def _create_chunk(text: str, **fields: Any) -> ChatGenerationChunk:
    return ChatGenerationChunk(message=AIMessageChunk(content=text, **fields))


def _get_usage(result: dict[str, Any]) -> UsageMetadata:
    input_tokens = result.get("prompt_tokens") or 0
    reasoning_tokens = result.get("rationale_tokens") or 0
    output_tokens = reasoning_tokens + (result.get("answer_tokens") or 0)
    return UsageMetadata(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        total_tokens=input_tokens + output_tokens,
        output_token_details={"reasoning": reasoning_tokens},
    )
