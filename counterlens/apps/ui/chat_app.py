"""The HTTP routes of the chat page."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from cachetools import TTLCache
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ConfigDict, Field
from sse_starlette import EventSourceResponse

from counterlens.apps.reports.thumbnails import encode_thumbnail
from counterlens.apps.server.middleware import MAX_BODY_BYTES, read_body
from counterlens.apps.ui.annotated_image import encode_annotated_image
from counterlens.apps.ui.conversation import MAX_TURNS, Conversation, ConversationEntry, UnknownUploadError
from counterlens.apps.ui.evidence import arrange_evidence
from counterlens.apps.ui.view import CardControls, render_saved_page, render_template, render_turn
from counterlens.apps.ui.web import create_page_app, parse_json_body
from counterlens.graph.graph_cache import GraphCache
from counterlens.graph.inputs import MAX_CHARACTERS
from counterlens.images.loading import ImageInput
from counterlens.runtime.caches import MIB

CONVERSATION_TTL_SECONDS = 6 * 3600
MAX_CONVERSATION_CACHE_BYTES = 1024 * MIB
_CONVERSATION_OVERHEAD_BYTES = 8 * MIB  # An allowance for thumbnails and graph state.
_FRAME_SECONDS = 0.08  # Tokens can arrive faster than a browser should redraw.
_HEARTBEAT_SECONDS = 5
_PREVIEW_EDGE = 160

router = APIRouter(prefix="/conversations/{conversation_id}")


class QuestionBody(BaseModel):
    """A new question. `uploads` are digests that the upload route returned."""

    model_config = ConfigDict(extra="forbid")

    question: str = Field(max_length=MAX_CHARACTERS)
    uploads: list[str] = []
    method: str
    rationale_kind: str | None = None


class RedoBody(BaseModel):
    """A request for a new answer. A `rationale_weight` of null resets λ, and an absent one keeps it."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    rationale: str | None = None
    rationale_weight: float | None = Field(default=None, ge=0, le=1000)


class ConversationStore:
    """The conversations by ID, with a time to live and a total size limit. Use it on the event loop only.

    Args:
        graph_cache: The graphs that the conversations share.
    """

    def __init__(self, graph_cache: GraphCache) -> None:
        self.graph_cache = graph_cache
        self._conversations: TTLCache[str, Conversation] = TTLCache(
            MAX_CONVERSATION_CACHE_BYTES,
            CONVERSATION_TTL_SECONDS,
            # The checkpointer holds a second copy of each upload.
            getsizeof=lambda conversation: 2 * conversation.upload_bytes + _CONVERSATION_OVERHEAD_BYTES,
        )

    def get_conversation(self, conversation_id: str, *, create: bool) -> Conversation:
        """Return the conversation and renew its time to live. An unknown ID gives an empty one, stored if `create`."""
        conversation = self._conversations.get(conversation_id)
        if conversation is None:
            conversation = Conversation(self.graph_cache)
            if not create:
                return conversation
        self._conversations[conversation_id] = conversation
        return conversation

    def delete_conversation(self, conversation_id: str) -> None:
        """Cancel the runs of the conversation `conversation_id`, and discard it."""
        if conversation := self._conversations.pop(conversation_id, None):
            conversation.cancel_runs()

    def close(self) -> None:
        """Delete every conversation."""
        for conversation_id in list(self._conversations):
            self.delete_conversation(conversation_id)


def build_chat_app(graph_cache: GraphCache, api_key: str | None = None) -> FastAPI:
    """Return the chat page's ASGI app.

    Args:
        graph_cache: The graphs that answer. Each conversation adds its own in-memory checkpointer.
        api_key: The password. If it is None, only requests from and for localhost are answered.
    """
    store = ConversationStore(graph_cache)

    @asynccontextmanager
    async def close_store_on_shutdown(_app: FastAPI) -> AsyncIterator[None]:
        yield
        store.close()

    app = create_page_app(api_key, close_store_on_shutdown)
    app.state.store = store
    app.include_router(router)
    limits = {"upload_bytes": MAX_BODY_BYTES, "turns": MAX_TURNS}
    page = render_template("chat.html", settings=graph_cache.settings, methods=graph_cache.methods, limits=limits)

    @app.get("/")
    async def get_page() -> HTMLResponse:
        return HTMLResponse(page)

    return app


async def _get_store(request: Request) -> ConversationStore:
    return request.app.state.store


# The browser generates the ID. It is the only secret that separates one user's conversation from another's.
ConversationId = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]
Store = Annotated[ConversationStore, Depends(_get_store)]


async def _get_conversation(conversation_id: ConversationId, store: Store) -> Conversation:
    return store.get_conversation(conversation_id, create=False)


CurrentConversation = Annotated[Conversation, Depends(_get_conversation)]


