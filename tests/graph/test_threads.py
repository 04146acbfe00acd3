"""What a run and a thread keep of their images, and how a thread recovers from a refused turn."""

import base64
import gc
import tracemalloc
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from PIL import Image

from counterlens import GraphContext, Settings, build_graph, redo
from counterlens.decoders.messages import get_prompt_images
from counterlens.decoders.types import CompletionOutput
from counterlens.errors import ContextLengthError, InputError
from counterlens.images.loading import ImageInput
from counterlens.images.sources import ImageResolver
from tests.image_files import LOCATION_MARKER, create_document, create_location_exif, encode_image

THREAD_CONFIG = {"configurable": {"thread_id": "1"}}
COLOR_NAMES = ("red", "green", "blue")


class ColorNamingModel:
    """Answers with the dominant channel of each image in its prompt. Its context holds `max_parts` content parts."""

    def __init__(self, max_parts=1000):
        self.max_parts = max_parts
        self.messages = []

    def generate(self, prompt, sampling_params, on_token=None):
        if sum(len(message.parts) for message in prompt) > self.max_parts:
            raise ContextLengthError("the prompt exceeds the context")
        self.messages = [
            [part if isinstance(part, str) else get_color_name(part) for part in message.parts] for message in prompt
        ]
        return CompletionOutput(" ".join(map(get_color_name, get_prompt_images(prompt))) or "none", 1, False)


def get_color_name(image):
    pixel = image.decode().getpixel((0, 0))
    return COLOR_NAMES[pixel.index(max(pixel))]


def create_photo(color, image_format="JPEG"):
    return encode_image(Image.new("RGB", (64, 48), color), image_format, exif=create_location_exif())


def create_graph(checkpointer=None, model=None):
    return build_graph(Settings(method="direct"), checkpointer, context=GraphContext(model=model or ColorNamingModel()))


def ask_question(graph, *images, question="Color?", **fields):
    graph_input = {"question": question, **fields} | ({"images": list(images)} if images else {})
    return graph.invoke(graph_input, THREAD_CONFIG)["answer"]


