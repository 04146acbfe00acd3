"""What the chat page and the review page share: access control, response headers, errors and static files."""

import base64
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security.utils import get_authorization_scheme_param
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterlens.apps.server.middleware import LocalhostMiddleware, compare_keys, read_body
from counterlens.errors import CounterlensError, format_error

_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",  # Keeps users' images and text out of the browser's disk cache.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class PasswordMiddleware:
    """Requires HTTP Basic authentication with any user name, and `api_key` as the password."""

    app: ASGIApp
    api_key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and not compare_keys(_get_password(Headers(scope=scope)), self.api_key):
            challenge = {"WWW-Authenticate": 'Basic realm="counterlens", charset="UTF-8"'}
            app = PlainTextResponse("Sign in with any name, and the server's key as the password.", 401, challenge)
        await app(scope, receive, send)


@dataclass
class ResponseHeadersMiddleware:
    """Adds the caching and content-security headers to every response."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        await self.app(scope, receive, send_with_headers)


def create_page_app(api_key: str | None, lifespan: Any = None) -> FastAPI:
    """Return an app that serves the static files. It requires `api_key`, or answers only localhost if that is None."""
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    app.add_middleware(ResponseHeadersMiddleware)
    if api_key:
        app.add_middleware(PasswordMiddleware, api_key)
    else:
        app.add_middleware(LocalhostMiddleware)
    for error_type in (CounterlensError, ValidationError, OSError):
        app.add_exception_handler(error_type, _create_error_response)
    return app


async def parse_json_body[Body: BaseModel](request: Request, body_type: type[Body]) -> Body:
    """Read the body of `request`, up to the size limit, as `body_type`."""
    # A form on another site can make a signed-in browser send a POST, but not one of this content type.
    if request.headers.get("content-type", "").partition(";")[0] != "application/json":
        raise HTTPException(415, "the request's Content-Type must be application/json")
    return body_type.model_validate_json(await read_body(request))


def _create_error_response(_request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": format_error(error)}, 500 if isinstance(error, OSError) else 400)


def _get_password(headers: Headers) -> str:
    scheme, credentials = get_authorization_scheme_param(headers.get("authorization"))
    try:
        return base64.b64decode(credentials).decode().partition(":")[2] if scheme.lower() == "basic" else ""
    except ValueError:
        return ""
