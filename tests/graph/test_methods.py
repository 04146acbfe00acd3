"""Each method is the preset that its paper describes."""

import json
from typing import NamedTuple

import pytest

from counterlens import GraphContext, Settings, build_graph
from counterlens.decoders.combiners import create_red_combiner
from counterlens.decoders.messages import get_prompt_images
from counterlens.evaluation.response_cache import ResponseCache

QUESTION = "What color is the circle?"


class Request(NamedTuple):
    streams: tuple
    sampling_params: object


class RecordingModel:
    """Passes everything on to `model`, and appends request generation to `requests`."""

    def __init__(self, model, requests):
        self._model = model
        self._requests = requests
        for name in ("default_image_edge", "max_image_edge", "context_length", "count_tokens"):
            setattr(self, name, getattr(model, name))
        self.score_candidates = model.score_candidates
        self.select_best_candidate = model.select_best_candidate

    def generate(self, prompt, sampling_params, on_token=None):
        self._requests.append(Request((prompt,), sampling_params))
        return self._model.generate(prompt, sampling_params, on_token)

    def generate_combined(self, streams, combiner, sampling_params, on_token=None):
        self._requests.append(Request(streams, sampling_params))
        return self._model.generate_combined(streams, combiner, sampling_params, on_token)


@pytest.fixture
def requests():
    return []


@pytest.fixture
def run_graph(tiny_smolvlm, photo, requests):
    def invoke(rationale=None, question=QUESTION, choices=None, **overrides):
        settings = Settings(**{"model": tiny_smolvlm, "answer_tokens": 8, "rationale_tokens": 8} | overrides)
        context = GraphContext(settings, wrap_model=lambda model, name: RecordingModel(model, requests))
        request = {"images": [photo], "question": question, "rationale": rationale, "choices": choices}
        return build_graph(context=context).invoke(request)

    return invoke


def get_prompt_text(prompt):
    return "".join(part if isinstance(part, str) else "[image]" for turn in prompt for part in turn.parts)


@pytest.mark.parametrize(
    ("method", "nodes", "streams"),
    [
        ("direct", [], [(1, False)]),
        ("vcd", [], [(1, False), (1, False)]),
        ("cot", ["rationalise", "check"], [(1, True)]),
        ("ccot", ["rationalise", "check"], [(1, True)]),
        ("red", ["rationalise", "check"], [(1, False), (0, True)]),
        ("ccot-red", ["rationalise", "check"], [(1, False), (0, True)]),
        ("ddcot", ["rationalise", "check"], [(1, True)]),
        ("vcd-icd", [], [(1, False), (1, False)]),
        ("rationale-only", ["rationalise", "check"], [(0, True)]),
        ("mixture", ["rationalise", "check"], [(1, False), (0, True)]),
        ("reversed", ["rationalise", "check"], [(0, True), (1, False)]),
        ("red-vcd", ["rationalise", "check"], [(1, False), (1, False), (0, True)]),
        ("coct", ["plan", "retrieve"], [(5, False)]),
        ("full", ["plan", "retrieve", "rationalise", "check"], [(1, False), (0, True)]),
    ],
)
def test_a_method_runs_its_nodes_and_streams(run_graph, requests, method, nodes, streams):
    result = run_graph(method=method)
    assert list(result["seconds"]) == ["prepare", *nodes, "answer"]
    actual_streams = [
        (len(get_prompt_images(prompt)), "Context: " in get_prompt_text(prompt)) for prompt in requests[-1].streams
    ]
    assert actual_streams == streams
    assert json.loads(json.dumps(result)) == result


def test_cocts_prompt_shows_each_side_of_each_pair_then_the_test(run_graph, requests):
    result = run_graph(method="coct", shots=1)
    text = get_prompt_text(requests[-1].streams[0])
    assert [line[:2] for line in text.splitlines()[1:] if line] == [
        *["V:", "Q:", "R:", "K:", "A:"] * 2,
        "V:",
        "Q:",
        "R:",
        "A:",
    ]
    assert f"A: {result['examples'][0]['counterfactual']['answer']}\n" in text
    assert text.endswith(f"Q: {QUESTION}\nR: Find(circle), Query(color)\nA:")


