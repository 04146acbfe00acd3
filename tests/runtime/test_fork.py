"""A forked process never waits for a thread that it did not inherit."""

import multiprocessing

import pytest

from counterlens import Settings, build_graph
from counterlens.errors import SetupError
from counterlens.runtime.executors import ProcessLocalExecutor

TIMEOUT_SECONDS = 60

pytestmark = [
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this platform has no fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


def assert_succeeds_in_forked_child(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    assert process.exitcode == 0


def test_question_after_fork_raises_and_the_parent_keeps_answering(tiny_smolvlm, photo):
    settings = Settings(model=tiny_smolvlm, method="direct", answer_tokens=2)
    graph = build_graph(settings)
    graph_input = {"images": [photo], "question": "What is it?"}
    expected_answer = graph.invoke(graph_input)["answer"]

    def ask_in_child():
        for child_graph in (graph, build_graph(settings)):
            with pytest.raises(SetupError, match="forked after a model was loaded"):
                child_graph.invoke(graph_input)

    assert_succeeds_in_forked_child(ask_in_child)
    assert graph.invoke(graph_input)["answer"] == expected_answer


def test_executor_starts_new_threads_in_a_forked_child():
    executor = ProcessLocalExecutor(1, "test")
    assert executor.submit(abs, -1).result() == 1

    def submit_in_child():
        assert executor.submit(abs, -2).result() == 2

    assert_succeeds_in_forked_child(submit_in_child)
