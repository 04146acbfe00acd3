"""Renders prompts and tokenizes the text that continues them, in the conventions of one checkpoint."""

from functools import lru_cache, partial
from typing import Any

import torch

from counterlens.decoders.messages import Prompt, create_user_prompt
from counterlens.decoders.prompting.chat_template import ChatTemplate
from counterlens.decoders.prompting.thinking import detect_thinking_format
from counterlens.errors import InputError

_SAMPLE_PROMPT = create_user_prompt("What color is a ripe banana?")


class PromptRenderer:
    """Converts prompts to text, and the beginnings of answers to tokens.

    Args:
        model: The transformers model, with its own attention implementation. It may be run for two tokens.
        processor: Its processor.

    Attributes:
        template: The chat template.
        thinking_format: How the model delimits its thought, or None if it does not think.
        eos_token_ids: The tokens that end an answer.
    """

    def __init__(self, model: Any, processor: Any) -> None:
        self._tokenizer = processor.tokenizer
        self.template = ChatTemplate(processor)
        self._added_tokens = self._tokenizer.get_added_vocab()
        self.thinking_format = detect_thinking_format(
            self.template, self._added_tokens, partial(self._generate_sample, model)
        )
        self.eos_token_ids = self._get_eos_token_ids(model.generation_config)
        self._answer_suffix = self.thinking_format.answer_suffix if self.thinking_format else ""
        generation_prompt = self.template.get_generation_prompt(enable_thinking=False) + self._answer_suffix
        separator = self._get_answer_separator(generation_prompt)
        # A space is part of the answer's first token. A line break is a token of its own, so it ends the prompt.
        self._leading_space = " " if separator.endswith(" ") else ""
        self._answer_suffix += separator.rstrip(" ")
        self._prompt_tail = generation_prompt + separator.rstrip(" ")
        self._tokenize_after_prompt = lru_cache(maxsize=4096)(self._tokenize_after_prompt)  # type: ignore[method-assign]

    def render(self, prompt: Prompt, thinking: bool = False) -> str:
        """Return `prompt` as text with one image token for each image, up to its answer or, if `thinking`, thought."""
        if thinking and self.thinking_format:
            return self.template.render(prompt, enable_thinking=True) + self.thinking_format.thought_suffix
        return self.template.render(prompt) + self._answer_suffix

    def needs_bos_token(self, text: str) -> bool:
        """Return whether the chat template that rendered `text` leaves its special tokens to the tokenizer."""
        return self.template.is_plain or not text.startswith(self._tokenizer.bos_token or "")

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text`, without special tokens."""
        return self._tokenizer.encode(text, add_special_tokens=False)

    def tokenize_rendered_prompt(self, text: str) -> list[int]:
        """Return the token ids of `text` from `render`, with exactly one BOS token if the model uses one."""
        return self._tokenizer.encode(text, add_special_tokens=self.needs_bos_token(text), verbose=False)

    def tokenize_answer_start(self, text: str, first_token_only: bool = False) -> tuple[int, ...]:
        """Return the tokens with which the model would begin an answer that starts with `text`.

        Args:
            text: A candidate answer, or a forced prefix.
            first_token_only: Stop after the first token that is not whitespace. Some tokenizers start every number
                with the same space token.
        """
        if not text.strip():
            raise InputError("a candidate answer is empty")
        token_ids = self._tokenize_after_prompt(text)
        if first_token_only:
            for index, token_id in enumerate(token_ids):
                if self._tokenizer.backend_tokenizer.decode([token_id]).strip():
                    return token_ids[: index + 1]
        return token_ids

    def get_thought_end_token_ids(self) -> tuple[int, ...]:
        """Return the id of the marker that closes a thought, if it is one token."""
        if self.thinking_format and self.thinking_format.thought_end in self._added_tokens:
            return (self._added_tokens[self.thinking_format.thought_end],)
        return ()

    def _tokenize_after_prompt(self, text: str) -> tuple[int, ...]:
        """Tokenize `text` in context, because SentencePiece tokenizers add a space to text that stands alone."""
        continuation = self._leading_space + self.template.escape_control_tokens(text)
        for context in (self._prompt_tail, "\n"):
            context_ids = self.tokenize(context)
            token_ids = self.tokenize(context + continuation)
            if context_ids and token_ids[: len(context_ids)] == context_ids:  # no token spans the boundary
                return tuple(token_ids[len(context_ids) :])
        return tuple(self.tokenize(continuation))

    def _get_answer_separator(self, generation_prompt: str) -> str:
        """Return the whitespace between `generation_prompt` and the first word of an answer."""
        if self.template.is_plain:
            return " "
        if generation_prompt[-1:].isspace():
            return ""
        header = self.template.get_assistant_header()
        separator = header.removeprefix(header.rstrip())
        # The header of an earlier turn shows the separator, unless it ends differently, as when it omits the thought.
        if separator and self.tokenize(header.rstrip())[-1:] == self.tokenize(generation_prompt)[-1:]:
            return separator
        return "" if generation_prompt.endswith(tuple(self._added_tokens)) else " "

    def _get_eos_token_ids(self, generation_config: Any) -> list[int]:
        configured_ids = generation_config.eos_token_id
        token_ids = list(configured_ids) if isinstance(configured_ids, list) else [configured_ids]
        token_ids.append(self._tokenizer.eos_token_id)
        if self.thinking_format:
            token_ids.append(self._added_tokens.get(self.thinking_format.answer_end))
        return [token_id for token_id in dict.fromkeys(token_ids) if token_id is not None]

    @torch.inference_mode()
    def _generate_sample(self, model: Any) -> str:
        prompt_ids = self.tokenize_rendered_prompt(self.template.render(_SAMPLE_PROMPT))
        output_ids: list[int] = []
        for _ in range(2):  # a line break may precede the marker
            input_ids = torch.tensor([prompt_ids + output_ids], device=model.device)
            output_ids.append(int(model(input_ids=input_ids, use_cache=False).logits[0, -1].argmax()))
        return self._tokenizer.decode(output_ids)
