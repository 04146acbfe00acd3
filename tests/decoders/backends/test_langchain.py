"""The real provider packages against a loopback mock."""

import base64
import io
import json
import logging
import random
import re
import sys
import threading
import traceback
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from PIL import Image
from pydantic import ValidationError

from counterlens import Settings, build_graph
from counterlens.decoders.backends import langchain
from counterlens.decoders.backends.langchain import LangChainBackend, RemoteError
from counterlens.decoders.backends.message_converter import ProviderLimits, convert_prompt_to_messages
from counterlens.decoders.messages import Message, create_user_prompt
from counterlens.decoders.types import SamplingParams
from counterlens.errors import ContextLengthError, InputError, SetupError
from counterlens.images.loading import ImageInput
from tests.mock_providers import RATIONALE, MockProvider, create_openai_response

API_KEY = "sk-test-0123456789abcdef"
HOSTED_PROVIDERS = ["openai", "anthropic", "google"]
ALL_PROVIDERS = [*HOSTED_PROVIDERS, "ollama"]


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv(langchain.API_KEY_VARIABLE, API_KEY)
    monkeypatch.setattr(langchain, "INITIAL_RETRY_DELAY", 0.01)
    server = MockProvider()
    yield server
    server.close()


@pytest.fixture
def create_graph(tiny_smolvlm, provider):
    def build_remote_graph(rationale_model, checkpointer=None, **settings):
        remote_settings = {"rationale_model": f"{rationale_model}:m", "remote_url": provider.url}
        overrides = {"model": tiny_smolvlm, "method": "red", "rationale_tokens": 4, "answer_tokens": 4} | settings
        overrides |= remote_settings if isinstance(rationale_model, str) else {"rationale_model": rationale_model}
        return build_graph(Settings(**overrides), checkpointer)

    return build_remote_graph


@pytest.fixture
def question(photo):
    return {"images": [photo], "question": "What colour is the circle?"}


def get_sent_images(request):
    encoded = re.findall(r"[/_]9j[/_][\w+/=-]+", request["body"])  # a JPEG's header in base64
    return [Image.open(io.BytesIO(base64.urlsafe_b64decode(text + "=="))) for text in encoded]


@pytest.mark.parametrize("name", ALL_PROVIDERS)
def test_remote_rationale_conditions_local_answer(create_graph, provider, question, name):
    graph = create_graph(name)
    result = graph.invoke(question)
    assert (result["rationale"], result["writer"], result["rationale_tokens"]) == (RATIONALE, f"{name}:m", 7)
    # A supplied rationale has a higher default weight, so the comparison sets the remote rationale's.
    supplied = {"rationale": RATIONALE, "options": {"rationale_weight": result["rationale_weight"]}}
    assert result["rationale_weight"] > 0
    assert result["confidence"] == pytest.approx(graph.invoke(question | supplied)["confidence"], 1e-4)
    [request] = provider.requests
    assert question["question"] in request["body"] and API_KEY in request["key"]


@pytest.mark.parametrize("name", ALL_PROVIDERS)
def test_rate_limit_and_server_error_are_retried_and_logged(create_graph, provider, question, name, caplog):
    provider.script = [429, 500]
    with caplog.at_level(logging.INFO, langchain.__name__):
        assert create_graph(name).invoke(question)["rationale"] == RATIONALE
    assert caplog.text.count("retrying in") == 2 and "[key]" in caplog.text and API_KEY not in caplog.text
    assert len(provider.requests) == 3


@pytest.mark.parametrize("name", HOSTED_PROVIDERS)
@pytest.mark.parametrize(
    ("action", "attempts", "error_pattern"),
    [
        (429, 3, "failed 3 times.*429"),
        (500, 3, "failed 3 times.*500"),
        (401, 1, "failed: .*401"),
        (400, 1, "failed: .*400"),
        ("refuse", 1, "refused"),
        ("empty", 1, "empty reply"),
    ],
)
def test_only_transient_errors_are_retried(create_graph, provider, question, name, action, attempts, error_pattern):
    provider.script = [action] * 9
    with pytest.raises(RemoteError, match=f"{name}:m .*{error_pattern}"):
        create_graph(name).invoke(question)
    assert len(provider.requests) == attempts


@pytest.mark.parametrize("name", ALL_PROVIDERS)
def test_unresponsive_provider_times_out(create_graph, provider, question, name):
    provider.script = ["hang"] * 9
    with pytest.raises(RemoteError, match=r"(?i)failed 2 times.*timed? ?out"):
        create_graph(name, remote_timeout=0.2, remote_retries=1).invoke(question)


def test_timeout_applies_to_instance_without_timeout(create_graph, provider, question):
    provider.script = ["hang"]
    with pytest.raises(RemoteError, match=r"timed out after 0\.2 s"):
        create_graph(ChatOpenAI(model="m", base_url=provider.url, api_key=API_KEY), remote_timeout=0.2).invoke(question)


