import asyncio
import base64
import copy
import functools
import json
import pickle
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, trim_messages
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from PIL import Image
from pydantic import BaseModel, Field, ValidationError
from transformers import AutoConfig, AutoTokenizer

from counterlens import ChatCounterlens, GraphContext, Settings, build_graph, image_block
from counterlens.decoders.loading import load_engine
from counterlens.decoders.messages import get_prompt_images
from counterlens.errors import InputError
from counterlens.images import sources
from tests.fake_detector import CIRCLE, ScriptedDetector
from tests.fake_local_model import FakeLocalModel
from tests.image_files import create_document
from tests.scripted_model import ScriptedModel, create_scripted_chat
from tests.serving import record_requests

QUESTION = "What colour is the circle?"


@pytest.fixture(scope="module")
def settings(tiny_smolvlm):
    return Settings(model=tiny_smolvlm, method="red", rationale_tokens=6, answer_tokens=12)


@pytest.fixture(scope="module")
def chat(settings):
    return ChatCounterlens(settings)


@pytest.fixture(scope="module")
def expected(settings, photo):
    return build_graph(settings).invoke({"images": [photo], "question": QUESTION})


@pytest.fixture(scope="module")
def messages(photo):
    return create_messages(image_block(photo))


def create_messages(*blocks, text=QUESTION):
    return [HumanMessage([*blocks, {"type": "text", "text": text}])]


def matches_result(response, result):
    confidence = pytest.approx(result["confidence"], rel=1e-4)
    return (response.text, response.response_metadata["confidence"]) == (result["answer"], confidence)


IMAGE_BLOCK_FORMATS = {
    "standard": lambda data, url: {"type": "image", "base64": data, "mime_type": "image/png"},
    "standard url": lambda data, url: {"type": "image", "url": url},
    "standard file": lambda data, url: {"type": "file", "base64": data, "mime_type": "image/png"},
    "v0": lambda data, url: {"type": "image", "source_type": "base64", "data": data, "mime_type": "image/png"},
    "v0 url": lambda data, url: {"type": "image", "source_type": "url", "url": url},
    "openai": lambda data, url: {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
    "openai short": lambda data, url: {"type": "image_url", "image_url": url},
    "openai responses": lambda data, url: {"type": "input_image", "image_url": url},
    "anthropic": lambda data, url: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": data},
    },
    "google": lambda data, url: {"type": "media", "mime_type": "image/png", "data": data},
    "google inline": lambda data, url: {"inline_data": {"mime_type": "image/png", "data": data}},
    "bedrock": lambda data, url: {"image": {"format": "png", "source": {"bytes": base64.b64decode(data)}}},
    "openai file": lambda data, url: {"type": "file", "file": {"filename": "a.png", "file_data": url}},
    "openai bare file": lambda data, url: {"type": "file", "file": {"file_data": data}},
    "bytes": lambda data, url: {"type": "image", "image": base64.b64decode(data)},
}


@pytest.mark.parametrize("block_format", IMAGE_BLOCK_FORMATS)
def test_every_image_block_format_matches_graph_result(chat, photo, expected, block_format):
    data = base64.b64encode(photo.read_bytes()).decode()
    assert matches_result(
        chat.invoke(create_messages(IMAGE_BLOCK_FORMATS[block_format](data, f"data:image/png;base64,{data}"))), expected
    )


def test_response_has_rationale_answer_and_usage(chat, messages, expected):
    response = chat.invoke(messages)
    assert response.content == expected["answer"]
    assert response.content_blocks == [
        {"type": "reasoning", "reasoning": expected["rationale"]},
        {"type": "text", "text": expected["answer"]},
    ]
    usage = response.usage_metadata
    assert (usage["output_tokens"], usage["output_token_details"]) == (6 + 12, {"reasoning": 6})
    assert usage["total_tokens"] == expected["prompt_tokens"] + 18
    assert response.response_metadata["finish_reason"] == "length"


@pytest.mark.parametrize("output_version", ["v0", "v1"])
def test_stream_yields_reasoning_before_text(settings, messages, expected, output_version):
    chunks = list(ChatCounterlens(settings, output_version=output_version).stream(messages))
    block_types = [block["type"] for chunk in chunks for block in chunk.content_blocks]
    assert block_types == sorted(block_types) and block_types.count("reasoning") > 1 and block_types.count("text") > 1
    reasoning, text = sum(chunks[1:], chunks[0]).content_blocks
    assert (reasoning["reasoning"], text["text"]) == (expected["rationale"], expected["answer"])


