"""Applies a checkpoint's chat template, whose conventions are detected by rendering sample conversations."""

import re
from typing import Any

from jinja2 import TemplateError

from counterlens.decoders.messages import Message, Prompt, create_user_prompt
from counterlens.decoders.prompting.normalization import normalize_conversation
from counterlens.errors import InputError, format_error

# For checkpoints without a template, such as PaliGemma and BLIP-2, which continue plain text.
_PLAIN_TEMPLATE = "{{ messages | map(attribute='content') | join('\n') }}"
# These insert the image tokens themselves.
_IMAGE_PREPENDING_PROCESSORS = ("Blip2Processor", "InstructBlipProcessor", "Florence2Processor", "FuyuProcessor")
_SAMPLE_TEXTS = {"system": "SampleSystem", "user": "SampleUser", "assistant": "SampleAssistant"}
_SAMPLE_MESSAGES = {role: Message(role, (text,)) for role, text in _SAMPLE_TEXTS.items()}  # type: ignore[arg-type]


class ChatTemplate:
    """The chat template of `processor`, or of its tokenizer.

    Attributes:
        source: The Jinja source.
        is_plain: Whether the checkpoint has no template, so that messages are joined as plain text.
        supports_system_role: Whether the template renders a system message.
    """

    def __init__(self, processor: Any) -> None:
        self._tokenizer = processor.tokenizer
        source = getattr(processor, "chat_template", None) or self._tokenizer.chat_template
        if isinstance(source, dict):
            source = source.get("default")
        self.is_plain = not source
        self.source: str = source or _PLAIN_TEMPLATE
        self._image_token = str(getattr(processor, "image_token", None) or "")
        if type(processor).__name__ in _IMAGE_PREPENDING_PROCESSORS:
            self._image_token = ""
        added_tokens = sorted(self._tokenizer.get_added_vocab(), key=len, reverse=True)
        patterns = [re.escape(token) for token in added_tokens if len(token.strip()) > 1]
        self._control_token_pattern = re.compile("|".join(patterns) or "(?!)")
        # Some templates print a list of parts as Python source for some roles, and need a string there.
        self._string_roles: set[str] = set()
        for role in ("user", "assistant", "system"):
            if not self._renders_role(role):
                self._string_roles.add(role)
        self.supports_system_role = self._renders_role("system")

    def render(self, prompt: Prompt, enable_thinking: bool = False) -> str:
        """Return `prompt`, normalized, as text that ends with the generation prompt."""
        messages = normalize_conversation(prompt, self.supports_system_role)
        try:
            return self._apply(messages, enable_thinking)
        except TemplateError as error:
            raise InputError(f"the model's chat template rejects this conversation: {format_error(error)}") from error

    def get_generation_prompt(self, enable_thinking: bool) -> str:
        """Return the text that follows the last user message."""
        text = self.render(create_user_prompt(_SAMPLE_TEXTS["user"]), enable_thinking)
        return text.rpartition(_SAMPLE_TEXTS["user"])[2]

    def get_assistant_header(self) -> str:
        """Return the text between a user message and the text of the assistant message that answered it."""
        text = self.render(self._create_sample("assistant"))
        return text.partition(_SAMPLE_TEXTS["user"])[2].partition(_SAMPLE_TEXTS["assistant"])[0]

    def escape_control_tokens(self, text: str) -> str:
        """Insert a zero-width space into each control token in `text`, such as <image>, so that it stays text."""
        text = text.encode(errors="replace").decode()  # the tokenizer rejects lone surrogates
        return self._control_token_pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _renders_role(self, role: str) -> bool:
        try:
            text = self._apply(self._create_sample(role), enable_thinking=False)
        except TemplateError, TypeError:
            return False
        return _SAMPLE_TEXTS[role] in text and f"'{_SAMPLE_TEXTS[role]}'" not in text

    @staticmethod
    def _create_sample(role: str) -> Prompt:
        roles = {"user": ["user"], "system": ["system", "user"], "assistant": ["user", "assistant", "user"]}[role]
        return tuple(_SAMPLE_MESSAGES[sample_role] for sample_role in roles)

    def _apply(self, messages: Prompt, enable_thinking: bool) -> str:
        return self._tokenizer.apply_chat_template(
            [{"role": message.role, "content": self._convert_content(message)} for message in messages],
            chat_template=self.source,
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=enable_thinking,
        )

    def _convert_content(self, message: Message) -> str | list[dict[str, str]]:
        content = [
            {"type": "text", "text": self.escape_control_tokens(part)} if isinstance(part, str) else {"type": "image"}
            for part in message.parts
        ]
        if message.role in self._string_roles:
            return "".join(part.get("text", self._image_token) for part in content)
        return content
