"""LangGraph's features on the compiled graph: threads, interrupts, streaming and subgraphs."""

import asyncio
import json
import operator
import random
import sqlite3
import threading
import time
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from PIL import Image

from counterlens import GraphContext, Settings, build_graph
from counterlens.errors import InputError
from counterlens.graph.inputs import redo
from counterlens.images.loading import ImageInput
from tests.image_files import create_document
from tests.tiny_models import CONTEXT_LENGTH

THREAD_CONFIG = {"configurable": {"thread_id": "1"}}
TIMEOUT_SECONDS = 60
QUESTION = "What colour is the circle?"


@pytest.fixture
def create_graph(tiny_smolvlm):
    def build_tiny_graph(checkpointer=None, **settings):
        fields = {"model": tiny_smolvlm, "method": "red", "rationale_tokens": 6, "answer_tokens": 6} | settings
        return build_graph(Settings(**fields), checkpointer)

    return build_tiny_graph


@pytest.fixture
def graph_input(photo):
    return {"images": [photo], "question": QUESTION}


def get_answer_and_confidence(result):
    return result["answer"], pytest.approx(result["confidence"], rel=1e-4)


def create_noise_image(seed):
    return Image.frombytes("RGB", (200, 200), random.Random(seed).randbytes(120_000))


def test_thread_keeps_its_images_and_turns(create_graph, graph_input, photo):
    graph = create_graph(InMemorySaver())
    first = graph.invoke(graph_input, THREAD_CONFIG)
    follow_up = graph.invoke({"question": "And the square?"}, THREAD_CONFIG)

    history = [{"role": "user", "text": QUESTION, "images": [photo]}, {"role": "assistant", "text": first["answer"]}]
    with_history = create_graph().invoke({"question": "And the square?", "history": history})
    without_history = create_graph().invoke(graph_input | {"question": "And the square?"})
    assert get_answer_and_confidence(follow_up) == get_answer_and_confidence(with_history)
    assert follow_up["prompt_tokens"] == with_history["prompt_tokens"] > without_history["prompt_tokens"]


def test_new_image_resets_the_thread_history(create_graph, graph_input):
    graph = create_graph(InMemorySaver())
    other_input = {"images": [create_noise_image(0)], "question": "What is this?"}
    graph.invoke(graph_input, THREAD_CONFIG)
    assert get_answer_and_confidence(graph.invoke(other_input, THREAD_CONFIG)) == get_answer_and_confidence(
        create_graph().invoke(other_input)
    )


def test_rationale_and_options_apply_to_one_turn(create_graph, graph_input):
    graph = create_graph(InMemorySaver())
    first = graph.invoke(graph_input | {"rationale": "It is red.", "options": {"rationale_weight": 9}}, THREAD_CONFIG)
    second = graph.invoke({"question": "And the square?"}, THREAD_CONFIG)
    assert (first["writer"], first["rationale_weight"]) == ("supplied", 9)
    assert (second["writer"], second["rationale_weight"]) == ("own", 0.5)
    assert second["rationale"] != "It is red."


def test_failed_turn_is_not_added_to_the_history(create_graph, graph_input, tmp_path):
    graph = create_graph(InMemorySaver())
    graph.invoke(graph_input, THREAD_CONFIG)
    with pytest.raises(InputError):
        graph.invoke({"images": [tmp_path / "missing.png"], "question": "Lost?"}, THREAD_CONFIG)
    graph.invoke(graph_input | {"question": "Again?"}, THREAD_CONFIG)
    turns = graph.get_state(THREAD_CONFIG).values["conversation"]
    assert [turn["text"] for turn in turns if turn["role"] == "user"] == [QUESTION, "Again?"]


