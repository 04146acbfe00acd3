"""ASGI middleware: authentication, and limits on concurrent requests and body size."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterlens.apps.server.admission import AdmissionController
from counterlens.apps.server.protocol import create_error_body
from counterlens.apps.server.sockets import is_loopback
from counterlens.runtime.caches import MIB

MAX_BODY_BYTES = 64 * MIB
BODY_TIMEOUT = 120

_NO_RESPONSE_STATUS = 499  # nginx's code for a request that its client closed


def create_error_response(status_code: int, message: str, code: str | None = None) -> JSONResponse:
    """Return a response with `status_code` and OpenAI's error body for `message` and `code`."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status_code)
    return JSONResponse(create_error_body(status_code, message, code), status_code, headers)


def compare_keys(provided_key: str, api_key: str) -> bool:
    """Compare `provided_key` with `api_key` in constant time."""
    return hmac.compare_digest(provided_key.encode(), api_key.encode())


@dataclass
class LocalhostMiddleware:
    """Refuses a non-loopback `Host` or `Origin`, with which a web page could reach this port through a browser."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            headers = Request(scope).headers
            urls = [f"//{headers.get('host', '')}", headers.get("origin", "//localhost")]
            if not all(map(_is_loopback_url, urls)):
                message = "without a key, only requests from and for localhost are answered; set --api-key"
                app = create_error_response(403, message)
        await app(scope, receive, send)


@dataclass
class ApiKeyMiddleware:
    """Requires `api_key` as a bearer token on every path except /health."""

    app: ASGIApp
    api_key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, provided_key = Request(scope).headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and compare_keys(provided_key, self.api_key)):
                app = create_error_response(401, "the key is missing or wrong; send it as 'Authorization: Bearer KEY'")
        await app(scope, receive, send)


@dataclass
class AdmissionMiddleware:
    """Holds each POST in `controller` until it is answered or its client disconnects, which cancels it.

    `on_response` receives each POST's status code and duration in seconds. The status is 499 if no response began.
    """

    app: ASGIApp
    controller: AdmissionController
    on_response: Callable[[int, float], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self.app(scope, receive, send)
            return
        scope["arrival_time"] = time.monotonic()
        status_code = _NO_RESPONSE_STATUS

        async def send_and_record(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            with suppress(ClientDisconnect):
                await self._handle_request(scope, receive, send_and_record)
        except HTTPException as error:
            await create_error_response(error.status_code, error.detail)(scope, receive, send_and_record)
        except asyncio.CancelledError:  # the shutdown timeout has expired
            if status_code == _NO_RESPONSE_STATUS:
                await create_error_response(503, "the server is shutting down")(scope, receive, send_and_record)
            raise
        finally:
            self.on_response(status_code, time.monotonic() - scope["arrival_time"])

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body_queue: asyncio.Queue[Message] = asyncio.Queue()
        max_length = int(request.headers.get("content-length", MAX_BODY_BYTES))  # a chunked body declares none
        _check_body_size(max_length)
        async with self.controller.admit_request() as reservation:
            await reservation.acquire(max_length)
            body = await read_body(request)
            reservation.resize(len(body))
            body_queue.put_nowait({"type": "http.request", "body": body})
            del body  # so that the app can free it once it is parsed
            # Once the body is read, `receive` can only report a disconnect.
            await _run_until(receive(), self.app(scope, body_queue.get, send))


async def read_body(request: Request) -> bytes:
    """Return the body of `request`. Raise 413 if it is over the size limit, and 408 after `BODY_TIMEOUT`."""
    _check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                _check_body_size(len(body))
    except TimeoutError as error:
        raise HTTPException(408, f"the request took over {BODY_TIMEOUT} s to arrive") from error
    return bytes(body)


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"the request is over {MAX_BODY_BYTES // MIB} MB; send smaller images")


async def _run_until(event: Awaitable[object], handler: Awaitable[None]) -> None:
    """Run `handler`, and cancel it if `event` completes first."""
    event_task = asyncio.ensure_future(event)
    handler_task = asyncio.ensure_future(handler)
    try:
        await asyncio.wait([event_task, handler_task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        event_task.cancel()
        handler_task.cancel()
    with suppress(asyncio.CancelledError):
        await handler_task


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
