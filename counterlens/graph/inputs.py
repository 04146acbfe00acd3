"""Validates the graph's input, and converts it to JSON values before a checkpointer receives it."""

import json
from collections.abc import Callable
from typing import Any

from langgraph.types import Command
from pydantic import TypeAdapter, ValidationError

from counterlens.errors import ContextLengthError, InputError, format_error
from counterlens.graph.conversation import create_turn, get_latest_images
from counterlens.graph.image_store import ImageStore
from counterlens.graph.settings import PER_CALL, Settings
from counterlens.graph.state import Turn, create_supplied_update
from counterlens.images.loading import MAX_PAGES

MAX_IMAGES = 32
MAX_CHARACTERS = 200_000
MAX_TOP_LOGPROBS = 20

_HISTORY_ADAPTER = TypeAdapter(list[Turn])


def validate_input(input: dict[str, Any], image_store: ImageStore | None = None) -> dict[str, Any]:
    """Return the state update for `input`, or raise an `InputError`.

    Args:
        input: Has the keys of `Question`.
        image_store: Receives the images of `input`. The update holds their references.
    """
    image_store = image_store or ImageStore()
    if "image" in input and "images" not in input:
        raise InputError('the key is "images", and it takes a list')
    question = _validate_text(input.get("question"), "question")
    rationale = _validate_text(input.get("rationale"), "rationale")
    if not question:
        raise InputError("the question is empty; say what you want to know about the image")
    history = None if input.get("history") is None else _validate_history(input["history"], image_store)
    # These keys are written on every turn, or a thread would keep the values of its previous turn.
    update: dict[str, Any] = {"question": question, "rationale": rationale or None, "history": history}
    update["choices"] = _validate_choices(input.get("choices"))
    update["options"] = _validate_options(input.get("options") or {})
    if history is not None:
        update["images"] = _validate_images(input.get("images") or [], image_store) or get_latest_images(history)
    elif input.get("images") is not None:
        update["images"] = _validate_images(input["images"], image_store)
    update["parts"] = _validate_parts(input.get("parts"), len(update.get("images", [])))
    return update


def redo(rationale: str | None = None, **options: Any) -> Command:
    """Return an input that answers a thread's last question again, without planning or executing it again.

    Args:
        rationale: Replaces the turn's rationale.
        **options: Per-call options. If any is given, they replace the turn's options.
    """
    update: dict[str, Any] = {"seconds": {}}
    if options:
        update["options"] = _validate_options(options)
    if rationale is not None:
        rationale = _validate_text(rationale, "rationale")
        if not rationale:
            raise InputError("the rationale is empty; write what the image shows")
        update |= create_supplied_update(rationale) | {"route": "answer"}
    return Command(update=update, goto="answer" if rationale is None else "check")


def check_image_count(image_count: int) -> None:
    """Raise an `InputError` if `image_count` exceeds `MAX_IMAGES`."""
    if image_count > MAX_IMAGES:
        raise InputError(f"{image_count} images are over the limit of {MAX_IMAGES} a question")


def _validate_text(text: Any, name: str) -> str:
    if not isinstance(text, str | None):
        raise InputError(f"the {name} must be text, not {type(text).__name__}")
    if text and len(text) > MAX_CHARACTERS:
        raise ContextLengthError(
            f"the {name} has {len(text)} characters, beyond the context; the limit is {MAX_CHARACTERS}"
        )
    return (text or "").strip()


def _validate_choices(choices: Any) -> list[str]:
    if choices is None:
        return []
    if not isinstance(choices, list | tuple) or not all(isinstance(choice, str) for choice in choices):
        raise InputError('the choices must be a list of strings, such as ["red", "green"]')
    _validate_text("\n".join(choices), "list of choices")
    if not all(choice.strip() for choice in choices):
        raise InputError("one of the choices is empty; remove it")
    return [choice.strip() for choice in choices]


def _validate_parts(parts: Any, image_count: int) -> list[str | int]:
    if not parts:
        return []
    if not isinstance(parts, list | tuple) or not all(type(part) in (str, int) for part in parts):
        raise InputError("the parts must be a list of texts and indexes into the images")
    _validate_text("".join(part for part in parts if isinstance(part, str)), "message")
    if sorted(part for part in parts if isinstance(part, int)) != list(range(image_count)):
        raise InputError(f"the parts must hold the index of each of the message's {image_count} images once")
    return list(parts)


def _validate_images(images: Any, image_store: ImageStore) -> list[str]:
    images = images if isinstance(images, list | tuple) else [images]
    check_image_count(len(images))
    references = [image_store.add_image(image) for image in images]
    page_count = sum(image_store.load_image(reference).page_count for reference in references)
    if page_count > MAX_PAGES:
        raise InputError(f"{page_count} pages are over the limit of {MAX_PAGES} a question")
    return references


def _validate_history(history: Any, image_store: ImageStore) -> list[Turn]:
    try:
        turns = _HISTORY_ADAPTER.validate_python(history)
    except ValidationError as error:
        raise InputError(f"the history is a list of role, text and images: {format_error(error)}") from error
    _validate_text("\n".join(turn["text"] for turn in turns), "history")
    check_image_count(sum(len(turn.get("images", [])) for turn in turns))
    validated_turns = []
    for turn in turns:
        images = _validate_images(turn.get("images", []), image_store)
        parts = _validate_parts(turn.get("parts"), len(images))
        validated_turns.append(create_turn(turn["role"], turn["text"], images, parts, image_store))
    return validated_turns


def _validate_options(options: Any) -> dict[str, Any]:
    if not isinstance(options, dict):
        raise InputError(f"the options must be a dict, not {type(options).__name__}")
    option_names = (*PER_CALL, *_REQUEST_OPTION_VALIDATORS)
    for name in options:
        if name not in option_names:
            raise InputError(f"{name} is not an option; the options are {', '.join(option_names)}")
    overrides = {name: value for name, value in options.items() if name in PER_CALL}
    try:
        validated_options = Settings(**overrides).model_dump(mode="json", include=set(overrides))
    except ValidationError as error:
        raise InputError(format_error(error)) from error
    for name, validate_option in _REQUEST_OPTION_VALIDATORS.items():
        if options.get(name) is not None:
            validated_options[name] = validate_option(options[name])
    return validated_options


def _validate_schema(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise InputError(f"the JSON schema must be a dict, not {type(schema).__name__}")
    try:
        return json.loads(_validate_text(json.dumps(schema), "JSON schema"))
    except TypeError as error:
        raise InputError(f"the JSON schema is not JSON: {error}") from error


def _validate_top_logprobs(count: Any) -> int:
    if type(count) is not int or not 0 <= count <= MAX_TOP_LOGPROBS:
        raise InputError(f"top_logprobs must be an integer from 0 to {MAX_TOP_LOGPROBS}")
    return count


def _validate_answer_prefix(prefix: Any) -> str:
    _validate_text(prefix, "answer prefix")
    return prefix  # its whitespace is significant


# The per-call options that are not `Settings` fields.
_REQUEST_OPTION_VALIDATORS: dict[str, Callable[[Any], Any]] = {
    "json_schema": _validate_schema,
    "top_logprobs": _validate_top_logprobs,
    "answer_prefix": _validate_answer_prefix,
}
