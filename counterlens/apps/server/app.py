"""An OpenAI-compatible server over the chat model."""

import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException

from counterlens.apps.server.admission import MAX_BYTES_IN_FLIGHT, AdmissionController
from counterlens.apps.server.metrics import ServerMetrics
from counterlens.apps.server.middleware import (
    AdmissionMiddleware,
    ApiKeyMiddleware,
    LocalhostMiddleware,
    create_error_response,
)
from counterlens.apps.server.protocol import ChatCompletionRequest, CompletionBuilder, create_error_body
from counterlens.apps.server.sockets import SHUTDOWN_TIMEOUT
from counterlens.decoders.backends.langchain import RemoteError
from counterlens.errors import ContextLengthError, CounterlensError, InputError, format_error
from counterlens.integrations.chat_model import ChatCounterlens

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "counterlens"


def build_server(
    chat_model: ChatCounterlens,
    api_key: str | None = None,
    queue_limit: int = 64,
    max_bytes_in_flight: int = MAX_BYTES_IN_FLIGHT,
) -> FastAPI:
    """Return the ASGI app.

    Args:
        chat_model: Answers the requests.
        api_key: The bearer token that clients must send. Without it, only localhost is served.
        queue_limit: The maximum number of requests in flight.
        max_bytes_in_flight: The total size of the request bodies that are read at one time. Further ones wait.
    """
    app = FastAPI(openapi_url=None)  # FastAPI's docs pages load scripts from the web
    admission = AdmissionController(queue_limit, max_bytes_in_flight)
    metrics = ServerMetrics(admission, chat_model.graph_cache.context)
    registry = ModelRegistry(chat_model)
    app.add_middleware(AdmissionMiddleware, admission, metrics.record_response)
    if api_key:
        app.add_middleware(ApiKeyMiddleware, api_key)
    else:
        app.add_middleware(LocalhostMiddleware)
    app.add_exception_handler(HTTPException, lambda _, error: create_error_response(*_classify_error(error)))

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        return {"status": "ok", "requests": admission.request_count, "limit": admission.max_requests}

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.post("/v1/chat/completions")(CompletionHandler(chat_model, registry, metrics).create_completion)
    app.get("/v1/models")(registry.list_models)
    app.get("/v1/models/{name:path}")(registry.get_model_card)
    return app


class ModelRegistry:
    """The served model names: "counterlens" for `chat_model`'s settings, and "counterlens-METHOD" for each method."""

    def __init__(self, chat_model: ChatCounterlens) -> None:
        self.methods = {DEFAULT_MODEL: chat_model.settings.method}
        self.methods |= {f"{DEFAULT_MODEL}-{method}": method for method in chat_model.graph_cache.methods}
        self._created_at = int(time.time())

    def resolve_name(self, name: str) -> str:
        """Return the served name for `name`. Another provider's model name resolves to the default."""
        if name.startswith(f"{DEFAULT_MODEL}-") and name not in self.methods:
            raise HTTPException(404, f"there is no such model; the models are {', '.join(self.methods)}")
        return name if name in self.methods else DEFAULT_MODEL

    async def get_model_card(self, name: str) -> dict[str, Any]:
        """Return OpenAI's model object for `name`."""
        model_id = self.resolve_name(name)
        return {"id": model_id, "object": "model", "created": self._created_at, "owned_by": "counterlens"}

    async def list_models(self) -> dict[str, Any]:
        """Return OpenAI's list of model objects."""
        return {"object": "list", "data": [await self.get_model_card(name) for name in self.methods]}


@dataclass(frozen=True)
class CompletionHandler:
    """Answers chat completion requests with `chat_model`."""

    chat_model: ChatCounterlens
    registry: ModelRegistry
    metrics: ServerMetrics

    async def create_completion(self, request: Request) -> Response:
        """Return the response to `request`. An error before the first chunk of a stream is still an HTTP status."""
        try:
            # Not `request.body()`, which would keep the bytes until the response ends.
            body = ChatCompletionRequest.model_validate_json((await request.receive())["body"])
            model_name = self.registry.resolve_name(body.model or DEFAULT_MODEL)
            builder = CompletionBuilder(model_name)
            messages = body.to_langchain_messages()
            options: dict[str, Any] = body.get_options() | {"method": self.registry.methods[model_name]}
            if not body.stream:
                message = await self.chat_model.ainvoke(messages, **options)
                self.metrics.record_completion(message)
                return JSONResponse(builder.create_response(message))
            chunks = self.chat_model.astream(messages, **options)
            first_chunk = await anext(chunks)
        except Exception as error:
            return create_error_response(*_classify_error(error))
        self.metrics.record_first_chunk(time.monotonic() - request.scope["arrival_time"])
        events = self._stream_events(builder, first_chunk, chunks, body.include_usage)
        return EventSourceResponse(events, sep="\n", shutdown_grace_period=SHUTDOWN_TIMEOUT)

    async def _stream_events(
        self, builder: CompletionBuilder, first_chunk: Any, chunks: Any, include_usage: bool
    ) -> AsyncIterator[str]:
        chunk = first_chunk
        try:
            async with aclosing(chunks):
                while chunk is not None:
                    self.metrics.record_completion(chunk)
                    for event in builder.create_chunks(chunk, include_usage):
                        yield json.dumps(event)
                    chunk = await anext(chunks, None)
        except Exception as error:
            yield json.dumps(create_error_body(*_classify_error(error)))
        yield "[DONE]"


def _classify_error(error: Exception) -> tuple[int, str, str | None]:
    """Return the status code, the client's message and OpenAI's error code for `error`. An internal error is logged."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, None
    if isinstance(error, ContextLengthError):
        # LiteLLM searches the message for this wording, and LangChain searches it for the code.
        code = "context_length_exceeded"
        return 400, f"the input is longer than the model's context length ({code}): {error}", code
    if isinstance(error, InputError | ValidationError):
        return 400, format_error(error), None
    if isinstance(error, RemoteError):
        return 502, format_error(error), None
    exc_info = None if isinstance(error, CounterlensError) else error
    logger.error("a request failed: %s", format_error(error), exc_info=exc_info)
    return 500, "the server failed to answer; its log has the cause", None
