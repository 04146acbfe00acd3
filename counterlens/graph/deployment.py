"""The graphs that langgraph.json names. Neither reads a path or fetches a URL that a client names.

COUNTERLENS_SETTINGS holds their settings, as JSON. COUNTERLENS_IMAGE_FOLDER names a directory whose files clients may
name.
"""

import os
from pathlib import Path

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.state import CompiledStateGraph

from counterlens.graph.builder import build_graph
from counterlens.graph.settings import Settings
from counterlens.images.sources import ImageResolver
from counterlens.integrations.chat_model import ChatCounterlens


def _build_chat_graph(settings: Settings, image_directory: Path | None) -> CompiledStateGraph:
    chat_model = ChatCounterlens(settings, review=False, image_folder=image_directory)
    reply_node = (lambda state: state["messages"]) | chat_model | (lambda message: {"messages": [message]})
    builder = StateGraph(MessagesState)
    builder.add_node("reply", reply_node)
    builder.add_edge(START, "reply")
    return builder.compile(name="counterlens-chat")


def _get_image_directory() -> Path | None:
    name = os.environ.get("COUNTERLENS_IMAGE_FOLDER")
    return Path(name).absolute() if name else None


_settings = Settings.model_validate_json(os.environ.get("COUNTERLENS_SETTINGS", "{}"))
_image_directory = _get_image_directory()

questions = build_graph(_settings).copy({"image_resolver": ImageResolver(_image_directory)})
chat = _build_chat_graph(_settings, _image_directory)
