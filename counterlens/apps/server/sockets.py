"""Binds the server's socket before any model loads, and creates the uvicorn server."""

import ipaddress
import os
import socket
from typing import Any

from counterlens.errors import SetupError

API_KEY_VARIABLE = "COUNTERLENS_API_KEY"
SHUTDOWN_TIMEOUT = 300  # seconds that requests in flight have to finish after SIGTERM


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost"."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind_socket(host: str, port: int, api_key: str | None) -> socket.socket:
    """Bind to `host` and `port` without listening, so that connections are refused while the model loads.

    A `host` other than loopback requires `api_key`.
    """
    if not (api_key or is_loopback(host)):
        raise SetupError(f"host {host}: other machines could reach it, so it needs a key; set {API_KEY_VARIABLE}")
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        server_socket = socket.socket(family, socket_type, protocol)
        if os.name == "posix":  # on Windows this would let two servers share the port
            server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server_socket.bind(address)
    except OSError as error:
        raise SetupError(f"{host}:{port}: {error.strerror}; choose another --host or --port") from error
    return server_socket


def get_socket_url(server_socket: socket.socket) -> str:
    """Return the HTTP URL of the bound `server_socket`."""
    host, port = server_socket.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_uvicorn_server(app: Any) -> Any:
    """Return a uvicorn server for `app`. It writes no access log."""
    import uvicorn

    return uvicorn.Server(
        uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT)
    )
