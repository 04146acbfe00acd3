"""A snapshot of an engine's statistics."""

from dataclasses import dataclass, field
from typing import Any


def _describe_metric(description: str) -> Any:
    return field(default=0, metadata={"help": description})


@dataclass(frozen=True)
class EngineStats:
    """Fields that end in `_total` are counters since the model was loaded. The others are gauges."""

    num_requests_waiting: int = _describe_metric("Requests in the queue.")
    num_requests_running: int = _describe_metric("Requests in the running batch.")
    kv_cache_usage: float = _describe_metric("Fraction of the KV cache blocks that running requests hold.")
    encoder_cache_bytes: int = _describe_metric("Size of the image features in memory.")
    requests_total: int = _describe_metric("Generation and scoring requests that have ended.")
    prompt_tokens_total: int = _describe_metric("Prompt tokens of those requests, in all streams.")
    generation_tokens_total: int = _describe_metric("Output tokens of those requests.")
    first_tokens_total: int = _describe_metric("Generation requests that produced a token.")
    time_to_first_token_seconds_total: float = _describe_metric("Sum of their times to the first token.")
    steps_total: int = _describe_metric("Forward passes of the language model.")
    computed_tokens_total: int = _describe_metric("Tokens in those forward passes.")
    prefix_cache_hit_tokens_total: int = _describe_metric("Tokens that were found in the prefix cache.")
    draft_tokens_total: int = _describe_metric("Tokens proposed for speculative decoding.")
    accepted_draft_tokens_total: int = _describe_metric("Proposed tokens that the model accepted.")
    preemptions_total: int = _describe_metric("Requests that were requeued for lack of memory.")
    encoded_images_total: int = _describe_metric("Images that the vision encoder has processed.")
