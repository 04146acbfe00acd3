"""The first question that needs the detector downloads it."""

import threading
from concurrent.futures import ThreadPoolExecutor

from counterlens import GraphContext, Settings, build_graph
from counterlens.agents.planner.base import Plan
from counterlens.errors import SetupError
from counterlens.execution.tools.owlvit import OwlVit
from counterlens.programs.parser import parse_program

TIMEOUT_SECONDS = 120


class CountingPlanner:
    def plan(self, question):
        return Plan(parse_program("Find(balls), Count()"), 1.0)


def test_others_keep_decoding_during_the_download_and_a_failed_one_is_retried(tiny_smolvlm, photo, monkeypatch):
    download_started = threading.Event()
    download_failed = threading.Event()
    wait_results = []

    def fail_download(*arguments):
        download_started.set()
        wait_results.append(download_failed.wait(TIMEOUT_SECONDS))
        raise SetupError("the network is down")

    monkeypatch.setattr(OwlVit, "load", fail_download)  # the download itself has no seam
    options = {"model": tiny_smolvlm, "precision": "exact", "answer_tokens": 2, "shots": 0}
    auto_graph = build_graph(Settings(**options, early_exit=False), context=GraphContext(planner=CountingPlanner()))
    graph_input = {"images": [photo], "question": "How many balls are there?"}
    with ThreadPoolExecutor(1) as executor:
        first_result = executor.submit(auto_graph.invoke, graph_input)
        assert download_started.wait(TIMEOUT_SECONDS)
        assert build_graph(Settings(**options, method="direct")).invoke(graph_input)["answer_tokens"] == 2
        download_failed.set()
        assert first_result.result()["tool_errors"] == {"detector": "the network is down"}
    auto_graph.invoke(graph_input)
    assert wait_results == [True, True]
