"""`serve`: the HTTP server."""

from pathlib import Path
from typing import Annotated

import typer

from counterlens.apps.cli.options import with_settings
from counterlens.apps.cli.terminal import console
from counterlens.apps.server.sockets import API_KEY_VARIABLE, bind_socket, create_uvicorn_server, get_socket_url
from counterlens.errors import import_extra
from counterlens.graph.settings import Settings

commands = typer.Typer()

HostOption = Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
ApiKeyOption = Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE, help="The key that clients must give.")]


@commands.command()
@with_settings
def serve(
    settings: Settings,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8000,
    api_key: ApiKeyOption = None,
    queue: Annotated[int, typer.Option(min=1, help="Requests in progress or waiting; one more gets 429.")] = 64,
    image_folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Let requests name image files in this directory.")
    ] = None,
    fetch_urls: Annotated[
        bool, typer.Option("--fetch-urls", help="Let requests name image URLs, on any host that this machine reaches.")
    ] = False,
) -> None:
    """Serve OpenAI-compatible chat completions."""
    for module in ("fastapi", "prometheus_client", "sse_starlette", "uvicorn"):
        import_extra(module, "serve")
    server_socket = bind_socket(host, port, api_key)
    with console.status("loading the model"):
        from counterlens.apps.server.app import build_server
        from counterlens.integrations.chat_model import ChatCounterlens

        chat_model = ChatCounterlens(settings, image_folder=image_folder, fetch_urls=fetch_urls)
        chat_model.graph_cache.warm_up()
    server_socket.listen()
    console.print(f"serving at {get_socket_url(server_socket)}/v1")
    create_uvicorn_server(build_server(chat_model, api_key, queue)).run([server_socket])
