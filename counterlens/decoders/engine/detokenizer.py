"""Incremental detokenization, with stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Decodes one output with `tokenizer`, and truncates it at the first of `stop_strings`.

    The deltas concatenate to `text`: outer whitespace and partial stop strings are never emitted.
    """

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop_strings = [stop for stop in stop_strings if stop]
        self._stream = DecodeStream(skip_special_tokens=True)
        self._raw_text = ""
        self._num_emitted_characters = 0
        self.is_stopped = False

    @property
    def text(self) -> str:
        """The output so far, without outer whitespace."""
        return self._raw_text.strip()

    def add_token(self, token_id: int) -> str:
        """Append `token_id` and return its text, which is empty inside a multi-byte character."""
        token_text = self._decode_next(token_id)
        self._raw_text += token_text
        stop_offsets = [self._raw_text.index(stop) for stop in self._stop_strings if stop in self._raw_text]
        if stop_offsets:
            self._raw_text = self._raw_text[: min(stop_offsets)]
            self.is_stopped = True
        return token_text

    def decode_token(self, token_id: int) -> str:
        """Return the text of `token_id` alone, without appending it."""
        return self._tokenizer.decode([token_id], skip_special_tokens=False)

    def get_next_delta(self, is_final: bool) -> str:
        """Return the text not yet emitted. Unless `is_final`, a suffix that may start a stop string is withheld."""
        end = len(self._raw_text)
        if not is_final:
            end -= self._get_partial_stop_length()
        delta = self._raw_text[:end].strip()[self._num_emitted_characters :]
        self._num_emitted_characters += len(delta)
        return delta

    def _get_partial_stop_length(self) -> int:
        lengths = (
            length
            for stop in self._stop_strings
            for length in range(1, len(stop))
            if self._raw_text.endswith(stop[:length])
        )
        return max(lengths, default=0)

    def _decode_next(self, token_id: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token_id) or ""
        except Exception:  # tokenizers raises no narrower type
            # With byte fallback, as in Gemma and Llama 2, an invalid byte changes the text of the bytes before it.
            self._stream = DecodeStream(skip_special_tokens=True)
            return self._stream.step(self._tokenizer, token_id) or ""
