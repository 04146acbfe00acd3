"""`serve`, through the official OpenAI client."""

import base64
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.runnables import RunnableLambda
from pydantic import BaseModel

from counterlens import ChatCounterlens, Settings, build_graph
from counterlens.apps.server import middleware
from counterlens.apps.server.app import build_server
from counterlens.apps.server.sockets import bind_socket
from counterlens.decoders.loading import load_engine
from counterlens.errors import SetupError
from tests.scripted_model import ScriptedModel, create_scripted_chat
from tests.serving import (
    assert_image_variants_decoded,
    create_client,
    create_image_variants,
    get_request_images,
    record_requests,
    run_server,
    wait_until,
)

QUESTION = "What colour is the circle?"


@pytest.fixture(scope="module")
def settings(tiny_smolvlm):
    return Settings(model=tiny_smolvlm, method="red", rationale_tokens=6, answer_tokens=12)


@pytest.fixture(scope="module")
def url(settings):
    with run_server(build_server(ChatCounterlens(settings))) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return create_client(url)


@pytest.fixture(scope="module")
def request_body(photo):
    return create_request(encode_data_url(photo.read_bytes()))


@pytest.fixture(scope="module")
def expected(settings, photo):
    return build_graph(settings).invoke({"images": [photo], "question": QUESTION})


def encode_data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def create_request(*urls, text=QUESTION):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {
        "model": "counterlens",
        "messages": [{"role": "user", "content": [{"type": "text", "text": text}, *images]}],
    }


def get_answer(client, request, **options):
    return client.chat.completions.create(**request | options).choices[0].message.content


def get_request_count(url):
    return httpx.get(f"{url}/health").json()["requests"]


def test_completion_matches_graph_result(client, request_body, expected):
    response = client.chat.completions.create(**request_body)
    [choice] = response.choices
    assert (choice.message.content, choice.message.reasoning_content) == (expected["answer"], expected["rationale"])
    assert (choice.finish_reason, response.model) == ("length", "counterlens")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (expected["prompt_tokens"], 18)
    assert response.counterlens["confidence"] == pytest.approx(expected["confidence"], rel=1e-4)