def test_instance_with_own_retries_gets_one_attempt(create_graph, provider, question):
    provider.script = [500] * 9
    provider.retry_after = "0.01"
    with pytest.raises(RemoteError):
        create_graph(ChatAnthropic(model="m", base_url=provider.url, api_key=API_KEY, max_retries=1)).invoke(question)
    assert len(provider.requests) == 2


@pytest.mark.parametrize(("action", "retry_after"), [("no credit", "0"), (429, "3600")])
def test_exhausted_quota_and_long_retry_after_are_not_retried(create_graph, provider, question, action, retry_after):
    provider.script = [action]
    provider.retry_after = retry_after
    with pytest.raises(RemoteError, match="429"):
        create_graph("openai").invoke(question)
    assert len(provider.requests) == 1


def test_fallback_is_reported_and_calls_remote_model_once(create_graph, provider, question, tiny_smolvlm):
    provider.script = [401]
    overrides = {"method": "full", "rationale_kind": "scene-graph"}  # cut off, so it fails its check and is rewritten
    result = create_graph("openai", remote_fallback=True, **overrides).invoke(question)
    local_result = build_graph(Settings(model=tiny_smolvlm, rationale_tokens=4, answer_tokens=4, **overrides)).invoke(
        question
    )
    assert (result["writer"], result["rationale"], result["answer"]) == (
        "own",
        local_result["rationale"],
        local_result["answer"],
    )
    assert re.match("fallback: .*openai:m failed.*401", result["notes"][0])
    assert len(provider.requests) == 1


def test_batch_sends_requests_concurrently(create_graph, provider, question):
    provider.barrier = threading.Barrier(16)  # opens only when all sixteen wait at once
    results = create_graph("openai", remote_retries=0).batch([question] * 16)
    assert [result["rationale"] for result in results] == [RATIONALE] * 16


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("rationale_model", ["openai", "anthropic", "google", ChatOpenAI, ChatAnthropic])
def test_api_key_is_redacted_from_errors_logs_traces_and_checkpoints(
    create_graph, provider, question, tmp_path, caplog, monkeypatch, rationale_model, fallback
):
    provider.script = [401]
    traces = RunCollectorCallbackHandler()
    if not isinstance(rationale_model, str):
        monkeypatch.delenv(langchain.API_KEY_VARIABLE)
        rationale_model = rationale_model(model="m", base_url=provider.url, api_key=API_KEY)
    with caplog.at_level(logging.INFO), SqliteSaver.from_conn_string(str(tmp_path / "threads")) as saver:
        graph = create_graph(rationale_model, saver, remote_fallback=fallback)
        try:
            outcome = str(graph.invoke(question, {"configurable": {"thread_id": "1"}, "callbacks": [traces]}))
        except RemoteError:
            outcome = traceback.format_exc()
    assert API_KEY in provider.requests[0]["key"] and "[key]" in outcome
    checkpoint_text = b"".join(file.read_bytes() for file in tmp_path.iterdir()).decode("latin-1")
    assert "[key]" in checkpoint_text and "[key]" in serialize_runs(traces.traced_runs)
    assert API_KEY not in outcome + caplog.text + checkpoint_text + serialize_runs(traces.traced_runs)


def serialize_runs(runs):
    return "".join(
        f"{run.inputs}{run.outputs}{run.error}{run.extra}{run.serialized}{serialize_runs(run.child_runs)}"
        for run in runs
    )


def test_provider_key_is_not_sent_to_custom_url(create_graph, provider, question, monkeypatch):
    monkeypatch.delenv(langchain.API_KEY_VARIABLE)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    create_graph("openai").invoke(question)
    assert API_KEY not in provider.requests[0]["key"]


def test_url_with_credentials_is_refused_without_quoting_them():
    with pytest.raises(ValidationError, match="leave credentials") as error_info:
        Settings(rationale_model="openai:m", remote_url=f"http://me:{API_KEY}@localhost/v1")
    assert API_KEY not in str(error_info.value)


@pytest.mark.parametrize(("name", "edge"), [("openai", 2048), ("anthropic", 1568), ("google", 3072), ("ollama", 1568)])
def test_images_are_sent_upright_resized_and_without_exif(create_graph, provider, tmp_path, name, edge):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a camera"
    Image.new("RGB", (4000, 400), "red").save(tmp_path / "wide.jpg", exif=exif)
    history = [{"role": "user", "text": "", "images": [tmp_path / "wide.jpg"]}, {"role": "assistant", "text": "Red."}]
    create_graph(name).invoke({"history": history, "question": "Which red?"})
    [sent_image] = get_sent_images(provider.requests[0])
    assert sent_image.size == (round(edge / 10), edge) and not sent_image.getexif()


