"""Answers about images that follow the picture and the reasoning shown."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from counterlens.batch.extraction.job import extract
    from counterlens.errors import CounterlensError
    from counterlens.graph.builder import build_graph
    from counterlens.graph.context import GraphContext
    from counterlens.graph.inputs import redo
    from counterlens.graph.settings import Settings
    from counterlens.integrations.chat_model import ChatCounterlens
    from counterlens.integrations.messages import image_block
    from counterlens.integrations.retrievers import PairExampleSelector, PairRetriever
    from counterlens.integrations.tools import image_tool

__all__ = [
    "ChatCounterlens",
    "CounterlensError",
    "GraphContext",
    "PairExampleSelector",
    "PairRetriever",
    "Settings",
    "build_graph",
    "extract",
    "image_block",
    "image_tool",
    "redo",
]

# Imported on first use, so that `counterlens --help` does not wait for LangGraph.
_MODULE_BY_NAME = {
    "ChatCounterlens": "integrations.chat_model",
    "CounterlensError": "errors",
    "GraphContext": "graph.context",
    "PairExampleSelector": "integrations.retrievers",
    "PairRetriever": "integrations.retrievers",
    "Settings": "graph.settings",
    "build_graph": "graph.builder",
    "extract": "batch.extraction.job",
    "image_block": "integrations.messages",
    "image_tool": "integrations.tools",
    "redo": "graph.inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