async def _get_entry(conversation: CurrentConversation, turn_id: str) -> ConversationEntry:
    for entry in conversation.entries:
        if entry.id == turn_id:
            return entry
    raise HTTPException(404, "the server no longer has this answer; ask the question again")


CurrentEntry = Annotated[ConversationEntry, Depends(_get_entry)]


@router.put("/uploads")
async def add_upload(conversation_id: ConversationId, store: Store, name: str, request: Request) -> dict[str, str]:
    """Validate and keep the file in the request body. A multipart body would be spooled to disk, so it is raw."""
    upload = ImageInput(await read_body(request), name)
    preview_url = await asyncio.to_thread(encode_thumbnail, upload, _PREVIEW_EDGE)
    store.get_conversation(conversation_id, create=True).add_upload(upload)
    return {"digest": upload.digest, "preview": preview_url}


@router.post("/turns")
async def add_turn(conversation: CurrentConversation, store: Store, request: Request) -> dict[str, str]:
    """Queue a question, and return the ID of its turn."""
    body = await parse_json_body(request, QuestionBody)
    if body.method not in store.graph_cache.methods:
        raise HTTPException(400, f"method must be one of {', '.join(store.graph_cache.methods)}")
    try:
        entry = conversation.submit_question(
            body.question, body.uploads, method=body.method, rationale_kind=body.rationale_kind
        )
    except UnknownUploadError as error:
        raise HTTPException(410, str(error)) from error
    return {"id": entry.id}


@router.post("/turns/{turn_id}/redo")
async def redo_turn(conversation: CurrentConversation, entry: CurrentEntry, request: Request) -> None:
    """Queue a new answer for the latest turn."""
    body = await parse_json_body(request, RedoBody)
    if "rationale_weight" in body.model_fields_set:
        conversation.rationale_weight = body.rationale_weight
    conversation.submit_redo(entry, body.rationale)


@router.delete("/runs")
async def cancel_runs(conversation: CurrentConversation) -> None:
    """Stop the answers that are pending."""
    conversation.cancel_runs()


@router.delete("")
async def delete_conversation(conversation_id: ConversationId, store: Store) -> None:
    """Discard the conversation and its uploads."""
    store.delete_conversation(conversation_id)


@router.get("/events")
async def get_events(conversation_id: ConversationId, conversation: CurrentConversation) -> EventSourceResponse:
    """Stream the cards: all of them first, then those that change, until no run is pending."""
    return EventSourceResponse(_stream_updates(conversation, f"conversations/{conversation_id}"))


@router.get("/turns/{turn_id}/thumbnails/{name}")
async def get_thumbnail(entry: CurrentEntry, name: str) -> Response:
    """Return a thumbnail that the turn's card refers to."""
    if name not in entry.thumbnails:
        raise HTTPException(404, "no such thumbnail")
    return Response(entry.thumbnails[name], media_type="image/jpeg")


@router.get("/turns/{turn_id}/answer.html")
def get_saved_page(entry: CurrentEntry) -> HTMLResponse:
    """Return the turn as a self-contained page."""
    return HTMLResponse(render_saved_page(entry.turn).encode(errors="replace"))


@router.get("/turns/{turn_id}/evidence.png")
def get_annotated_image(entry: CurrentEntry) -> Response:
    """Return the turn's images with the evidence drawn on them."""
    _, figures = arrange_evidence(entry.turn.images, entry.turn.state.get("evidence") or [])
    return Response(encode_annotated_image(figures), media_type="image/png")


async def _stream_updates(conversation: Conversation, conversation_url: str) -> AsyncIterator[str]:
    rendered_versions: dict[str, tuple[int, CardControls]] = {}
    next_heartbeat = 0.0
    while True:
        entries = conversation.entries
        # Read before rendering, so that the last event has the final state of every card.
        is_running = any(entry.pending_runs for entry in entries)
        cards = {}
        for entry in entries:
            controls = CardControls(
                url=f"{conversation_url}/turns/{entry.id}",
                is_running=bool(entry.pending_runs),
                is_latest=entry is entries[-1],
                can_redo=conversation.can_redo(entry),
                has_custom_weight=conversation.rationale_weight is not None,
            )
            version = (entry.turn.revision, controls)
            if rendered_versions.get(entry.id) != version:
                rendered_versions[entry.id] = version
                cards[entry.id] = await asyncio.to_thread(_render_card, entry, controls)
        if cards or not is_running or time.monotonic() >= next_heartbeat:
            next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
            yield json.dumps({"turnIds": [entry.id for entry in entries], "cards": cards, "isRunning": is_running})
        if not is_running:
            return
        await asyncio.sleep(_FRAME_SECONDS)


def _render_card(entry: ConversationEntry, controls: CardControls) -> str:
    def get_thumbnail_url(*thumbnail_arguments: Any) -> str:
        return f"{controls.url}/thumbnails/{entry.add_thumbnail(*thumbnail_arguments)}"

    return render_turn(entry.turn, get_thumbnail_url, controls)