@pytest.mark.parametrize(
    ("method", "lines"),
    [
        ("coct-zero-shot", {"V": 1, "R": 1, "K": 0}),
        ("coct-random", {"V": 5, "R": 5, "K": 4}),
        ("coct-knowledge", {"V": 5, "R": 5, "K": 4}),
        ("coct-originals", {"V": 3, "R": 3, "K": 2}),
        ("coct-counterfactuals", {"V": 3, "R": 3, "K": 2}),
        ("coct-no-tlm", {"V": 5, "R": 5, "K": 4}),
        ("coct-no-reasoning", {"V": 5, "R": 0, "K": 4}),
        ("coct-no-knowledge", {"V": 5, "R": 5, "K": 0}),
        ("autocot", {"V": 3, "R": 0, "K": 2}),
        ("active-prompting", {"V": 3, "R": 0, "K": 2}),
    ],
)
def test_cocts_baselines_and_ablations_shape_the_prompt(run_graph, requests, method, lines):
    run_graph(method=method)
    text = get_prompt_text(requests[-1].streams[0])
    assert {letter: text.count(f"\n{letter}:") for letter in lines} == lines


def test_a_lambda_sweep_generates_one_rationale_and_equals_separate_runs(tiny_smolvlm, photo, run_graph, requests):
    weights = [0, 0.001, 0.002, 9]
    cache = ResponseCache(tuple(map(create_red_combiner, weights)))
    context = GraphContext(wrap_model=lambda model, name: cache.wrap_model(RecordingModel(model, requests), name))
    results = []
    for weight in weights:
        settings = Settings(
            model=tiny_smolvlm, method="red", rationale_weight=weight, answer_tokens=8, rationale_tokens=8
        )
        results.append(build_graph(settings, context=context).invoke({"images": [photo], "question": QUESTION}))
    assert [len(request.streams) for request in requests] == [1, 2, 2]
    for weight, result in zip(weights, results, strict=True):
        expected = run_graph(method="red", rationale_weight=weight)
        assert result["answer"] == expected["answer"]
        assert result["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)


@pytest.mark.parametrize("method", ["direct", "red", "coct"])
def test_given_choices_bound_the_value(run_graph, method):
    choices = ['bright "red"', "blue", "grün"]
    result = run_graph(method=method, choices=choices)
    assert result["value"] == result["answer"]
    assert result["value"] in choices


def test_the_writer_is_not_shown_the_answers_of_the_examples(run_graph, requests):
    run_graph(method="full", shots=1)
    text = get_prompt_text(requests[0].streams[0])
    assert (text.count("\nK:"), text.count("\nA:")) == (2, 0)


def test_lambda_zero_is_direct_and_a_large_one_is_not(run_graph):
    direct, zero, large = (
        run_graph(method=m, rationale_weight=w)["answer"] for m, w in [("direct", 0), ("red", 0), ("red", 9)]
    )
    assert direct == zero != large


@pytest.mark.parametrize("method", ["red", "full"])
def test_a_supplied_rationale_is_used_and_none_is_written(run_graph, requests, method):
    result = run_graph("It is {green} <image>.", method=method)
    assert result["rationale"] == "It is {green} <image>."
    assert "rationalise" not in result["seconds"]
    assert result["rationale"] in get_prompt_text(requests[-1].streams[1])


def test_a_scene_graph_is_valid_json_and_a_failed_check_gets_one_retry(run_graph, requests):
    result = run_graph(method="full", rationale_kind="scene-graph", rationale_tokens=30, shots=0)
    assert set(json.loads(result["rationale"])) == {"objects", "relations"}
    assert [request.sampling_params.schema is not None for request in requests] == [True, True, False]
    assert "Be sure to describe: circle" in get_prompt_text(requests[1].streams[0])
    assert any("failed its check" in note for note in result["notes"])
    assert any("rationale was cut off" in note for note in result["notes"])


def test_brief_appends_its_instruction(run_graph, requests):
    run_graph(method="direct", brief=True)
    assert (
        get_prompt_text(requests[0].streams[0])
        == f"[image]{QUESTION}\nAnswer the question using a single word or phrase."
    )


def test_the_whole_graph_runs_on_qwen3_vl(run_graph, tiny_qwen3_vl):
    result = run_graph(method="full", model=tiny_qwen3_vl)
    assert (len(result["examples"]), result["answer_tokens"]) == (2, 8)


def test_batched_answers_equal_single_answers(tiny_smolvlm, photo):
    graph = build_graph(
        Settings(model=tiny_smolvlm, method="full", precision="exact", answer_tokens=6, rationale_tokens=6)
    )
    inputs = [
        {"images": [photo] * count, "question": text} for count in (0, 1, 3) for text in (QUESTION, "How many stars?")
    ]
    assert [result["answer"] for result in graph.batch(inputs)] == [
        graph.invoke(request)["answer"] for request in inputs
    ]
