"""The prompt type that local and remote models share."""

from dataclasses import dataclass
from typing import Literal

from counterlens.images.loading import ImageInput

ContentPart = str | ImageInput


@dataclass(frozen=True)
class Message:
    """One turn of a conversation.

    Attributes:
        role: The author of the turn.
        parts: Its texts and images, in order.
    """

    role: Literal["system", "user", "assistant"]
    parts: tuple[ContentPart, ...]


Prompt = tuple[Message, ...]


def create_user_prompt(*parts: ContentPart) -> Prompt:
    """Return a prompt of one user message that contains `parts`."""
    return (Message("user", parts),)


def get_prompt_images(prompt: Prompt) -> list[ImageInput]:
    """Return the images of all messages in `prompt`, in order."""
    return [part for message in prompt for part in message.parts if isinstance(part, ImageInput)]