def test_stream_sends_rationale_answer_and_usage(client, request_body, expected):
    *chunks, usage = client.chat.completions.create(**request_body, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == expected["rationale"]
    assert "".join(delta.content or "" for delta in deltas) == expected["answer"]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert not usage.choices and usage.usage.completion_tokens == 18
    with client.chat.completions.stream(**request_body, stop=expected["answer"][5:8]) as stream:
        assert stream.get_final_completion().choices[0].finish_reason == "stop"


def test_each_main_method_is_served_as_model(client, request_body):
    names = [model.id for model in client.models.list()]
    assert names[0] == "counterlens" and "counterlens-direct" in names
    assert client.models.retrieve("counterlens-vcd").id == "counterlens-vcd"
    direct = get_answer(client, request_body, model="counterlens-direct")
    assert direct == get_answer(client, request_body, extra_body={"rationale_weight": 0})
    assert client.chat.completions.create(**request_body | {"model": "gpt-4o"}).model == "counterlens"
    with pytest.raises(openai.NotFoundError, match="counterlens-red"):
        get_answer(client, request_body, model="counterlens-rde")


def test_response_contains_no_server_path(url, request_body, settings):
    text = httpx.post(f"{url}/v1/chat/completions", json=request_body | {"model": "counterlens-full"}, timeout=60).text
    assert json.loads(text)["counterlens"]["program"] and "/" not in text


def test_sampling_token_limit_and_response_format_apply(client, request_body):
    class Shape(BaseModel):
        color: Literal["red", "blue"]

    assert len(get_answer(client, request_body, max_completion_tokens=3)) <= 3
    assert get_answer(client, request_body, temperature=2, seed=1) == get_answer(
        client, request_body, temperature=2, seed=1
    )
    parsed = (
        client.chat.completions.parse(**request_body, response_format=Shape, max_tokens=40).choices[0].message.parsed
    )
    assert isinstance(parsed, Shape)


def test_concurrent_requests_match_sequential_requests(client, photo):
    files = [photo.read_bytes(), *(variant[0] for variant in create_image_variants().values())]
    requests = [
        create_request(*map(encode_data_url, files[n % 5 : n % 5 + n % 3]), text="Is it? " * (n + 1)) for n in range(16)
    ]
    with ThreadPoolExecutor(16) as executor:
        concurrent_answers = list(executor.map(lambda request: get_answer(client, request), requests))
    assert concurrent_answers == [get_answer(client, request) for request in requests]
    assert len(set(concurrent_answers)) > 8


def test_follow_up_reuses_encoded_image(client, request_body, settings):
    assistant_message = {"role": "assistant", "content": get_answer(client, request_body)}
    engine = load_engine(settings.model)
    encoded_count = engine.get_stats().encoded_images_total
    assert get_answer(
        client,
        request_body,
        messages=[*request_body["messages"], assistant_message, {"role": "user", "content": "And the square?"}],
    )
    assert engine.get_stats().encoded_images_total == encoded_count > 0


def test_every_image_format_is_decoded_correctly(client, settings, monkeypatch):
    requests = record_requests(settings.model, monkeypatch)
    get_answer(client, create_request(*(encode_data_url(variant[0]) for variant in create_image_variants().values())))
    assert_image_variants_decoded(get_request_images(requests[-1]))


@pytest.mark.parametrize("stream", [False, True])
def test_paths_and_urls_are_refused_by_default(client, photo, stream):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for reference in (str(photo), photo.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"):
            with pytest.raises(openai.BadRequestError, match=r"--image-folder|--fetch-urls"):
                client.chat.completions.create(**create_request(reference), stream=stream)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 1000}]}, "context"),
        ({"n": 2}, "n: "),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"frequency_penalty": 9}, "frequency_penalty"),
        ({"logprobs": True, "top_logprobs": 99}, "top_logprobs"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}}, "JSON schema"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, "JSON schema"),
        (create_request(encode_data_url(create_image_variants()["turned.jpg"][0][:-200])), "cut off"),
    ],
)
def test_invalid_request_gets_400_with_cause(client, request_body, overrides, error_pattern):
    with pytest.raises(openai.BadRequestError, match=error_pattern):
        get_answer(client, request_body | overrides)


BLOCK_KEYS = st.sampled_from(["type", "text", "image", "image_url", "url", "source", "data", "base64", "file", "value"])
BLOCK_TYPES = st.sampled_from(["text", "image", "image_url", "input_image", "file", "input_audio", "non_standard"])
JSON_VALUES = st.recursive(
    st.none() | st.integers() | BLOCK_KEYS,
    lambda inner: st.lists(inner) | st.dictionaries(BLOCK_KEYS, inner),
    max_leaves=4,
)


@given(BLOCK_TYPES, st.dictionaries(BLOCK_KEYS, JSON_VALUES, max_size=3))
def test_malformed_block_never_causes_server_error(client, block_type, block):
    try:
        assert get_answer(
            client, {"model": "counterlens", "messages": [{"role": "user", "content": [{"type": block_type} | block]}]}
        )
    except openai.APIStatusError as error:
        assert error.status_code == 400


def test_invalid_or_oversized_body_is_refused(url, monkeypatch):
    assert httpx.post(f"{url}/v1/chat/completions", content=b"{\xff").status_code == 400
    monkeypatch.setattr(middleware, "MAX_BODY_BYTES", 1000)
    for content in (b" " * 2000, iter([b" " * 600] * 2)):  # with its length declared, and without
        assert httpx.post(f"{url}/v1/chat/completions", content=content).status_code == 413


