"""One browser tab's conversation. Everything in it is held in memory only."""

import hashlib
import logging
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl

from counterlens.agents.prompts import PromptTemplates
from counterlens.apps.reports.thumbnails import create_thumbnail
from counterlens.apps.ui.turn import EVIDENCE_OPTIONS, Turn
from counterlens.errors import CounterlensError, InputError, format_error
from counterlens.graph.compiled import CounterlensGraph
from counterlens.graph.events import CANCELLED
from counterlens.graph.graph_cache import GraphCache
from counterlens.graph.inputs import check_image_count, redo
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB

logger = logging.getLogger(__name__)

MAX_TURNS = 20
MAX_PENDING_RUNS = 8
MAX_UPLOAD_BYTES = 256 * MIB  # In total, per conversation.
_THREAD_CONFIG: RunnableConfig = {"configurable": {"thread_id": "conversation"}}


class UnknownUploadError(InputError):
    """A question names an upload that the conversation does not have, for example after a server restart."""


@dataclass(eq=False)
class ConversationEntry:
    """A turn, with what is needed to display it and to run it again.

    Attributes:
        turn: The question and its output.
        graph: The graph that answers it.
        pending_runs: The controls of the runs that are queued or in progress.
        is_answered: Whether the graph has completed the turn at least once.
        thumbnails: The JPEG files that the turn's card refers to, by name.
    """

    turn: Turn
    graph: CounterlensGraph
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pending_runs: set[RunControl] = field(default_factory=set)
    is_answered: bool = False
    thumbnails: dict[str, bytes] = field(default_factory=dict)

    def add_thumbnail(self, image: ImageInput, max_edge: int, region: Box | None) -> str:
        """Store a thumbnail of `image` or its `region` in `thumbnails`, and return its name."""
        name = hashlib.sha256(repr((image.digest, max_edge, region)).encode()).hexdigest()[:24]
        if name not in self.thumbnails:
            self.thumbnails[name] = create_thumbnail(image, max_edge, region)
        return name


