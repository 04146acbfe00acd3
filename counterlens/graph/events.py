"""What nodes send to LangGraph's "custom" stream. Every event has a `node` and a piece of `text`."""

from collections.abc import Sequence

from langgraph.errors import GraphDrained
from langgraph.runtime import get_runtime

from counterlens.decoders.base import TokenCallback
from counterlens.decoders.types import CompletionOutput

CANCELLED = "cancelled by the caller"


def raise_if_cancelled(_text: str = "") -> None:
    """Raise `GraphDrained` if the caller has cancelled the run. It is a `TokenCallback` that emits nothing."""
    if get_runtime().drain_reason == CANCELLED:
        raise GraphDrained(CANCELLED)


def create_token_callback(node: str) -> TokenCallback:
    """Return a callback that emits each piece of text as an event of `node`."""

    def emit_text(text: str) -> None:
        raise_if_cancelled()
        if text:
            get_runtime().stream_writer({"node": node, "text": text})

    return emit_text


def emit_token_logprobs(output: CompletionOutput, streams: Sequence[str]) -> None:
    """Emit the log-probability of each token of `output` in each of `streams`. It is too large for a checkpoint."""
    token_logprobs = [
        {
            "text": token.text,
            "logprobs": dict(zip(streams, token.stream_logprobs, strict=True)),
            "logprob": token.logprob,
            "top_logprobs": [{"text": other.text, "logprob": other.logprob} for other in token.top_logprobs],
        }
        for token in output.tokens
        if token.text
    ]
    if token_logprobs:
        get_runtime().stream_writer({"node": "answer", "text": "", "support": token_logprobs})