def test_foreign_host_or_origin_is_refused_without_api_key(url):
    for headers in ({"Host": "example.org"}, {"Origin": "https://example.org"}, {"Origin": "null"}):
        assert httpx.get(f"{url}/v1/models", headers=headers).status_code == 403
    assert httpx.get(f"{url}/v1/models", headers={"Host": "localhost:1", "Origin": "http://[::1]:3"}).status_code == 200


def test_api_key_is_required_except_for_health(settings, request_body, expected):
    with run_server(build_server(ChatCounterlens(settings), api_key="open sesame")) as url:
        assert get_answer(create_client(url, "open sesame"), request_body) == expected["answer"]
        with pytest.raises(openai.AuthenticationError):
            get_answer(create_client(url, "open"), request_body)
        assert httpx.get(f"{url}/v1/models").status_code == 401
        assert httpx.get(f"{url}/health").json()["status"] == "ok"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example.org"])
def test_non_loopback_host_requires_api_key(host):
    with pytest.raises(SetupError, match="needs a key"):
        bind_socket(host, 0, "")


def test_port_in_use_raises_setup_error(url):
    with pytest.raises(SetupError, match="--port"):
        bind_socket("127.0.0.1", int(url.rpartition(":")[2]), None)


def test_full_queue_returns_429_until_client_disconnects(settings, request_body):
    released = threading.Event()
    blocking_chat = ChatCounterlens(
        settings, rationale_model=RunnableLambda(lambda _: released.wait(60) and "It is red.")
    )
    with run_server(build_server(blocking_chat, queue_limit=1)) as url:
        with open_request(url, request_body):
            wait_until(lambda: get_request_count(url) == 1)
            with pytest.raises(openai.RateLimitError) as error_info:
                get_answer(create_client(url), request_body)
            assert error_info.value.response.headers["Retry-After"] == "1"
        wait_until(lambda: get_request_count(url) == 0)
        released.set()
        assert get_answer(create_client(url), request_body)


def open_request(url, request):
    connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    body = json.dumps(request)
    header = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((header + body).encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_client_disconnect_cancels_generation(request_body, stream):
    cancelled_event = threading.Event()

    def generate_until_cancelled(on_token):
        try:
            for _ in range(12_000):
                on_token("word ")
                time.sleep(0.01)
        except Exception:
            cancelled_event.set()
            raise

    model = ScriptedModel(generate_until_cancelled)
    with run_server(build_server(create_scripted_chat(model))) as url:
        with open_request(url, request_body | {"stream": stream}):
            wait_until(lambda: model.requests)
        wait_until(lambda: cancelled_event.is_set() and not get_request_count(url))


@pytest.mark.parametrize(
    ("rationale", "error_pattern"),
    [("", "502.*empty reply"), ("red " * 900, "^the input is longer")],
    ids=["early", "late"],
)
def test_error_is_status_before_stream_and_event_after(settings, request_body, rationale, error_pattern):
    chat = ChatCounterlens(settings, rationale_model=RunnableLambda(lambda _: rationale))
    with run_server(build_server(chat)) as url, pytest.raises(openai.APIError, match=error_pattern):
        list(create_client(url).chat.completions.create(**request_body, stream=True))


def test_served_real_model_works_as_remote_rationale_model(real_model, settings, photo, monkeypatch):
    command = ["serve", "--port", "0", "--model", real_model, "--method", "direct", "--answer-tokens", "24"]
    monkeypatch.setenv("COUNTERLENS_API_KEY", "a shared secret")
    monkeypatch.setenv("COUNTERLENS_REMOTE_KEY", "a shared secret")
    with subprocess.Popen([sys.executable, "-m", "counterlens", *command], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("serving at")).split()[-1]
            remote_settings = settings.model_copy(update={"rationale_model": "openai:counterlens", "remote_url": url})
            result = build_graph(remote_settings).invoke({"images": [photo], "question": QUESTION})
        finally:
            server.terminate()
    assert url.startswith("http://127.0.0.1:")
    assert result["writer"] == "openai:counterlens" and "red" in result["rationale"].lower()
