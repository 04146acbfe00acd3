"""The request shapes of OpenAI's client, LangChain, Open WebUI, LiteLLM and lmms-eval."""

import json
import math

import httpx
import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from counterlens import ChatCounterlens, GraphContext, Settings, image_block
from counterlens.apps.server.app import build_server
from counterlens.decoders.messages import get_prompt_images
from tests.fake_detector import ScriptedDetector
from tests.fake_local_model import FakeLocalModel
from tests.image_files import create_document
from tests.scripted_model import ScriptedModel, create_scripted_chat, get_prompt_text
from tests.serving import create_client, run_server

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather.", "parameters": PARAMETERS}}]
TOOL_CALL = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
TOOL_MESSAGE = {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Snow."}]}

REQUEST_OVERRIDES = {
    "open-webui tools": {"tools": TOOLS, "stream": True},
    "open-webui tools off": {"tools": TOOLS, "tool_choice": "none"},
    "open-webui advanced parameters": {
        **{"seed": -1, "top_p": 0, "top_k": 40, "min_p": 0.05, "repeat_penalty": 1.1, "reasoning_effort": "low"},
        **{"max_tokens": -1, "stop": [""], "logit_bias": {}, "metadata": {"chat_id": "1"}},
    },
    "open-webui continue": {"messages": [QUESTION, {"role": "assistant", "content": "It is"}]},
    "open-webui placeholder": {"messages": [QUESTION, {"role": "assistant", "content": ""}]},
    "open-webui trailing system message": {"messages": [QUESTION, {"role": "system", "content": "Be brief."}]},
    "litellm nulls": {
        **dict.fromkeys(["model", "tools", "tool_choice", "stop", "n", "seed", "logprobs", "response_format", "user"]),
        **{"stream": True, "stream_options": {"include_usage": None}},
    },
    "litellm echoed message": {
        "tools": [],
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "Snow.", "tool_calls": None, "provider_specific_fields": {}},
            {"role": "user", "content": [{"type": "text", "text": "Sure?", "cache_control": {"type": "ephemeral"}}]},
        ],
    },
    "litellm tool call without content": {
        "tools": [*TOOLS, {"type": "web_search"}],
        "parallel_tool_calls": False,
        "messages": [QUESTION, {"role": "assistant", "tool_calls": [TOOL_CALL]}, TOOL_MESSAGE],
    },
    "malformed earlier tool call": {
        "messages": [
            QUESTION,
            {"role": "assistant", "tool_calls": [TOOL_CALL | {"function": {"name": "f", "arguments": '{"ci'}}]},
            TOOL_MESSAGE,
        ],
    },
    "lmms-eval": {
        **{"model": "gpt-4o", "max_tokens": 4096, "temperature": 0},
        "messages": [{"role": "system", "content": [{"type": "text", "text": ""}]}, QUESTION],
    },
    "lmms-eval reasoning model": {"response_format": {"type": "text"}, "max_completion_tokens": 5000},
    "large seed": {"seed": 2**64 - 1, "temperature": 1},
}


@pytest.fixture(scope="module")
def model():
    return ScriptedModel()


@pytest.fixture(scope="module")
def scripted_client(model):
    with run_server(build_server(create_scripted_chat(model))) as url:
        yield create_client(url)


@pytest.fixture(scope="module")
def client(tiny_smolvlm):
    with run_server(build_server(ChatCounterlens(model=tiny_smolvlm, method="direct", max_tokens=24))) as url:
        yield create_client(url)


@pytest.fixture(scope="module")
def request_body(photo):
    image_url = {"url": "data:{mime_type};base64,{base64}".format(**image_block(photo)), "detail": "auto"}
    content = [{"type": "image_url", "image_url": image_url}, {"type": "text", "text": "What color is the circle?"}]
    return {"model": "counterlens", "messages": [{"role": "user", "content": content}]}


def get_answer(client, request_body, **overrides):
    return client.chat.completions.create(**request_body | overrides).choices[0].message.content


@pytest.mark.parametrize("name", REQUEST_OVERRIDES)
def test_client_request_shape_is_answered(scripted_client, model, request_body, name):
    model.completions = ["Snowy."]
    response = httpx.post(f"{scripted_client.base_url}chat/completions", json=request_body | REQUEST_OVERRIDES[name])
    assert response.status_code == 200 and '"content":"Snowy."' in response.text.replace(" ", "")


