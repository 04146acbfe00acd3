"""The progress of one question through the graph, as the chat page and `run` display it."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.runtime import RunControl

from counterlens.graph.compiled import CounterlensGraph
from counterlens.graph.graph_cache import GraphCache
from counterlens.images.loading import ImageInput

# Per-call options under which `auto` returns evidence even if the direct answer is confident.
EVIDENCE_OPTIONS = {"early_exit": False}


@dataclass
class Turn:
    """A question and the graph's output so far.

    One thread updates a turn. It replaces `state` instead of mutating it, so another thread can render a shallow copy.

    Attributes:
        question: The question's text.
        images: The files that the question is about.
        method: The name of the method that answers.
        model_name: The name or path of the answering model.
        state: The graph's state, including the part of the rationale or answer that has been streamed.
        token_logprobs: The log-probability of each answer token in each stream.
        direct_answer: The answer from the images alone.
        error: Why the last run failed, or "".
        last_node: The node that finished most recently.
        revision: Incremented on every change.
    """

    question: str
    images: list[ImageInput]
    method: str = "auto"
    model_name: str = ""
    state: dict[str, Any] = field(default_factory=dict)
    token_logprobs: list[dict[str, Any]] = field(default_factory=list)
    direct_answer: str | None = None
    error: str = ""
    last_node: str = ""
    revision: int = 0
    _streaming_key: str = field(default="", init=False)

    @property
    def short_model_name(self) -> str:
        """`model_name` without its organization or parent directories, which a saved file should not reveal."""
        return PurePath(self.model_name).name

    def stream_events(
        self,
        graph: CounterlensGraph,
        graph_input: Any,
        config: RunnableConfig | None = None,
        control: RunControl | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """Run `graph` on `graph_input`, apply each event to this turn, and yield it with its stream mode."""
        events: Any = graph.stream(graph_input, config, stream_mode=["custom", "updates"], control=control)
        with closing(events):
            for stream_mode, event in events:
                if stream_mode == "updates":
                    self._apply_updates(event)
                else:
                    self._apply_custom_event(event)
                self.revision += 1
                yield stream_mode, event

    def reset_answer(self, update: dict[str, Any]) -> None:
        """Discard the answer before it is generated again, and apply the state `update` of the redo command."""
        cleared: dict[str, Any] = {"answer": None, "value": None, "confidence": None, "overruled": False, "notes": []}
        self.state = self.state | update | cleared
        self.token_logprobs = []
        self.last_node = "check"
        self._streaming_key = ""
        self.revision += 1

    def get_history(self) -> list[dict[str, Any]]:
        """Return the messages before the question, as input for another run. The state's references are run-local."""
        images_by_reference = dict(zip(self.state["images"], self.images, strict=True))
        history = []
        for message in self.state["conversation"][:-1]:
            references = [reference for reference in message.get("images", []) if reference in images_by_reference]
            images = [images_by_reference[reference] for reference in references]
            history.append({"role": message["role"], "text": message["text"], "images": images})
        return history

    def generate_direct_answer(self, graph_cache: GraphCache, control: RunControl | None = None) -> None:
        """Set `direct_answer` with the `direct` graph of `graph_cache`, unless it is known or is the answer itself."""
        stream_count = len(self.token_logprobs[0]["logprobs"]) if self.token_logprobs else 1
        used_image_alone = not (self.state["rationale"] or self.state["examples"] or stream_count > 1)
        if self.direct_answer is not None or used_image_alone:
            return
        graph_input = {
            "question": self.question,
            "images": self.images,
            "history": self.get_history(),
            "choices": self.state.get("choices"),
        }
        direct_turn = Turn(self.question, self.images)
        for _ in direct_turn.stream_events(graph_cache.get_graph(method="direct"), graph_input, control=control):
            if direct_turn.state.get("answer"):
                self.direct_answer = direct_turn.state["answer"]
                self.revision += 1

    def _apply_updates(self, updates: dict[str, dict[str, Any]]) -> None:
        self._streaming_key = ""
        for node, update in updates.items():
            self.state = self.state | update
            self.last_node = node
            if update.get("glance"):
                self.direct_answer = update["glance"]["answer"]

    def _apply_custom_event(self, event: dict[str, Any]) -> None:
        if "support" in event:
            self.token_logprobs = event["support"]
        elif event.get("text"):
            key = "answer" if event["node"] == "answer" else "rationale"
            streamed_text = self.state[key] if self._streaming_key == key else ""
            self.state = self.state | {key: streamed_text + event["text"]}
            self._streaming_key = key
