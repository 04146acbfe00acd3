"""Rewrites a conversation into the form that every chat template renders completely."""

from itertools import groupby
from typing import Literal

from counterlens.decoders.messages import ContentPart, Message, Prompt

_TURN_SEPARATOR = "\n\n"


def normalize_conversation(prompt: Prompt, supports_system_role: bool) -> Prompt:
    """Return `prompt` as at most one system message, then alternating messages that start and end with the user's.

    No text or image is dropped. Images of other roles move to the next user message, in their original order.

    Args:
        prompt: Messages of any roles, in any order.
        supports_system_role: Whether the template renders a system message. If not, it opens the first user message.
    """
    system_messages: list[Message] = []
    dialogue: list[Message] = []
    moved_images: list[ContentPart] = []
    for message in prompt:
        if message.role == "user":
            dialogue.append(Message("user", (*moved_images, *message.parts)))
            moved_images = []
            continue
        moved_images += [part for part in message.parts if not isinstance(part, str)]
        text = "".join(part for part in message.parts if isinstance(part, str))
        if text.strip():
            target = system_messages if message.role == "system" else dialogue
            target.append(Message(message.role, (text,)))
    if moved_images or not dialogue or dialogue[-1].role != "user":
        dialogue.append(Message("user", tuple(moved_images)))
    if dialogue[0].role != "user":
        dialogue.insert(0, Message("user", ()))
    if not supports_system_role:
        system_messages = [Message("user", message.parts) for message in system_messages]
    runs = groupby([*system_messages, *dialogue], key=lambda message: message.role)
    return tuple(_merge_messages(role, list(messages)) for role, messages in runs)


def _merge_messages(role: Literal["system", "user", "assistant"], messages: list[Message]) -> Message:
    """Return one message with the parts of `messages`, in which adjacent texts are joined."""
    parts: list[ContentPart] = []
    for message in messages:
        separator = _TURN_SEPARATOR
        for part in message.parts:
            if part == "":
                continue
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += separator + part
            else:
                parts.append(part)
            separator = ""
    return Message(role, tuple(parts) or ("",))
