"""Caches the graphs whose settings differ from a base in a few fields. They share the loaded model."""

import logging
import threading
from functools import cached_property
from typing import Any

from cachetools import LRUCache
from langgraph.types import Checkpointer
from PIL import Image
from pydantic import ValidationError

from counterlens.errors import InputError, format_error
from counterlens.graph.builder import build_graph
from counterlens.graph.compiled import CounterlensGraph
from counterlens.graph.context import GraphContext
from counterlens.graph.methods import METHODS
from counterlens.graph.settings import Settings

logger = logging.getLogger(__name__)

# The settings that require another graph. The rest are per-call options.
PER_GRAPH_SETTINGS = ("model", "method", "rationale_kind", "rationale_tokens", "shots")
# The ablations are excluded, since some process the whole store before their first answer.
SELECTABLE_METHODS = ("auto", "full", "red", "direct", "cot", "ccot", "coct", "vcd")
MAX_CACHED_MODELS = 2
MAX_GRAPHS_PER_MODEL = 16


class GraphCache:
    """Builds and caches graphs. Beyond `MAX_CACHED_MODELS`, the least recently used model is released.

    Args:
        settings: The base settings.
        checkpointer: The checkpointer of every graph.
        context: Supplies components, such as a model or a detector, to every graph.
    """

    def __init__(
        self, settings: Settings, checkpointer: Checkpointer = False, *, context: GraphContext | None = None
    ) -> None:
        self.settings = settings
        self.checkpointer = checkpointer
        self._supplied_context = context
        self._graphs_by_model: LRUCache[Any, LRUCache[tuple, CounterlensGraph]] = LRUCache(MAX_CACHED_MODELS)
        self._lock = threading.Lock()

    @cached_property
    def context(self) -> GraphContext:
        """The context of the base settings. Closing it releases the components of every graph."""
        return (
            self._supplied_context.with_settings(self.settings)
            if self._supplied_context
            else GraphContext(self.settings)
        )

    @property
    def methods(self) -> list[str]:
        """The methods that a client may select and that the answering model can run."""
        names = dict.fromkeys([*SELECTABLE_METHODS, self.settings.method])
        return [name for name in names if METHODS[name].allows_remote_model or not self.settings.answers_remotely]

    def get_graph(self, **overrides: Any) -> CounterlensGraph:
        """Return the graph for the base settings with `overrides`, which are `Settings` fields."""
        changes = {name: value for name, value in sorted(overrides.items()) if value != getattr(self.settings, name)}
        key = tuple(changes.items())
        model = changes.get("model")
        with self._lock:
            graphs = self._graphs_by_model.get(model) or LRUCache(MAX_GRAPHS_PER_MODEL)
            if key not in graphs:
                graphs[key] = self._build_graph(changes)
            if model not in self._graphs_by_model and len(self._graphs_by_model) == MAX_CACHED_MODELS:
                self._release_oldest_model()
            self._graphs_by_model[model] = graphs
            return graphs[key]

    def warm_up(self) -> None:
        """Load every component now, so that a setup error is raised at startup. No remote model is called."""
        graph = self.get_graph()
        graph.context.preload()
        if not self.settings.answers_remotely:
            request: dict[str, Any] = {
                "images": [Image.new("RGB", (64, 64))],
                "question": "What is this?",
                "options": {"answer_tokens": 1},
            }
            if graph.context.method.uses_rationale:
                request["rationale"] = "A square."  # so that no remote writer is called
            graph.copy({"checkpointer": False}).invoke(request)

    def _release_oldest_model(self) -> None:
        model, graphs = self._graphs_by_model.popitem()
        logger.info("Releasing the graphs of model %s", model or self.settings.model)
        while graphs:
            graphs.popitem()[1].context.close()

    def _build_graph(self, changes: dict[str, Any]) -> CounterlensGraph:
        try:
            settings = Settings(**dict(self.settings) | changes)
        except ValidationError as error:
            raise InputError(format_error(error)) from error
        return build_graph(settings, self.checkpointer, context=self.context)