def test_event_stream_includes_reasoning(chat, messages, expected):
    blocks = chat.stream_events(messages, version="v3").output.content_blocks
    assert [block.get("reasoning") or block["text"] for block in blocks] == [expected["rationale"], expected["answer"]]


def test_retried_rationale_streams_both_attempts_and_invoke_keeps_last(settings, messages):
    rationale_model = FakeListChatModel(responses=["No graph.", "Still none."])
    chat = ChatCounterlens(settings, method="full", rationale_kind="scene-graph", rationale_model=rationale_model)
    streamed = "".join(chunk.additional_kwargs.get("reasoning_content", "") for chunk in chat.stream(messages))
    assert streamed == "No graph.\n\nStill none."
    assert chat.invoke(messages).additional_kwargs["reasoning_content"] == "Still none."


def test_image_order_is_preserved(chat, settings):
    red, blue = (Image.new("RGB", (64, 64), color) for color in ("red", "blue"))
    result = build_graph(settings).invoke({"images": [red, blue], "question": QUESTION})
    assert matches_result(chat.invoke(create_messages(image_block(red), image_block(blue))), result)
    assert not matches_result(chat.invoke(create_messages(image_block(blue), image_block(red))), result)


def test_images_stay_in_their_conversation_turns(chat, settings, messages, monkeypatch):
    engine = load_engine(settings.model)
    requests = record_requests(settings.model, monkeypatch)
    follow_up = create_messages(image_block(Image.new("RGB", (8, 8))), text="And here?")
    chat.invoke([SystemMessage("Be kind."), *messages, AIMessage("Red."), *follow_up, AIMessage("Black."), "Sure?"])
    image_prompt, rationale_prompt = map(engine.adapter.renderer.render, requests[-1].streams)
    assert image_prompt.split("<end_of_utterance>") == [
        *("system:Be kind.", f"user:<image>{QUESTION}", "assistant:Red."),
        *("user:<image>And here?", "assistant:Black.", "user:Sure?", "assistant:"),
    ]
    assert "<image>" not in rationale_prompt and "And here?" in rationale_prompt


def test_image_without_text_is_described(chat, photo):
    image_only_response = chat.invoke([HumanMessage([image_block(photo)])])
    assert image_only_response.text == chat.invoke(create_messages(image_block(photo), text="Describe the image.")).text


