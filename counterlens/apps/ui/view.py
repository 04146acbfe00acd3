"""Render turns as HTML. The templates escape every value, so text from a user or a model is never markup."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from jinja2 import Environment, PackageLoader

from counterlens.apps.reports.thumbnails import encode_thumbnail
from counterlens.apps.ui.evidence import arrange_evidence
from counterlens.apps.ui.turn import Turn
from counterlens.graph.methods import METHODS
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.programs.scene_json import parse_scene_graph
from counterlens.programs.schema import program_from_json
from counterlens.runtime.files import read_package_text, read_package_toml

# Receives an image, a maximum edge in pixels and an optional region, and returns the URL of that thumbnail.
ThumbnailUrlFactory = Callable[[ImageInput, int, Box | None], str]


@dataclass(frozen=True)
class TokenAttribution:
    """A token of the answer, and its probability in each of RED's streams."""

    text: str
    image_probability: float
    rationale_probability: float

    @property
    def stream(self) -> str:
        """The stream that gives the token the higher probability."""
        return "image" if self.image_probability >= self.rationale_probability else "rationale"

    @property
    def disagreement(self) -> int:
        """A percentage: 0 if both streams give the same probability, and 100 if one of them gives 0."""
        lower, higher = sorted([self.image_probability, self.rationale_probability])
        return round(100 * (1 - lower / higher)) if higher else 0


@dataclass(frozen=True)
class CardControls:
    """What a card on the chat page has in addition to a saved one.

    Attributes:
        url: The turn's URL, relative to the page.
        is_running: Whether a run for the turn is queued or in progress.
        is_latest: Whether the turn is the conversation's last.
        can_redo: Whether the turn's answer can be generated again.
        has_custom_weight: Whether the user has set λ.
    """

    url: str
    is_running: bool
    is_latest: bool
    can_redo: bool
    has_custom_weight: bool


def render_turn(
    turn: Turn, get_thumbnail_url: ThumbnailUrlFactory = encode_thumbnail, controls: CardControls | None = None
) -> str:
    """Return the card for `turn`. It is read-only if `controls` is None."""
    turn = copy(turn)
    steps, figures = arrange_evidence(turn.images, turn.state.get("evidence") or [])
    return render_template(
        "turn.html",
        turn=turn,
        state=turn.state,
        controls=controls,
        steps=steps,
        figures=figures,
        tokens=_get_token_attributions(turn),
        program=program_from_json(turn.state["program"]) if turn.state.get("program") else (),
        scene_graph=_parse_partial_scene_graph(turn.state.get("rationale") or ""),
        uses_rationale=METHODS[turn.method].uses_rationale,
        get_thumbnail_url=get_thumbnail_url,
        read_example_image=_read_example_image,
    )


def render_saved_page(turn: Turn) -> str:
    """Return a self-contained HTML document for `turn`. It has no script and loads nothing."""
    stylesheet = "".join(read_package_text(__package__, f"static/{name}.css") for name in ("base", "turn"))
    return render_template("saved_page.html", question=turn.question, stylesheet=stylesheet, card=render_turn(turn))


def render_template(template_name: str, **variables: Any) -> str:
    """Render `template_name` from the templates directory, with `variables` and the texts of content.toml."""
    return _get_environment().get_template(template_name).render(variables)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
    )
    environment.globals["content"] = read_package_toml(__package__, "content.toml")
    return environment


@lru_cache(maxsize=64)
def _read_example_image(path: str) -> ImageInput:
    return ImageInput.read(path)


def _get_token_attributions(turn: Turn) -> list[TokenAttribution]:
    """Split the answer into tokens. A stop sequence and outer whitespace are decoded, but are not in the answer."""
    if not turn.token_logprobs or not {"image", "rationale"} <= turn.token_logprobs[0]["logprobs"].keys():
        return []
    answer = turn.state["answer"] or ""
    attributions: list[TokenAttribution] = []
    remaining_length = len(answer)
    for token in turn.token_logprobs:
        text = (token["text"] if attributions else token["text"].lstrip())[:remaining_length]
        if text:
            logprobs = token["logprobs"]
            attributions.append(TokenAttribution(text, math.exp(logprobs["image"]), math.exp(logprobs["rationale"])))
            remaining_length -= len(text)
    # An abstention replaces the decoded text.
    return attributions if "".join(attribution.text for attribution in attributions) == answer else []


def _parse_partial_scene_graph(rationale: str) -> dict[str, Any] | None:
    """Return the entities and relations of `rationale` if it is a scene graph, which may be incomplete."""
    graph = parse_scene_graph(rationale) if rationale.lstrip().startswith("{") else None
    if not (graph and graph.entities):
        return None
    names = {entity.id: entity.name for entity in graph.entities}
    relations = [(names[triple.subject], triple.relation, names[triple.object]) for triple in graph.relations]
    return {"entities": graph.entities, "relations": relations}
