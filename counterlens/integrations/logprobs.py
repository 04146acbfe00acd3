"""Converts the answer's token log-probabilities to OpenAI's format."""

import math
from typing import Any

MIN_LOGPROB = -9999.0  # OpenAI's value for a probability of 0, since JSON has no infinity


def create_logprobs(
    answer: str, tokens: list[dict[str, Any]], confidence: float | None, start: int = 0, top_count: int = 0
) -> dict[str, Any] | None:
    """Return OpenAI's `logprobs` object, whose tokens concatenate to `answer[start:]`.

    Args:
        answer: The answer's text.
        tokens: The decoded tokens, as in the graph's `support` event.
        confidence: The probability of the text that precedes `tokens`. That text was selected by scoring candidates,
            so it is reported as one token. None means that the model gives no probabilities.
        start: The length of the prefix that the caller supplied.
        top_count: The number of alternatives for each token. Selected text has only itself.
    """
    if confidence is None:
        return None
    decoded_text = "".join(token["text"] for token in tokens)
    if decoded_text.lstrip().startswith(answer):  # it has leading whitespace, or ends with a stop string
        offset = len(decoded_text.lstrip()) - len(decoded_text)
    else:
        if not answer.endswith(decoded_text.rstrip()):
            tokens = []
        selected_text = answer.removesuffix(decoded_text.rstrip())
        logprob = math.log(confidence) if confidence > 0 else MIN_LOGPROB
        tokens = [{"text": selected_text, "logprob": logprob, "top_logprobs": []}, *tokens]
        offset = 0
    content = []
    for token in tokens:
        end = offset + len(token["text"])
        text = answer[max(offset, start) : max(end, 0)]
        if text:
            top_tokens = (token["top_logprobs"] or [token])[:top_count]
            alternatives = [_format_token(other["text"], other["logprob"]) for other in top_tokens]
            content.append(_format_token(text, token["logprob"]) | {"top_logprobs": alternatives})
        offset = end
    return {"content": content, "refusal": None}


def _format_token(text: str, logprob: float) -> dict[str, Any]:
    return {"token": text, "logprob": max(logprob, MIN_LOGPROB), "bytes": list(text.encode())}