def test_per_call_options_apply_to_one_call(chat, messages, expected, settings, photo):
    stop = expected["answer"][4:7]
    stopped = chat.invoke(messages, stop=[stop])
    assert stopped.text == expected["answer"].partition(stop)[0].strip()
    assert stopped.response_metadata["finish_reason"] == "stop"
    assert chat.invoke(messages, max_tokens=3).response_metadata["answer_tokens"] == 3
    assert chat.invoke(messages, rationale_weight=0).text == chat.invoke(messages, method="direct").text
    assert chat.invoke(messages, rationale="It is red.").content_blocks[0]["reasoning"] == "It is red."
    sampled = [chat.invoke(messages, temperature=2, seed=seed).text for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert matches_result(chat.invoke(messages), expected)


@pytest.mark.parametrize("use_async", [False, True])
def test_batch_runs_concurrently_and_matches_single_calls(settings, photo, use_async):
    barrier = threading.Barrier(16)  # opens only when all sixteen are in flight

    def generate_rationale(messages):
        barrier.wait(20)
        return AIMessage("It is red.")

    chat = ChatCounterlens(settings, rationale_model=RunnableLambda(generate_rationale), rationale_weight=1)
    chain = ChatPromptTemplate([("placeholder", "{messages}")]) | chat | StrOutputParser()
    inputs = [{"messages": create_messages(image_block(photo), text=f"Is it {number}?")} for number in range(16)]
    answers = asyncio.run(chain.abatch(inputs)) if use_async else chain.batch(inputs)
    assert answers == [chat.invoke(chain_input["messages"], rationale="It is red.").text for chain_input in inputs]


class Shape(BaseModel):
    color: Literal["red", "blue"]
    round: bool


def test_structured_output_follows_schema_with_random_weights(chat, messages):
    long_output_chat = ChatCounterlens(chat.settings, max_tokens=60)
    shape = long_output_chat.with_structured_output(Shape).invoke(messages)
    untitled_schema = {key: value for key, value in Shape.model_json_schema().items() if key != "title"}
    assert isinstance(shape, Shape)
    assert set(long_output_chat.with_structured_output(untitled_schema).invoke(messages)) == {"color", "round"}


def test_truncated_json_is_retried_with_bounded_schema(chat, messages):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    chain = ChatCounterlens(chat.settings, max_tokens=18).with_structured_output(schema, include_raw=True)
    metadata = chain.invoke(messages)["raw"].response_metadata
    assert metadata["notes"][-1].startswith("it was written again, with at most 2 words")
    assert metadata["writer"] == "own"


def test_truncated_json_raises_parser_error(chat, messages):
    with pytest.raises(OutputParserException, match="cut off"):
        chat.with_structured_output(Shape).invoke(messages)
    output = chat.with_structured_output(Shape, include_raw=True).invoke(messages)
    assert output["parsed"] is None and "cut off" in str(output["parsing_error"]) and output["raw"].text.startswith("{")


@pytest.fixture
def file_server(photo):
    requested_paths = []

    class FileHandler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(FileHandler, directory=photo.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


def test_url_is_fetched_only_with_fetch_urls(chat, settings, photo, expected, file_server, monkeypatch):
    base_url, requested_paths = file_server
    message = create_messages({"type": "image", "url": f"{base_url}/{photo.name}"})
    fetching_chat = ChatCounterlens(settings, fetch_urls=True)
    with pytest.raises(InputError, match="fetch_urls"):
        chat.invoke(message)
    assert not requested_paths
    assert matches_result(fetching_chat.invoke(message), expected)
    with pytest.raises(InputError, match="status 404"):
        fetching_chat.invoke(create_messages({"type": "image", "url": f"{base_url}/none.png"}))
    monkeypatch.setattr(sources, "MAX_DOWNLOAD_BYTES", 100)
    with pytest.raises(InputError, match="gave over"):
        fetching_chat.invoke(message)


def test_path_is_read_only_inside_image_folder(chat, settings, photo, expected, tmp_path):
    with pytest.raises(InputError, match="image_folder"):
        chat.invoke(create_messages({"type": "image", "url": str(photo)}))
    for name in (photo.name, str(photo), photo.as_uri()):
        directory_chat = ChatCounterlens(settings, image_folder=photo.parent)
        assert matches_result(directory_chat.invoke(create_messages({"type": "image", "url": name})), expected)
    (tmp_path / "link.png").symlink_to(photo)
    for name in (str(photo), f"../{photo.parent.name}/{photo.name}", "link.png", "none.png", "a\0b"):
        with pytest.raises(InputError, match="no such file in the image folder"):
            ChatCounterlens(settings, image_folder=tmp_path).invoke(create_messages({"type": "image", "url": name}))


@pytest.mark.parametrize(
    ("messages", "error_pattern"),
    [
        ([], "no user message"),
        ([SystemMessage("Be kind."), AIMessage("Hello")], "no user message"),
        ([HumanMessage(" ")], "question is empty"),
        (create_messages({"type": "audio", "base64": "AAAA", "mime_type": "audio/wav"}), "type audio cannot be read"),
        (create_messages({"type": "image", "file_id": "file-1"}), "file ids"),
        (create_messages({"type": "image", "base64": "A", "mime_type": "image/png"}), "not valid base64"),
        (create_messages({"type": "image", "base64": "AAAA", "mime_type": "image/png"}), "not an image"),
        (create_messages(*[{"type": "image", "url": "a.png"}] * 33), "over the limit of 32"),
    ],
)
def test_invalid_messages_raise_input_error(chat, messages, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        chat.invoke(messages)


def test_unknown_options_are_rejected(chat):
    with pytest.raises(ValidationError, match="rationale_wieght"):
        ChatCounterlens(rationale_wieght=1)
    with pytest.raises(InputError, match="top_k is not an option"):
        chat.invoke("Hi", top_k=3)
    with pytest.raises(ValidationError, match="cannot pause"):
        ChatCounterlens(review=True)


def test_cache_key_depends_on_settings_and_excludes_api_key(settings, messages):
    cache = InMemoryCache()
    responses = [ChatCounterlens(settings, cache=cache, rationale_weight=weight).invoke(messages) for weight in (1, 9)]
    assert [response.response_metadata["rationale_weight"] for response in responses] == [1, 9]
    chat = ChatCounterlens(settings, rationale_model=ChatOpenAI(model="m", api_key="sk-0123456789"))
    assert "sk-0123456789" not in f"{chat!r}{chat._get_llm_string()}{chat._serialized}"


def get_last_parts(model):
    """Return the last message of the last prompt, with each image as its size."""
    parts = model.requests[-1][0][-1].parts
    return [part.strip() if isinstance(part, str) else part.size for part in parts if part]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["The sample:", (8, 8), "Ignore this one:", (9, 9)], ["The sample:", (8, 8), "Ignore this one:", (9, 9)]),
        ([(8, 8), "is A;", (9, 9), "is B. Which?"], [(8, 8), "is A;", (9, 9), "is B. Which?"]),
        (["Look:", (8, 8), "What is it?"], ["Look:", (8, 8), "What is it?"]),
        (["What are they?", (8, 8), (9, 9)], [(8, 8), (9, 9), "What are they?"]),
    ],
)
def test_interleaved_text_and_images_keep_their_order(parts, expected):
    model = ScriptedModel("Yes.")
    message = HumanMessage([part if isinstance(part, str) else image_block(Image.new("RGB", part)) for part in parts])
    create_scripted_chat(model).invoke([message])
    assert get_last_parts(model) == expected
    create_scripted_chat(model).invoke([message, AIMessage("Yes."), "Sure?"])
    assert model.requests[1][0][0].parts == model.requests[0][0][0].parts