def test_thread_keeps_answering_when_its_history_exceeds_the_context(create_graph, photo):
    graph = create_graph(InMemorySaver(), method="direct", answer_tokens=2)
    question = "x" * (CONTEXT_LENGTH * 2 // 5)  # each character is a token, so two questions fit
    for _ in range(4):
        result = graph.invoke({"images": [photo], "question": question}, THREAD_CONFIG)
    assert 2 * len(question) < result["prompt_tokens"] < CONTEXT_LENGTH


def test_follow_up_reuses_cached_image_features(create_graph):
    graph = create_graph(InMemorySaver())
    model = graph.context.get_model()
    initial_count = model.get_stats().encoded_images_total
    graph.invoke({"images": [create_noise_image(1)], "question": QUESTION}, THREAD_CONFIG)
    graph.invoke({"question": "And the square?"}, THREAD_CONFIG)
    graph.invoke({"images": [create_noise_image(1)], "question": "Is it large?"}, THREAD_CONFIG)
    assert model.get_stats().encoded_images_total == initial_count + 1


def test_ten_turns_store_their_image_once_and_under_200_kb_more(create_graph, tmp_path):
    path = tmp_path / "threads.sqlite"
    with SqliteSaver.from_conn_string(str(path)) as saver:
        graph = create_graph(saver, method="full", rationale_tokens=64, answer_tokens=32)
        for turn in range(10):
            graph.invoke(
                {"images": [create_noise_image(2)], "question": f"What colour is shape {turn}?"}, THREAD_CONFIG
            )
        assert len(graph.get_state(THREAD_CONFIG).values["conversation"]) == 19
        json.dumps(graph.get_state(THREAD_CONFIG).values)
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert sqlite3.connect(path).execute("SELECT count(*) FROM checkpoints WHERE checkpoint_ns = ''").fetchone() == (
        10,
    )
    assert size - len(ImageInput.read(create_noise_image(2)).data) < 200_000


def test_answer_uses_the_rationale_edited_in_review(create_graph, graph_input):
    graph = create_graph(InMemorySaver(), review=True)
    paused = graph.invoke(graph_input | {"options": {"rationale_weight": 9}}, THREAD_CONFIG)
    assert paused["answer"] is None
    assert paused["__interrupt__"][0].value == {"question": QUESTION, "rationale": paused["rationale"]}

    resumed = graph.invoke(Command(resume="The circle is green."), THREAD_CONFIG)
    assert (resumed["rationale"], resumed["rationale_weight"]) == ("The circle is green.", 9)
    assert get_answer_and_confidence(resumed) == get_answer_and_confidence(
        create_graph(rationale_weight=9).invoke(graph_input | {"rationale": "The circle is green."})
    )


async def test_review_interrupts_again_after_an_invalid_resume_value(create_graph, graph_input):
    graph = create_graph(InMemorySaver(), review=True)
    await graph.ainvoke(graph_input, THREAD_CONFIG)
    second_result = await graph.ainvoke(Command(resume=7), THREAD_CONFIG)
    assert "error" in second_result["__interrupt__"][0].value
    assert get_answer_and_confidence(
        await graph.ainvoke(Command(resume=True), THREAD_CONFIG)
    ) == get_answer_and_confidence(create_graph().invoke(graph_input))


def test_redo_checks_the_rationale_answers_again_and_updates_the_history(create_graph, graph_input):
    graph = create_graph(InMemorySaver(), method="full")
    first = graph.invoke(graph_input, THREAD_CONFIG)
    graph.invoke(redo(rationale_weight=1), THREAD_CONFIG)
    second_result = graph.invoke(redo("It is green.", rationale_weight=4), THREAD_CONFIG)
    assert list(second_result["seconds"]) == ["check", "answer"]
    assert second_result["examples"] == first["examples"]
    assert get_answer_and_confidence(second_result) == get_answer_and_confidence(
        create_graph(rationale_weight=4).invoke(graph_input | {"rationale": "It is green."})
    )

    graph.invoke({"question": "Why?"}, THREAD_CONFIG)
    turns = graph.get_state(THREAD_CONFIG).values["conversation"]
    assert [turn["text"] for turn in turns] == [QUESTION, second_result["answer"], "Why?"]


def test_stream_modes_agree_with_the_result(create_graph, graph_input):
    events = list(create_graph().stream(graph_input, stream_mode=["custom", "updates", "values"]))
    custom_events = [event for mode, event in events if mode == "custom"]
    updates = [event for mode, event in events if mode == "updates"]
    values = [event for mode, event in events if mode == "values"]
    assert [node for update in updates for node in update] == ["prepare", "rationalise", "check", "answer"]
    for node, key in [("rationalise", "rationale"), ("answer", "answer")]:
        assert "".join(event["text"] for event in custom_events if event["node"] == node) == values[-1][key]
    token_logprobs = custom_events[-1]["support"]
    assert "".join(token["text"] for token in token_logprobs).strip() == values[-1]["answer"]
    assert all(set(token["logprobs"]) == {"image", "rationale"} for token in token_logprobs)


def test_question_without_an_image_is_answered_directly(create_graph):
    result = create_graph(method="full").invoke({"question": "Hello"})
    assert (result["route"], result["rationale"], list(result["seconds"])) == ("text", None, ["prepare", "answer"])
    assert get_answer_and_confidence(result) == get_answer_and_confidence(
        create_graph(method="direct").invoke({"question": "Hello"})
    )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"options": {"model": "other"}}, "model is not an option"),
        ({"options": {"temperature": -1}}, "temperature"),
        ({"options": {"json_schema": "object"}}, "must be a dict"),
        ({"options": {"top_logprobs": 21}}, "from 0 to 20"),
        ({"choices": "red, green"}, "list of strings"),
        ({"choices": ["red", " "]}, "choices is empty"),
        ({"parts": ["Compare", 1]}, "index of each"),
        ({"images": [create_document(["red"] * 51, "PDF", (2, 2))] * 2}, "102 pages are over the limit of 100"),
        ({"history": [{"role": "robot", "text": "Hi"}]}, "the history is a list"),
        ({"history": [{"role": "user", "text": "", "images": ["a.png"] * 33}]}, "over the limit of 32"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(create_graph, graph_input, overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_graph().invoke(graph_input | overrides)


def test_subgraph_generates_a_new_rationale_on_each_turn(create_graph, graph_input):
    class ParentState(TypedDict):
        images: list[str]
        question: str
        rationale: str | None
        answer: str
        answers: Annotated[list[str], operator.add]

    builder = StateGraph(ParentState).add_sequence(
        [("vision", create_graph()), ("collect", lambda state: {"answers": [state["answer"]]})]
    )
    parent = builder.add_edge(START, "vision").compile(InMemorySaver())
    questions = [
        {"images": [str(graph_input["images"][0])], "question": text} for text in (QUESTION, "How many shapes?")
    ]
    parent.invoke(questions[0], THREAD_CONFIG)
    events = list(parent.stream(questions[1], THREAD_CONFIG, stream_mode="updates", subgraphs=True))
    assert any("rationalise" in update for _, update in events)
    expected_answers = [create_graph().invoke(question)["answer"] for question in questions]
    assert parent.get_state(THREAD_CONFIG).values["answers"] == expected_answers


class EndlessModel:
    """Emits tokens until its callback raises, or until a timeout."""

    def __init__(self):
        self.started = threading.Event()
        self.cancelled = threading.Event()

    def generate(self, prompt, sampling_params, on_token=None):
        self.started.set()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while time.monotonic() < deadline:
                on_token("word ")
                time.sleep(0.01)
        except Exception:
            self.cancelled.set()
            raise
        raise TimeoutError


@pytest.mark.parametrize("action", ["close", "cancel"])
async def test_closing_or_cancelling_a_run_stops_generation(graph_input, action):
    model = EndlessModel()
    graph = build_graph(Settings(method="direct"), context=GraphContext(model=model))
    if action == "close":
        events = graph.stream(graph_input, stream_mode="custom")
        next(events)
        events.close()
    else:
        task = asyncio.create_task(graph.ainvoke(graph_input))
        await asyncio.to_thread(model.started.wait, TIMEOUT_SECONDS)
        task.cancel()
    assert await asyncio.to_thread(model.cancelled.wait, TIMEOUT_SECONDS)


def test_review_in_a_subgraph_interrupts_the_parent(create_graph, photo):
    class ParentState(TypedDict):
        images: list[str]
        question: str
        answer: str

    builder = (
        StateGraph(ParentState)
        .add_node("vision", create_graph(review=True, rationale_weight=9))
        .add_edge(START, "vision")
    )
    parent = builder.compile(InMemorySaver())
    graph_input = {"images": [str(photo)], "question": QUESTION}
    assert parent.invoke(graph_input, THREAD_CONFIG)["__interrupt__"][0].value["rationale"]
    expected = create_graph(rationale_weight=9).invoke(graph_input | {"rationale": "It is green."})
    assert parent.invoke(Command(resume="It is green."), THREAD_CONFIG)["answer"] == expected["answer"]


def test_real_model_follows_the_edited_rationale(create_graph, graph_input, real_model):
    graph = create_graph(InMemorySaver(), model=real_model, review=True, rationale_weight=5, brief=True)
    graph.invoke(graph_input, THREAD_CONFIG)
    assert "green" in graph.invoke(Command(resume="The circle is green."), THREAD_CONFIG)["answer"].lower()
    assert "red" in graph.invoke(redo(rationale_weight=0), THREAD_CONFIG)["answer"].lower()