@pytest.mark.parametrize(("settings", "options"), [({"image_edge": 96}, {}), ({}, {"image_edge": 96})])
def test_explicit_image_edge_limits_sent_images(create_graph, provider, question, settings, options):
    create_graph("openai", **settings).invoke(question | {"options": options})
    [sent_image] = get_sent_images(provider.requests[0])
    assert sent_image.size == (96, 64)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 4), st.integers(2_000, 50_000))
def test_converted_images_fit_limits(width, height, count, max_bytes):
    image = ImageInput.from_pil(Image.frombytes("RGB", (width, height), random.Random(0).randbytes(3 * width * height)))
    prompt = (Message("user", (image,) * count), Message("assistant", ("",)), *create_user_prompt("And?"))
    messages = convert_prompt_to_messages(prompt, ProviderLimits(128, max_bytes, 2_060_000, 4))
    sizes = [len(block["base64"]) for block in messages[0]["content"]]
    assert len(messages) == 2 and len(sizes) == count and max(sizes) <= max_bytes and sum(sizes) <= 60_000


def test_too_many_images_raise_input_error(photo):
    with pytest.raises(InputError, match="limit of 2"):
        convert_prompt_to_messages(
            create_user_prompt(*[ImageInput.read(photo)] * 3), ProviderLimits(128, 10**6, 10**7, 2)
        )


def test_remote_model_answers_single_stream_methods(provider, question):
    settings = Settings(model="anthropic:m", remote_url=provider.url, method="cot")
    assert build_graph(settings).invoke(question)["answer"] == RATIONALE
    assert f"Context: {RATIONALE}" in provider.requests[1]["body"]
    with pytest.raises(ValidationError, match="needs a local model"):
        Settings(model="anthropic:m", method="red")


def test_any_chat_model_can_generate_rationale(create_graph, question):
    assert create_graph(FakeListChatModel(responses=["It is red."])).invoke(question)["rationale"] == "It is red."


def test_setup_errors_name_next_step(tiny_smolvlm, question, monkeypatch):
    def invoke_with_rationale_model(name):
        build_graph(Settings(model=tiny_smolvlm, rationale_model=name)).invoke(question)

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(SetupError, match="provider:name"):
        invoke_with_rationale_model("gpt")
    with pytest.raises(SetupError, match="OPENAI_API_KEY"):
        invoke_with_rationale_model("openai:m")
    monkeypatch.setitem(sys.modules, "langchain_anthropic", None)
    with pytest.raises(SetupError, match=r"pip install 'counterlens\[remote\]'"):
        invoke_with_rationale_model("anthropic:m")


SCHEMA = {"type": "object", "properties": {"color": {"type": "string"}}, "required": ["color"]}
SAMPLING_PARAMS = SamplingParams(17, temperature=0.25, seed=5, stop=("END",), schema=SCHEMA, frequency_penalty=0.5)


def create_backend(provider, name):
    return LangChainBackend.from_model(name if ":" in name else f"{name}:m", provider.url)


def get_request_body(provider, index=-1):
    return json.loads(provider.requests[index]["body"])


def create_openai_action(text, finish_reason="stop"):
    response = create_openai_response(text, is_refusal=False)
    response["choices"][0]["finish_reason"] = finish_reason
    return 200, response


@pytest.mark.parametrize(
    ("name", "section", "expected", "schema_path"),
    [
        (
            "openai",
            None,
            {"max_completion_tokens": 17, "temperature": 0.25, "seed": 5, "stop": ["END"], "frequency_penalty": 0.5},
            ["response_format", "json_schema", "schema"],
        ),
        (
            "anthropic",
            None,
            {"max_tokens": 17, "temperature": 0.25, "stop_sequences": ["END"]},
            ["output_config", "format", "schema"],
        ),
        (
            "google",
            "generationConfig",
            {"maxOutputTokens": 17, "temperature": 0.25, "seed": 5, "stopSequences": ["END"], "frequencyPenalty": 0.5},
            ["generationConfig", "responseJsonSchema"],
        ),
        (
            "ollama",
            "options",
            {"num_predict": 17, "temperature": 0.25, "seed": 5, "stop": ["END"], "frequency_penalty": 0.5},
            ["format"],
        ),
    ],
)
def test_sampling_params_and_schema_reach_provider(provider, name, section, expected, schema_path):
    create_backend(provider, name).generate(create_user_prompt("Which color?"), SAMPLING_PARAMS)
    body = get_request_body(provider)
    assert expected.items() <= (body[section] if section else body).items()
    assert reduce(getitem, schema_path, body)["properties"] == SCHEMA["properties"]