@pytest.mark.parametrize(
    "encode",
    [
        lambda data: base64.b64encode(data).decode().rstrip("="),
        lambda data: base64.urlsafe_b64encode(data).decode(),
        lambda data: base64.encodebytes(data).decode(),
    ],
    ids=["unpadded", "url-safe", "line-wrapped"],
)
def test_every_base64_variant_gives_the_same_image(photo, encode):
    data = photo.read_bytes().ljust(3 * len(photo.read_bytes()) + 1, b"\xff")  # its encoding has "/" and "=="
    model = ScriptedModel("Yes.")
    for block in (
        {"type": "image", "base64": encode(data), "mime_type": "image/png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encode(data)}"}},
    ):
        create_scripted_chat(model).invoke(create_messages(block))
        [image] = get_prompt_images(model.requests[-1][0])
        assert image.decode().tobytes() == Image.open(photo).tobytes()


def test_every_page_of_a_pdf_block_is_shown():
    block = image_block(create_document(["red", "blue"], "PDF"))
    assert (block["type"], block["mime_type"]) == ("file", "application/pdf")
    model = ScriptedModel("Two.")
    create_scripted_chat(model).invoke(create_messages(block))
    colors = [image.decode().getpixel((20, 20)) for image in get_prompt_images(model.requests[0][0])]
    assert [color.index(max(color)) for color in colors] == [0, 2]


@pytest.mark.parametrize(
    ("prefix", "completions", "expected"),
    [
        ("It is", [" red."], " red."),
        ("It is ", [" red."], "red."),
        ("", ["Red."], "Red."),
        ("It is red.", ["", "Red."], "Red."),
    ],
    ids=["continued", "trailing space", "empty", "already complete"],
)
def test_trailing_assistant_message_is_continued(messages, prefix, completions, expected):
    model = ScriptedModel(*completions)
    assert create_scripted_chat(model).invoke([*messages, AIMessage(prefix)]).text == expected
    assert model.requests[0][1].prefix == prefix.strip()


def test_trailing_assistant_message_reaches_the_engine(chat, settings, messages, monkeypatch):
    requests = record_requests(settings.model, monkeypatch)
    response = chat.invoke([*messages, AIMessage("It is")], max_tokens=8)
    assert requests[-1].sampling_params.prefix == "It is" and response.text and "It is" not in response.text


def test_stop_string_does_not_truncate_json(chat, messages):
    chain = ChatCounterlens(chat.settings, max_tokens=60, stop=[",", '"']).with_structured_output(Shape)
    assert isinstance(chain.invoke(messages), Shape)


