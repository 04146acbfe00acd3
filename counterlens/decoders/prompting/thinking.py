"""Detects how a model delimits its thought, so that a prompt can start either the thought or the answer."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from counterlens.decoders.prompting.chat_template import ChatTemplate

# The opening and closing markers of Qwen and GLM, of Gemma 4, and of Mistral.
_THOUGHT_DELIMITERS = (("<think>", "</think>"), ("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]"))
_ANSWER_START = "<answer>"  # GLM-4.1V encloses its answer too
_ANSWER_END = "</answer>"


@dataclass(frozen=True)
class ThinkingFormat:
    """The text that a thinking model needs after its template's generation prompt.

    Attributes:
        thought_suffix: Opens the thought, when the template is rendered with thinking enabled.
        thought_end: The marker that closes the thought.
        answer_suffix: Closes an empty thought, when the template is rendered with thinking disabled.
        answer_end: A marker that ends the answer, in addition to the end-of-sequence tokens.
    """

    thought_suffix: str
    thought_end: str
    answer_suffix: str = ""
    answer_end: str | None = None


def detect_thinking_format(
    template: ChatTemplate, added_tokens: Collection[str], generate_sample: Callable[[], str]
) -> ThinkingFormat | None:
    """Return the model's thinking format, or None if it does not think.

    Args:
        template: The model's chat template.
        added_tokens: The tokenizer's added tokens.
        generate_sample: Returns the first tokens of the model's output for a sample question. It is called only if
            `template` shows no thought and `added_tokens` has a marker, since some models open a thought unprompted.
    """
    enabled_prompt = template.get_generation_prompt(enable_thinking=True)
    disabled_prompt = template.get_generation_prompt(enable_thinking=False)
    for start, end in _THOUGHT_DELIMITERS:
        if start in disabled_prompt and end not in disabled_prompt:
            # The template always opens a thought. The closing text mirrors the line break that follows `start`.
            return ThinkingFormat("", end, f"\n{end}\n\n" if disabled_prompt.endswith("\n") else end)
        if start in enabled_prompt:
            return ThinkingFormat("", end)
        if start in disabled_prompt:
            # The model writes the opening marker, after the line break that the template would put before it.
            needs_line_break = f"\n{start}" in disabled_prompt and not enabled_prompt.endswith("\n")
            return ThinkingFormat(f"\n{start}" if needs_line_break else start, end)
        if "enable_thinking" in template.source and end in template.source:
            return ThinkingFormat(start, end)
    for start, end in _THOUGHT_DELIMITERS:
        if start in added_tokens and start in generate_sample():
            if _ANSWER_START in added_tokens:
                return ThinkingFormat(start, end, start + end + _ANSWER_START, _ANSWER_END)
            return ThinkingFormat(start, end, start + end)
    return None