def test_settings_and_per_call_options_reach_remote_answering_model(provider, question):
    settings = Settings(model="openai:m", remote_url=provider.url, method="direct", answer_tokens=9, seed=3)
    build_graph(settings).invoke(question | {"options": {"json_schema": SCHEMA}})
    body = get_request_body(provider)
    assert (body["max_completion_tokens"], body["temperature"], body["seed"]) == (9, 0, 3)
    assert body["response_format"]["json_schema"]["schema"] == SCHEMA


def test_instance_keeps_its_settings_unless_request_overrides_them(provider):
    backend = LangChainBackend.from_model(
        ChatOpenAI(model="m", base_url=provider.url, api_key=API_KEY, temperature=0.7, max_tokens=999)
    )
    for sampling_params, expected in [(SamplingParams(), (0.7, 999)), (SAMPLING_PARAMS, (0.25, 17))]:
        backend.generate(create_user_prompt("Hi"), sampling_params)
        body = get_request_body(provider)
        assert (body["temperature"], body["max_completion_tokens"]) == expected


def test_reasoning_model_that_reaches_the_limit_is_retried_with_more_tokens(provider):
    provider.script = [create_openai_action("", "length")]
    assert create_backend(provider, "openai").generate(create_user_prompt("Hi"), SamplingParams(8)).text == RATIONALE
    token_limits = [get_request_body(provider, index)["max_completion_tokens"] for index in (0, 1)]
    assert token_limits == [8, 8 + langchain.REASONING_TOKENS]


def test_refused_temperature_is_omitted(provider):
    provider.script = [(400, {"error": {"message": "Unsupported value: 'temperature' does not support 0.25"}})]
    assert create_backend(provider, "openai").generate(create_user_prompt("Hi"), SAMPLING_PARAMS).text == RATIONALE
    assert "temperature" not in get_request_body(provider) and get_request_body(provider)["seed"] == 5
    chat_model = ChatOpenAI(model="m", base_url=provider.url, api_key=API_KEY, profile={"temperature": False})
    LangChainBackend.from_model(chat_model).generate(create_user_prompt("Hi"), SAMPLING_PARAMS)
    assert "temperature" not in get_request_body(provider) and len(provider.requests) == 3


def test_truncated_json_is_reported_as_cut_off(provider):
    provider.script = [create_openai_action('{"color": "re', "length")]
    output = create_backend(provider, "openai").generate(create_user_prompt("Hi"), SAMPLING_PARAMS)
    assert (output.text, output.cut_off) == ('{"color": "re', True)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>\nMaybe blue.\n</think>\n\nIt is red.", "It is red."),
        ("Maybe blue.\n</think>\n\nIt is red.", "It is red."),
        ("The sign says <think>big</think>\nin red.", "The sign says <think>big</think>\nin red."),
    ],
)
def test_leading_thought_is_removed(reply, expected):
    backend = LangChainBackend.from_model(FakeListChatModel(responses=[reply]))
    assert backend.generate(create_user_prompt("Hi"), SamplingParams()).text == expected


@pytest.mark.parametrize(("delay", "expected_log"), [("8s", "retrying in 8.0 s"), ("1.5s", "retrying in 1.5 s")])
def test_gemini_retry_delay_in_body_is_honored(provider, caplog, delay, expected_log):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]
    error = {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "quota", "details": details}
    provider.script = [(429, {"error": error})]
    provider.retry_after = None

    def cancel_during_delay(text):
        if "retrying in" in caplog.text:
            raise InterruptedError

    with caplog.at_level(logging.INFO, langchain.__name__), pytest.raises(InterruptedError):
        create_backend(provider, "google").generate(create_user_prompt("Hi"), SamplingParams(), cancel_during_delay)
    assert expected_log in caplog.text and len(provider.requests) == 1


def test_provider_context_overflow_raises_context_length_error(provider):
    provider.script = [(400, {"error": {"code": "context_length_exceeded", "message": "too long"}})]
    with pytest.raises(ContextLengthError, match="too long"):
        create_backend(provider, "openai").generate(create_user_prompt("Hi"), SamplingParams())


def test_ollama_gets_image_markers_and_a_context_that_fits(provider, photo):
    image = ImageInput.read(photo)
    backend = create_backend(provider, "ollama")
    backend.generate(create_user_prompt("V:", image, "A: [img] red", *["V:", image] * 4, "A:"), SamplingParams())
    body = get_request_body(provider)
    [message] = body["messages"]
    assert message["content"].split() == ["V:", "[img]", "A:", "[\u200bimg]", "red", *["V:", "[img]"] * 4, "A:"]
    assert len(message["images"]) == 5 and body["options"]["num_ctx"] == 8192
    backend.generate(create_user_prompt(image, "What?"), SamplingParams())
    body = get_request_body(provider)
    assert (body["messages"][0]["content"], body["options"]["num_ctx"]) == ("What?", 4096)
