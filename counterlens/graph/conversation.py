"""Builds the turns that precede a question: the `history` of its input, or else the history of its thread."""

import logging
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from counterlens.decoders.messages import ContentPart, Message, Prompt
from counterlens.errors import ContextLengthError, InputError
from counterlens.graph.image_store import ImageStore, get_image_store
from counterlens.graph.state import State, Turn, Update
from counterlens.images.loading import ImageInput

logger = logging.getLogger(__name__)

MAX_HISTORY_EXCHANGES = 10

ImageLoader = Callable[[Iterable[Any]], list[ImageInput]]  # returns the pages of image references


class LoadedConversation(NamedTuple):
    """A question's earlier turns and its images.

    Attributes:
        history: The messages before the question.
        images: One image for each page of the question's files.
        parts: The question's texts and indexes into `images`, in order. It is empty if the images come first.
    """

    history: Prompt
    images: list[ImageInput]
    parts: tuple[str | int, ...]


def start_turn(state: State) -> Update:
    """Return the update that appends the question of `state` to its conversation."""
    history = state.get("history")
    return {
        "images": state.get("images", []),
        "conversation": build_conversation(state),
        "history": None,
        "has_explicit_history": history is not None,
    }


def build_conversation(state: State) -> list[Turn]:
    """Return the earlier turns of `state`, then its question."""
    history = state.get("history")
    return _append_question(_get_thread_history(state) if history is None else history, state)


def load_conversation(state: State, load_images: ImageLoader) -> LoadedConversation:
    """Load the conversation in `state`, reading its images through `load_images`."""
    for turn in state["conversation"]:
        if _has_changed_images(turn):
            raise InputError(f"{', '.join(turn['images'])}: changed since the question was asked; ask it again")
    history = tuple(_load_message(turn, load_images) for turn in state["conversation"][:-1])
    images, parts = _load_pages(state["images"], state.get("parts", []), load_images)
    return LoadedConversation(history, images, parts)


def run_with_history_truncation(node: Callable[[State], Update], state: State) -> Update:
    """Run `node` on `state`. While its prompt exceeds the context, drop the older half of the thread's exchanges."""
    truncation: Any = {}
    while True:
        try:
            return truncation | node(state | truncation)
        except ContextLengthError:
            history = truncation.get("conversation", state.get("conversation", []))[:-1]
            exchange_count = sum(turn["role"] == "user" for turn in history)
            if exchange_count == 0 or state.get("has_explicit_history"):
                raise
            logger.info("The context is full; keeping %d of %d exchanges", exchange_count // 2, exchange_count)
            truncation = {"conversation": _append_question(_keep_last_exchanges(history, exchange_count // 2), state)}


def get_latest_images(turns: list[Turn]) -> list[str]:
    """Return the images of the last of `turns` that has any."""
    return next((turn["images"] for turn in reversed(turns) if turn.get("images")), [])


def create_turn(role: Any, text: str, images: list[str], parts: list[str | int], image_store: ImageStore) -> Turn:
    """Return a turn of `role` with `text`, `images` and `parts`. It records the digests from `image_store`."""
    turn = Turn(role=role, text=text, images=images)
    if images:
        turn["digests"] = [image_store.load_image(reference).digest for reference in images]
    if parts:
        turn["parts"] = parts
    return turn


def _append_question(history: list[Turn], state: State) -> list[Turn]:
    """An image stays in the turn that first showed it, unless the question places it among its texts."""
    images = state.get("images", [])
    parts = state.get("parts", [])
    if not parts and _get_digests(images) == _get_digests(get_latest_images(history)):
        images = []
    return [*history, create_turn("user", state["question"], images, parts, get_image_store())]


def _get_thread_history(state: State) -> list[Turn]:
    """System turns persist for the whole thread. The other turns are dropped when the images change."""
    turns = state.get("conversation", [])
    answer = state.get("answer")
    turns = turns[:-1] if answer is None else [*turns, Turn(role="assistant", text=answer)]
    if any(map(_has_changed_images, turns)):
        return [turn for turn in _keep_last_exchanges(turns, 0) if not _has_changed_images(turn)]
    is_same_subject = _get_digests(get_latest_images(turns)) == _get_digests(state.get("images", []))
    return _keep_last_exchanges(turns, MAX_HISTORY_EXCHANGES if is_same_subject else 0)


def _keep_last_exchanges(turns: list[Turn], exchange_count: int) -> list[Turn]:
    """Return the system turns, then the last `exchange_count` user turns with their replies."""
    dialogue_turns = [turn for turn in turns if turn["role"] != "system"]
    user_indexes = [index for index, turn in enumerate(dialogue_turns) if turn["role"] == "user"]
    if exchange_count == 0:
        dialogue_turns = []
    elif exchange_count < len(user_indexes):
        dialogue_turns = dialogue_turns[user_indexes[-exchange_count] :]
    return [turn for turn in turns if turn["role"] == "system"] + dialogue_turns


def _get_digests(references: list[str]) -> list[str]:
    store = get_image_store()
    return [store.load_image(reference).digest for reference in references]


def _has_changed_images(turn: Turn) -> bool:
    """Return whether a file that `turn` shows was replaced or removed. A turn from release 0.1.0 has no digests."""
    try:
        digests = _get_digests(turn.get("images", []))
    except InputError:
        return True
    return digests != turn.get("digests", digests)


def _load_message(turn: Turn, load_images: ImageLoader) -> Message:
    pages, parts = _load_pages(turn.get("images", []), turn.get("parts", []), load_images)
    content: list[ContentPart] = [part if isinstance(part, str) else pages[part] for part in parts]
    return Message(turn["role"], tuple(content or [*pages, turn["text"]]))


def _load_pages(
    references: list[str], parts: list[str | int], load_images: ImageLoader
) -> tuple[list[ImageInput], tuple[str | int, ...]]:
    """Return the pages of `references`, and `parts` with each file's index replaced by the indexes of its pages."""
    pages_by_file = [load_images([reference]) for reference in references]
    page_ranges = [range(start, end) for start, end in pairwise(accumulate(map(len, pages_by_file), initial=0))]
    page_parts: list[str | int] = []
    for part in parts:
        page_parts += [part] if isinstance(part, str) else page_ranges[part]
    return [page for pages in pages_by_file for page in pages], tuple(page_parts)