def get_user_texts(graph):
    return [turn["text"] for turn in graph.get_state(THREAD_CONFIG).values["conversation"] if turn["role"] == "user"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COUNTERLENS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.mark.parametrize("create_checkpointer", [lambda: None, InMemorySaver])
def test_no_file_is_written_without_a_persistent_checkpointer(create_checkpointer, tmp_path):
    graph = create_graph(create_checkpointer())
    data_url = "data:image/jpeg;base64," + base64.b64encode(create_photo("red")).decode()
    sources = create_photo("red"), Image.new("RGB", (8, 8), "green"), ImageInput(create_photo("blue")), data_url
    assert ask_question(graph, *sources) == "red green blue red"
    with pytest.raises(InputError):
        ask_question(graph, create_photo("red"), b"not an image")
    assert list(tmp_path.rglob("*")) == []


def test_image_bytes_are_freed_after_the_run_or_with_the_thread():
    checkpointer = InMemorySaver()
    graphs = create_graph(), create_graph(checkpointer)
    for graph in graphs:
        ask_question(graph, create_photo("red"))
    tracemalloc.start()
    try:
        for graph in graphs:
            ask_question(graph, encode_image(Image.effect_noise((1000, 1000), 90), "JPEG", quality=100))
        gc.collect()
        thread_bytes = tracemalloc.get_traced_memory()[0]
        checkpointer.delete_thread("1")
        remaining_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert thread_bytes > 1_000_000 > 500_000 > remaining_bytes


@pytest.mark.parametrize("image_format", ["JPEG", "HEIF", "PNG"])
def test_persistent_thread_keeps_its_image_without_location_until_it_is_deleted(image_format, tmp_path):
    with SqliteSaver.from_conn_string("threads.sqlite") as checkpointer:
        ask_question(create_graph(checkpointer), create_photo("blue", image_format))
    assert [path.name for path in tmp_path.iterdir()] == ["threads.sqlite"]
    assert LOCATION_MARKER not in Path("threads.sqlite").read_bytes()
    with SqliteSaver.from_conn_string("threads.sqlite") as checkpointer:
        graph = create_graph(checkpointer)
        assert ask_question(graph) == "blue"
        assert graph.invoke(redo(), THREAD_CONFIG)["answer"] == "blue"
        assert all(snapshot.values["question"] for snapshot in graph.get_state_history(THREAD_CONFIG))
        checkpointer.delete_thread("1")
        assert list(checkpointer.list(None)) == []


async def test_async_checkpointer_keeps_the_image_and_rolls_back_a_refused_turn():
    async with AsyncSqliteSaver.from_conn_string("threads.sqlite") as checkpointer:
        graph = create_graph(checkpointer, ColorNamingModel(max_parts=4))
        await graph.ainvoke({"images": [create_photo("green")], "question": "Color?"}, THREAD_CONFIG)
        with pytest.raises(ContextLengthError):
            await graph.ainvoke({"images": [create_photo("red")] * 4, "question": "Colors?"}, THREAD_CONFIG)
        assert (await graph.ainvoke({"question": "Again?"}, THREAD_CONFIG))["answer"] == "green"


def test_uncheckpointed_graph_stores_nothing_in_its_parents_checkpointer():
    graph = create_graph(checkpointer=False)
    builder = StateGraph(dict)
    builder.add_node("vision", lambda state: graph.invoke({"images": [create_photo("red")], "question": "Color?"}))
    checkpointer = InMemorySaver()
    assert builder.add_edge(START, "vision").compile(checkpointer).invoke({}, THREAD_CONFIG)["answer"] == "red"
    assert list(checkpointer.storage["1"]) == [""]


def test_reference_is_not_readable_from_another_thread():
    graph = create_graph(InMemorySaver())
    ask_question(graph, create_photo("red"))
    references = graph.get_state(THREAD_CONFIG).values["images"]
    assert ask_question(graph, *references) == "red"
    with pytest.raises(InputError, match="another run or thread"):
        graph.invoke({"images": references, "question": "Color?"}, {"configurable": {"thread_id": "2"}})


@pytest.mark.parametrize("follow_up_images", [["latest.jpg"], []])
def test_new_image_at_the_same_path_starts_a_new_subject(follow_up_images):
    graph = create_graph(InMemorySaver())
    Path("latest.jpg").write_bytes(create_photo("red"))
    ask_question(graph, "latest.jpg", question="First?")
    Path("latest.jpg").write_bytes(create_photo("blue"))
    with pytest.raises(InputError, match=r"latest\.jpg: changed since"):
        graph.invoke(redo(), THREAD_CONFIG)
    assert ask_question(graph, *follow_up_images, question="Second?") == "blue"
    assert get_user_texts(graph) == ["Second?"]


def test_same_image_from_another_source_continues_the_subject():
    graph = create_graph(InMemorySaver())
    Path("photo.jpg").write_bytes(create_photo("red"))
    ask_question(graph, create_photo("red"), question="First?")
    assert ask_question(graph, "photo.jpg", question="Second?") == "red"
    assert get_user_texts(graph) == ["First?", "Second?"]


@pytest.mark.parametrize(
    "refused_path", ["missing.png", "text.png", "truncated.png", "long.pdf", "https://a.invalid/b"]
)
@pytest.mark.parametrize("has_earlier_turn", [True, False])
def test_thread_continues_after_a_refused_image(refused_path, has_earlier_turn):
    Path("text.png").write_text("not an image")
    Path("truncated.png").write_bytes(encode_image(Image.effect_noise((64, 64), 50), "PNG")[:1000])
    Path("long.pdf").write_bytes(create_document(["red"] * 9, "PDF"))
    graph = create_graph(InMemorySaver(), ColorNamingModel(max_parts=8))
    if has_earlier_turn:
        ask_question(graph, create_photo("green"), question="First?")
    with pytest.raises(InputError):
        ask_question(graph, refused_path, question="Refused?")
    assert ask_question(graph, question="Next?") == ("green" if has_earlier_turn else "none")
    assert get_user_texts(graph) == (["First?", "Next?"] if has_earlier_turn else ["Next?"])


def test_full_context_drops_the_oldest_exchanges_and_keeps_the_image_and_system_turn():
    model = ColorNamingModel(max_parts=8)
    graph = create_graph(InMemorySaver(), model)
    ask_question(graph, create_photo("blue"), question="0", history=[{"role": "system", "text": "Be brief."}])
    for number in range(1, 12):
        assert ask_question(graph, question=str(number)) == "blue"
        assert model.messages[0] == ["Be brief."]
        assert get_user_texts(graph)[-2:] == [str(number - 1), str(number)]


def test_explicit_history_is_never_truncated():
    history = [{"role": "user", "text": "Hello"}, {"role": "assistant", "text": "Hello"}] * 5
    with pytest.raises(ContextLengthError):
        ask_question(create_graph(InMemorySaver(), ColorNamingModel(max_parts=8)), history=history)


@pytest.mark.parametrize("image_format", ["PDF", "TIFF"])
def test_model_receives_every_page_on_each_turn(image_format):
    graph = create_graph(InMemorySaver())
    document = create_document(COLOR_NAMES, image_format)
    assert ask_question(graph, document) == ask_question(graph) == "red green blue"
    assert ask_question(graph, ImageInput(document).get_page(1)) == ask_question(graph) == "green"


def test_parts_order_texts_and_pages_in_the_question_and_in_the_history():
    model = ColorNamingModel()
    graph = create_graph(InMemorySaver(), model)
    images = create_document(["red", "green"], "TIFF"), create_photo("blue")
    ask_question(graph, *images, question="Sample: Ignore:", parts=["Sample:", 0, "Ignore:", 1])
    expected_message = ["Sample:", "red", "green", "Ignore:", "blue"]
    assert model.messages == [expected_message]
    ask_question(graph, question="Why?")
    assert model.messages == [expected_message, ["red green blue"], ["Why?"]]


def test_choices_apply_to_one_turn(photo):
    graph = create_graph(InMemorySaver())
    ask_question(graph, photo, choices=(" red ", "blue"))
    assert graph.get_state(THREAD_CONFIG).values["choices"] == ["red", "blue"]
    ask_question(graph)
    assert graph.get_state(THREAD_CONFIG).values["choices"] == []


def test_resolver_restricts_paths_in_the_input_and_in_state_updates(tmp_path):
    Path("public").mkdir()
    Path("public/photo.jpg").write_bytes(create_photo("green"))
    private_path = tmp_path / "private.jpg"
    private_path.write_bytes(create_photo("red"))
    graph = create_graph(InMemorySaver()).copy({"image_resolver": ImageResolver(Path("public"))})
    assert ask_question(graph, "photo.jpg") == ask_question(graph) == "green"
    history = [{"role": "user", "text": "Hello", "images": [str(private_path)]}]
    for graph_input in (
        {"images": [private_path], "question": "Color?"},
        {"history": history, "question": "Color?"},
        Command(update={"images": [str(private_path)]}, goto="answer"),
    ):
        with pytest.raises(InputError, match="no such file in the image folder"):
            graph.invoke(graph_input, THREAD_CONFIG)
