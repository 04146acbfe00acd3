"""Constrained decoding against a JSON schema."""

from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from counterlens.errors import DecodingError, InputError

# With flexible whitespace, a small model can spend all of `max_tokens` on line breaks.
_FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """The state of one output's match against `schema`, over the vocabulary of `tokenizer`."""

    def __init__(self, tokenizer: LLTokenizer, schema: dict[str, Any]) -> None:
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_FIXED_WHITESPACE)  # type: ignore[arg-type]
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        self._matcher.compute_logit_bias()  # fails if no text satisfies the schema
        if self._matcher.is_error():
            raise InputError(f"the JSON schema cannot be used: {self._get_error()}")
        if self._matcher.is_stopped():
            raise InputError("the JSON schema cannot be used: no JSON value satisfies it")

    @property
    def is_terminated(self) -> bool:
        """Whether the output is a complete JSON value."""
        return self._matcher.is_stopped()

    def compute_token_mask(self, vocabulary_size: int) -> np.ndarray:
        """Return a boolean array, [`vocabulary_size`], that is true for the tokens that may come next."""
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:vocabulary_size] != 0

    def accept_token(self, token_id: int) -> None:
        """Advance the match by `token_id`."""
        self._matcher.consume_token(token_id)
        self.check_error()

    def check_error(self) -> None:
        """Raise `DecodingError` if the output cannot be completed within the schema."""
        if self._matcher.is_error():
            raise DecodingError(f"the output violates its JSON schema: {self._get_error()}")

    def _get_error(self) -> str:
        return self._matcher.get_error().splitlines()[0]