class Conversation:
    """A thread of the graph, and its turns.

    Runs execute in order on a worker thread. They do not depend on an HTTP connection, so they survive a reload.

    Args:
        graph_cache: The graphs that all conversations share. They have no checkpointer.

    Attributes:
        entries: The latest `MAX_TURNS` turns, oldest first.
        rationale_weight: The λ that the user set, or None to use the default for the rationale's writer.
    """

    def __init__(self, graph_cache: GraphCache) -> None:
        self.entries: list[ConversationEntry] = []
        self.rationale_weight: float | None = None
        self._graph_cache = graph_cache
        self._checkpointer = InMemorySaver()
        self._uploads: dict[str, ImageInput] = {}
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="counterlens-conversation")

    @property
    def upload_bytes(self) -> int:
        """The total size of the uploaded files."""
        return sum(len(upload.data) for upload in self._uploads.values())

    def add_upload(self, upload: ImageInput) -> None:
        """Keep `upload`, so that a question can name it by its digest."""
        if upload.digest not in self._uploads and self.upload_bytes + len(upload.data) > MAX_UPLOAD_BYTES:
            raise InputError(
                f"{upload.name}: this conversation has reached its limit of {MAX_UPLOAD_BYTES // MIB} MB; "
                "start a new conversation"
            )
        self._uploads[upload.digest] = upload

    def submit_question(self, question: str, upload_digests: Sequence[str], **overrides: Any) -> ConversationEntry:
        """Queue a question, and return its entry.

        Args:
            question: The question. An empty one asks for a description.
            upload_digests: The uploads that it is about. If there are none, it is about the previous turn's.
            **overrides: Settings that select the graph, such as `method`.
        """
        self._check_capacity()
        previous_turn = self.entries[-1].turn if self.entries else None
        images = self._get_uploads(upload_digests) or (previous_turn.images if previous_turn else [])
        if not images:
            raise InputError("add a picture or a PDF first: there is nothing to ask about yet")
        graph = self._graph_cache.get_graph(**overrides).copy({"checkpointer": self._checkpointer})
        settings = graph.context.settings
        question = question.strip() or PromptTemplates(settings.prompts).fill("describe")
        entry = ConversationEntry(Turn(question, images, settings.method, graph.context.model_name), graph)
        self.entries = [*self.entries[1 - MAX_TURNS :], entry]
        options = self._get_options()
        self._submit_run(entry, lambda: _build_question_input(entry.turn, previous_turn, options))
        return entry

    def submit_redo(self, entry: ConversationEntry, rationale: str | None) -> None:
        """Queue a new answer for `entry` with the current `rationale_weight`, and with `rationale` if it was edited."""
        self._check_capacity()
        if not self.can_redo(entry):
            raise InputError("only the latest answer can be redone; ask the question again")
        is_edited = rationale is not None and rationale.strip() != (entry.turn.state["rationale"] or "").strip()
        command = redo(rationale if is_edited else None, **self._get_options())

        def prepare_redo() -> Any:
            entry.turn.reset_answer(command.update or {})
            return command

        self._submit_run(entry, prepare_redo)

    def can_redo(self, entry: ConversationEntry) -> bool:
        """Return whether the thread's checkpoint holds the state of `entry`."""
        return entry.is_answered and entry is self.entries[-1]

    def cancel_runs(self) -> None:
        """Cancel the run in progress and those that are queued."""
        for entry in self.entries:
            for control in list(entry.pending_runs):
                control.request_drain(CANCELLED)

    def _get_options(self) -> dict[str, Any]:
        if self.rationale_weight is None:
            return EVIDENCE_OPTIONS
        return EVIDENCE_OPTIONS | {"rationale_weight": self.rationale_weight}

    def _get_uploads(self, upload_digests: Sequence[str]) -> list[ImageInput]:
        check_image_count(len(upload_digests))
        if not self._uploads.keys() >= set(upload_digests):
            raise UnknownUploadError("the server no longer has this picture; add it again")
        return [self._uploads[digest] for digest in upload_digests]

    def _check_capacity(self) -> None:
        if sum(len(entry.pending_runs) for entry in self.entries) >= MAX_PENDING_RUNS:
            raise InputError(f"{MAX_PENDING_RUNS} answers are pending; wait for one, or press Stop")

    def _submit_run(self, entry: ConversationEntry, prepare_input: Callable[[], Any]) -> None:
        control = RunControl()
        entry.pending_runs.add(control)
        self._executor.submit(self._execute_run, entry, prepare_input, control)

    def _execute_run(self, entry: ConversationEntry, prepare_input: Callable[[], Any], control: RunControl) -> None:
        turn = entry.turn
        turn.error = ""
        try:
            if control.drain_requested:
                raise GraphDrained(CANCELLED)
            deque(turn.stream_events(entry.graph, prepare_input(), _THREAD_CONFIG, control), maxlen=0)
            entry.is_answered = True
            turn.generate_direct_answer(self._graph_cache, control)
        except GraphDrained:
            turn.error = "stopped"
        except Exception as error:
            if not isinstance(error, CounterlensError):
                logger.exception("A run of the chat page failed")
            turn.error = format_error(error)
        finally:
            turn.revision += 1
            entry.pending_runs.discard(control)


def _build_question_input(turn: Turn, previous_turn: Turn | None, options: dict[str, Any]) -> dict[str, Any]:
    graph_input = {"question": turn.question, "images": turn.images, "options": options}
    is_repeated = previous_turn and (previous_turn.question, previous_turn.images) == (turn.question, turn.images)
    if previous_turn and is_repeated and "conversation" in previous_turn.state:
        # A retry or a comparison of methods must not see the previous answer to the same question.
        return graph_input | {"history": previous_turn.get_history()}
    return graph_input
