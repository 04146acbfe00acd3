"""Memory, disk, metrics and shutdown of the server."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from counterlens import ChatCounterlens, image_block
from counterlens.apps.server.admission import SMALL_BODY_BYTES, AdmissionController
from counterlens.apps.server.app import build_server
from tests.scripted_model import ScriptedModel, create_scripted_chat
from tests.serving import run_server, wait_until

REQUEST = {"messages": [{"role": "user", "content": "Hello?"}]}
LARGE_BODY_BYTES = 2 * SMALL_BODY_BYTES
# Each completion waits for a line on standard input.
SERVER_SCRIPT = """
import sys
from counterlens.apps.server.app import build_server
from counterlens.apps.server.sockets import bind_socket, create_uvicorn_server, get_socket_url
from tests.scripted_model import ScriptedModel, create_scripted_chat

def complete_after_input(on_token):
    on_token(" ")
    print("started", flush=True)
    sys.stdin.readline()
    return "Finished."

app = build_server(create_scripted_chat(ScriptedModel(complete_after_input)))
server_socket = bind_socket("127.0.0.1", 0, None)
server_socket.listen()
print(get_socket_url(server_socket), flush=True)
create_uvicorn_server(app).run([server_socket])
"""


def post_request(url, request=REQUEST, body_bytes=0):
    return httpx.post(f"{url}/v1/chat/completions", content=json.dumps(request).ljust(body_bytes), timeout=120)


def get_metric(url, name, **labels):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def test_nothing_of_a_request_stays_on_disk(tiny_smolvlm, tmp_path, monkeypatch):
    chat = ChatCounterlens(model=tiny_smolvlm, method="red", rationale_tokens=2, max_tokens=2)
    chat.graph_cache.warm_up()
    monkeypatch.setenv("COUNTERLENS_CACHE", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    data_url = "data:{mime_type};base64,{base64}".format(**image_block(Image.effect_noise((64, 64), 50)))
    image = {"type": "image_url", "image_url": data_url}
    with run_server(build_server(chat)) as url:
        for text, expected_status in [("What is it?", 200), ("word " * 1000, 400)]:
            content = [image, {"type": "text", "text": text}]
            assert (
                post_request(url, {"messages": [{"role": "user", "content": content}]}).status_code == expected_status
            )
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_large_requests_wait_for_the_byte_limit_and_small_ones_proceed():
    release_event = threading.Event()
    model = ScriptedModel(*[lambda on_token: release_event.wait(120) and "Large."] * 2, "Done.")
    app = build_server(create_scripted_chat(model), max_bytes_in_flight=2 * LARGE_BODY_BYTES)
    with run_server(app) as url, ThreadPoolExecutor(6) as executor:
        futures = [executor.submit(post_request, url, body_bytes=LARGE_BODY_BYTES) for _ in range(6)]
        try:
            wait_until(lambda: get_metric(url, "counterlens_requests_in_flight") == 6 and len(model.completions) == 1)
            assert get_metric(url, "counterlens_request_bytes_in_flight") == 2 * LARGE_BODY_BYTES
            assert post_request(url).status_code == 200 and len(model.requests) == 3
        finally:
            release_event.set()
        assert [future.result().status_code for future in futures] == [200] * 6
        wait_until(lambda: get_metric(url, "counterlens_request_bytes_in_flight") == 0)


async def test_cancelled_waiter_does_not_block_the_next():
    controller = AdmissionController(max_requests=3, max_bytes=LARGE_BODY_BYTES)

    async def reserve_bytes():
        async with controller.admit_request() as reservation:
            await reservation.acquire(LARGE_BODY_BYTES)

    async with controller.admit_request() as reservation:
        await reservation.acquire(LARGE_BODY_BYTES)
        first_task, second_task = (asyncio.create_task(reserve_bytes()) for _ in range(2))
        await asyncio.sleep(0)
        first_task.cancel()
        assert not second_task.done()
    await asyncio.wait_for(second_task, 60)
    assert (controller.request_count, controller.reserved_bytes) == (0, 0)


def test_metrics_count_requests_tokens_and_engine_work(tiny_smolvlm):
    with run_server(build_server(ChatCounterlens(model=tiny_smolvlm, method="direct", max_tokens=4))) as url:
        usage = post_request(url).json()["usage"]
        post_request(url, REQUEST | {"stream": True})
        post_request(url, REQUEST | {"n": 2})
        wait_until(lambda: get_metric(url, "counterlens_request_duration_seconds_count") == 3)
        assert [get_metric(url, "counterlens_requests_total", status=status) for status in ("200", "400")] == [2, 1]
        assert get_metric(url, "counterlens_time_to_first_token_seconds_count") == 1
        for token_type in ("prompt", "completion"):
            assert get_metric(url, "counterlens_tokens_total", type=token_type) == 2 * usage[f"{token_type}_tokens"]
        assert "counterlens_engine_" in httpx.get(f"{url}/metrics").text


def is_port_closed(url):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM")
def test_requests_in_flight_finish_after_sigterm():
    command = [sys.executable, "-c", SERVER_SCRIPT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ThreadPoolExecutor(2) as executor, subprocess.Popen(command, cwd=Path(__file__).parents[3], **pipes) as server:
        try:
            url = server.stdout.readline().strip()
            futures = []
            for stream in (False, True):
                futures.append(executor.submit(post_request, url, REQUEST | {"stream": stream}))
                assert server.stdout.readline() == "started\n"
            server.send_signal(signal.SIGTERM)
            wait_until(lambda: is_port_closed(url))
            with pytest.raises(subprocess.TimeoutExpired):
                server.wait(3)
            server.communicate("\n\n", timeout=120)
        finally:
            server.kill()
        response, stream = (future.result() for future in futures)
    assert response.json()["choices"][0]["message"]["content"].strip() == "Finished."
    assert "Finished." in stream.text and stream.text.endswith("data: [DONE]\n\n")
