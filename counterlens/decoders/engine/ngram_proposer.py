"""Draft tokens for speculative decoding, by prompt lookup: an answer often copies its rationale."""

import numpy as np

_MIN_MATCH_LENGTH = 2
_MAX_MATCH_LENGTH = 8


def propose_continuation(source_token_ids: np.ndarray, output_token_ids: list[int], max_num_tokens: int) -> list[int]:
    """Return the tokens that follow the longest suffix of `output_token_ids` in `source_token_ids`.

    A short match is weak evidence, so the result is no longer than the match, nor than `max_num_tokens`.
    """
    next_indices = np.arange(1, len(source_token_ids))
    match_length = 0
    for offset, token_id in enumerate(reversed(output_token_ids[-_MAX_MATCH_LENGTH:]), 1):
        candidates = next_indices[next_indices >= offset]
        matches = candidates[source_token_ids[candidates - offset] == token_id]
        if not len(matches):
            break
        next_indices, match_length = matches, offset
    if match_length < _MIN_MATCH_LENGTH:
        return []
    start = next_indices[-1]
    return source_token_ids[start : start + min(match_length, max_num_tokens)].tolist()
