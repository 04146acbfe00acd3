"""`chat` and `review`: the commands that serve a page."""

from pathlib import Path
from typing import Annotated

import typer

from counterlens.apps.cli.options import with_settings
from counterlens.apps.cli.serving import ApiKeyOption, HostOption, PortOption
from counterlens.apps.cli.terminal import console
from counterlens.apps.server.sockets import bind_socket, create_uvicorn_server, get_socket_url
from counterlens.errors import import_extra
from counterlens.graph.settings import Settings

commands = typer.Typer()


@commands.command()
@with_settings
def chat(
    settings: Settings, host: HostOption = "127.0.0.1", port: PortOption = 7860, api_key: ApiKeyOption = None
) -> None:
    """Serve a chat page that shows each step, and marks the evidence on the picture."""
    _import_web_dependencies()
    server_socket = bind_socket(host, port, api_key)
    with console.status("loading the model"):
        from counterlens.apps.ui.chat_app import build_chat_app
        from counterlens.graph.graph_cache import GraphCache

        graph_cache = GraphCache(settings)
        graph_cache.warm_up()
    server_socket.listen()
    console.print(f"the chat page is at {get_socket_url(server_socket)}")
    create_uvicorn_server(build_chat_app(graph_cache, api_key)).run([server_socket])


@commands.command()
def review(
    table: Annotated[Path, typer.Argument(help="A table that `extract` wrote.")],
    host: HostOption = "127.0.0.1",
    port: PortOption = 7861,
    api_key: ApiKeyOption = None,
) -> None:
    """Serve a page on which to accept or correct a table's cells, starting with the least confident."""
    _import_web_dependencies()
    server_socket = bind_socket(host, port, api_key)
    from counterlens.apps.ui.review_app import build_review_app
    from counterlens.batch.extraction.table import ExtractionTable

    app = build_review_app(ExtractionTable.open(table), api_key)
    server_socket.listen()
    console.print(f"the review page is at {get_socket_url(server_socket)}")
    create_uvicorn_server(app).run([server_socket])


def _import_web_dependencies() -> None:
    for module_name in ("fastapi", "sse_starlette", "uvicorn"):
        import_extra(module_name, "chat")
