"""Threads that release 0.1.0 checkpointed in SQLite open and can be continued."""

import hashlib
from pathlib import Path

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from counterlens import GraphContext, Settings, build_graph, redo
from counterlens.decoders.messages import get_prompt_images
from counterlens.decoders.types import CompletionOutput

RELEASED_SETTINGS = {"model": "model", "answer_tokens": 4, "rationale_tokens": 6, "precision": "exact"}
THREAD_SETTINGS = {
    "evidence": {"profile": "profile.json", "brief": True},
    "review": {"method": "red", "review": True},
    "bytes": {"method": "red"},
}


class RecordingModel:
    def __init__(self):
        self.prompts = []

    def generate(self, prompt, sampling_params, on_token=None):
        self.prompts.append(prompt)
        return CompletionOutput("Round.", token_count=2, cut_off=False)


@pytest.fixture
def checkpointer():
    with SqliteSaver.from_conn_string("threads.sqlite") as saver:
        yield saver


def create_config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def open_thread(thread_id, checkpointer):
    settings = Settings(**RELEASED_SETTINGS, **THREAD_SETTINGS[thread_id])
    return build_graph(settings, checkpointer), create_config(thread_id)


@pytest.mark.parametrize("thread_id", ["evidence", "bytes"])
def test_state_holds_the_released_result(thread_id, checkpointer, released_outputs):
    graph, config = open_thread(thread_id, checkpointer)
    expected = released_outputs["threads"][thread_id]
    state = graph.get_state(config).values
    assert {key: state[key] for key in expected} == expected


@pytest.mark.parametrize("thread_id", ["evidence", "bytes"])
def test_follow_up_prompt_holds_the_released_turn_and_image(thread_id, checkpointer, released_outputs):
    model = RecordingModel()
    context = GraphContext(Settings(model="model", method="direct"), model=model)
    graph = build_graph(checkpointer=checkpointer, context=context)
    assert graph.invoke({"question": "What shape is it?"}, create_config(thread_id))["answer"] == "Round."
    [prompt] = model.prompts
    assert [message.role for message in prompt] == ["user", "assistant", "user"]
    assert prompt[1].parts == (released_outputs["threads"][thread_id]["answer"],)
    expected_digest = hashlib.sha256(Path("shapes.png").read_bytes()).hexdigest()
    assert [image.digest for image in get_prompt_images(prompt)] == [expected_digest]


def test_redo_repeats_the_decision_from_step_evidence(checkpointer, released_outputs):
    graph, config = open_thread("evidence", checkpointer)
    result = graph.invoke(redo(), config)
    assert (result["answer"], result["route"]) == ("Left", "evidence")
    assert result["rationale"] == released_outputs["threads"]["evidence"]["rationale"]


def test_auto_continues_the_evidence_thread(checkpointer):
    graph, config = open_thread("evidence", checkpointer)
    result = graph.invoke({"question": "Write a poem about this."}, config)
    assert (result["route"], result["rationale"]) == ("glance", None)
    assert result["answer"]


def test_redo_reads_the_image_that_was_passed_as_bytes(checkpointer):
    graph, config = open_thread("bytes", checkpointer)
    result = graph.invoke(redo("The square is blue."), config)
    assert (result["rationale"], result["writer"]) == ("The square is blue.", "supplied")
    assert result["answer"]


@pytest.mark.parametrize(("resume_value", "expected_writer"), [(True, "own"), ("The circle is red.", "supplied")])
def test_paused_review_resumes(resume_value, expected_writer, checkpointer, released_outputs):
    graph, config = open_thread("review", checkpointer)
    request = released_outputs["threads"]["review"]
    assert [interrupt.value for interrupt in graph.get_state(config).interrupts] == [request]
    result = graph.invoke(Command(resume=resume_value), config)
    assert result["rationale"] == (request["rationale"] if resume_value is True else resume_value)
    assert result["writer"] == expected_writer
    assert result["answer"]