@pytest.mark.parametrize("stream", [False, True])
def test_openai_client_completes_tool_round_trip(scripted_client, model, stream):
    def get_choice(messages):
        body = {"model": "counterlens", "messages": messages, "tools": TOOLS}
        if not stream:
            return scripted_client.chat.completions.create(**body).choices[0]
        with scripted_client.chat.completions.stream(**body) as events:
            return events.get_final_completion().choices[0]

    model.completions = ['{"city": "Oslo"}', "It is snowing."]
    model.selections = ["get_weather"]
    choice = get_choice([QUESTION])
    [tool_call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, tool_call.function.name) == (
        "tool_calls",
        None,
        "get_weather",
    )
    assert json.loads(tool_call.function.arguments) == {"city": "Oslo"}
    choice = get_choice([QUESTION, choice.message, TOOL_MESSAGE | {"tool_call_id": tool_call.id}])
    assert (choice.finish_reason, choice.message.content) == ("stop", "It is snowing.")
    assert 'get_weather({"city": "Oslo"}) returned: Snow.' in get_prompt_text(model.requests[-1][0])


@pytest.mark.parametrize("text", ["word " * 1000, "word " * 50_000], ids=["tokens", "characters"])
@pytest.mark.parametrize("stream", [False, True])
def test_long_prompt_has_the_code_that_clients_look_for(client, text, stream):
    with pytest.raises(openai.BadRequestError) as error_info:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}], stream=stream)
    assert error_info.value.code == "context_length_exceeded"
    assert "is longer than the model's context length" in error_info.value.body["message"]  # LiteLLM matches this text
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(base_url=str(client.base_url), api_key="none").invoke(text)


@pytest.mark.parametrize("overrides", [{"temperature": 1e-50}, {"temperature": 2, "top_p": 0}], ids=str)
def test_degenerate_sampling_is_greedy(client, request_body, overrides):
    assert get_answer(client, request_body, **overrides) == get_answer(client, request_body)


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_penalty_reduces_repetition(client, request_body, penalty):
    assert len(set(get_answer(client, request_body, **{penalty: 2}))) > len(set(get_answer(client, request_body)))


def test_streamed_logprobs_equal_unstreamed_logprobs(client, request_body):
    options = {"logprobs": True, "top_logprobs": 2, "max_tokens": 4}
    [choice] = client.chat.completions.create(**request_body, **options).choices
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert all(0 < sum(math.exp(other.logprob) for other in token.top_logprobs) <= 1 for token in tokens)
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request_body, **options, stream=True)]
    streamed_tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert [token.logprob for token in streamed_tokens] == pytest.approx([token.logprob for token in tokens], abs=1e-4)


@pytest.mark.parametrize("prefix", ["data:application/pdf;base64,", ""], ids=["data url", "bare base64"])
def test_pdf_file_part_shows_every_page(scripted_client, model, prefix):
    model.completions = ["Two pages."]
    file_data = prefix + image_block(create_document(["red", "blue"], "PDF"))["base64"]
    content = [{"type": "file", "file": {"filename": "a.pdf", "file_data": file_data}}]
    scripted_client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}])
    assert len(get_prompt_images(model.requests[-1][0])) == 2


def test_choices_restrict_the_answer(client, request_body):
    response = client.chat.completions.create(**request_body, extra_body={"choices": ["crimson", "navy"]})
    assert response.counterlens["value"] in ("crimson", "navy")


def test_response_format_reports_confidence_for_each_field(request_body):
    class Scene(BaseModel):
        is_bright: bool = Field(description="Is it bright?")
        is_cold: bool = Field(description="Is it cold?")

    model = FakeLocalModel({"Is it bright?": 0.999, "Is it cold?": 0.02})
    context = GraphContext(Settings(model="fake"), model=model, detector=ScriptedDetector({}))
    with run_server(build_server(ChatCounterlens(context=context))) as url:
        response = create_client(url).chat.completions.parse(**request_body, response_format=Scene)
    assert response.choices[0].message.parsed == Scene(is_bright=True, is_cold=False)
    fields = response.counterlens["fields"]
    assert (fields["is_bright"]["value"], fields["is_cold"]["value"]) == (True, False)
    assert all(0.5 < field["confidence"] <= 1 for field in fields.values())