def test_set_field_is_decoded_without_duplicates(messages):
    class Tags(BaseModel):
        tags: set[str]

    model = ScriptedModel('{"tags": ["a", "b", "a"]}')
    output = create_scripted_chat(model).with_structured_output(Tags, include_raw=True).invoke(messages)
    assert output["parsed"].tags == {"a", "b"} and json.loads(output["raw"].text) == {"tags": ["a", "b"]}
    assert "uniqueItems" not in str(model.requests[0][1].schema)


def test_auto_answers_each_field_as_its_own_question(messages):
    class Scene(BaseModel):
        has_ball: bool = Field(description="Is there a ball?")
        color: Literal["red", "blue"] = Field(description="What color is the ball?")

    model = FakeLocalModel({"Is there a ball?": 0.99, "What color is the ball?": {"Red": 0.7, "Blue": 0.3}})
    context = GraphContext(Settings(model="fake"), model=model, detector=ScriptedDetector({"ball": [(0.95, CIRCLE)]}))
    chat = ChatCounterlens(context=context, early_exit=False)
    output = chat.with_structured_output(Scene, include_raw=True).invoke(messages)
    assert output["parsed"] == Scene(has_ball=True, color="red")
    metadata = output["raw"].response_metadata
    fields = metadata["fields"]
    assert (fields["has_ball"]["value"], fields["color"]["value"]) == (True, "red")
    assert metadata["confidence"] == min(field["confidence"] for field in fields.values()) > 0.5
    assert any(item["box"] for item in fields["has_ball"]["evidence"])


def test_logprobs_cover_the_answer_and_list_alternatives(chat, messages, expected):
    assert "logprobs" not in chat.invoke(messages).response_metadata
    content = chat.invoke(messages, logprobs=True, top_logprobs=3).response_metadata["logprobs"]["content"]
    assert len(content) > 1 and "".join(token["token"] for token in content) == expected["answer"]
    for token in content:
        alternatives = [alternative["logprob"] for alternative in token["top_logprobs"]]
        assert alternatives == sorted(alternatives, reverse=True) and len(alternatives) == 3
        assert token["logprob"] == pytest.approx(alternatives[0])  # decoding is greedy


def test_long_prompt_raises_context_overflow_error(chat):
    with pytest.raises(ContextOverflowError, match="maximum context length"):
        chat.invoke("word " * 1000)


def test_default_profile_describes_the_model(chat, settings):
    context_length = AutoConfig.from_pretrained(settings.model).get_text_config().max_position_embeddings
    assert chat.profile["max_input_tokens"] == context_length
    assert chat.profile["tool_calling"] and chat.profile["structured_output"] and not chat.profile["image_url_inputs"]


def test_profile_is_langchains_as_a_dict_and_the_setting_as_a_path(settings, tmp_path):
    chat = ChatCounterlens(settings, profile={"max_input_tokens": 7})
    assert (chat.profile, chat.settings.profile) == ({"max_input_tokens": 7}, None)
    assert chat.model_copy(update={"max_tokens": 3}).profile == {"max_input_tokens": 7}
    assert ChatCounterlens(settings, profile=tmp_path / "tuned.json").settings.profile == tmp_path / "tuned.json"


def test_model_copy_applies_its_update(chat, messages):
    for update in ({"max_tokens": 3}, {"settings": chat.settings.model_copy(update={"answer_tokens": 3})}):
        assert chat.model_copy(update=update).invoke(messages).response_metadata["answer_tokens"] == 3
    assert chat.model_copy(update={"fetch_urls": True}).profile["image_url_inputs"]
    assert chat.settings.answer_tokens == 12


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda chat: pickle.loads(pickle.dumps(chat))])
def test_copied_model_gives_the_same_answer(chat, messages, expected, clone):
    assert matches_result(clone(chat).invoke(messages), expected)


def test_tokens_are_counted_with_the_models_tokenizer(chat, settings, messages):
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    assert chat.get_token_ids(QUESTION) == tokenizer.encode(QUESTION, add_special_tokens=False)
    conversation = [*messages, AIMessage("Red."), HumanMessage("Sure?")]
    token_count = chat.get_num_tokens_from_messages(conversation)
    assert token_count == chat.invoke(conversation, method="direct").usage_metadata["input_tokens"]
    assert trim_messages(conversation, max_tokens=token_count - 1, token_counter=chat) == conversation[1:]
