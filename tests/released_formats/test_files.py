"""The planner, profile, answers file and report of release 0.1.0 open and can be continued."""

import json
import shlex
from pathlib import Path

import pytest

from counterlens import Settings, build_graph
from counterlens.agents.trained_planner import TrainedPlanner
from counterlens.programs.schema import program_to_json

RELEASED_OPTIONS = shlex.split("--model model --method red --answer-tokens 4 --rationale-tokens 6 --precision exact")
NEW_QUESTION = {"id": 2, "image": "shapes.png", "question": "How many shapes are there?", "answer": "2"}


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def append_question():
    with Path("questions.jsonl").open("a") as file:
        file.write(json.dumps(NEW_QUESTION) + "\n")


def assert_rows_are_preserved(released_rows, rows):
    """Compare every result field. `seconds` differs if a row was answered again."""
    rows_by_id = {str(row["id"]): row for row in rows}
    assert sorted(rows_by_id) == ["0", "1", "2"]
    for released_row in released_rows:
        row = rows_by_id[str(released_row["id"])]
        expected = {key: value for key, value in released_row.items() if key != "stamp"}
        assert {key: row[key] for key in expected} == expected


def test_planner_predicts_the_released_programs(released_outputs):
    planner = TrainedPlanner.load(Path("planner"))
    for question, expected in released_outputs["plans"].items():
        plan = planner.plan(question)
        assert program_to_json(plan.program) == expected["program"]
        assert plan.confidence == pytest.approx(expected["confidence"], abs=0.02)


def test_profile_sets_the_rationale_weight_and_shot_count():
    settings = Settings(model="model", method="full", profile="profile.json", answer_tokens=2, rationale_tokens=2)
    result = build_graph(settings).invoke({"images": ["shapes.png"], "question": "What color is the circle?"})
    assert result["rationale_weight"] == 0.3
    assert len(result["examples"]) == 1


def test_profile_routing_lets_auto_exit_at_the_glance():
    settings = Settings(model="model", profile="profile.json", answer_tokens=2)
    result = build_graph(settings).invoke({"images": ["shapes.png"], "question": "Write a poem about this."})
    assert result["route"] == "glance"


def test_batch_resumes_the_answers_file(cli):
    released_rows = read_rows("answers.jsonl")
    append_question()
    outcome = cli("batch", "questions.jsonl", "--out", "answers.jsonl", "--keep-answers", *RELEASED_OPTIONS)
    assert outcome.status == 0, outcome.err
    assert_rows_are_preserved(released_rows, read_rows("answers.jsonl"))


def test_eval_resumes_the_report_directory(cli):
    released_report = json.loads(Path("report/report.json").read_text())
    released_rows = {method: read_rows(f"report/{method}.jsonl") for method in ("direct", "red")}
    append_question()
    outcome = cli(
        "eval",
        "custom",
        "questions.jsonl",
        "--out",
        "report",
        "--methods",
        "direct,red",
        "--keep-answers",
        *RELEASED_OPTIONS,
    )
    assert outcome.status == 0, outcome.err
    report = json.loads(Path("report/report.json").read_text())
    assert report.keys() >= released_report.keys()
    for method, rows in released_rows.items():
        assert report["methods"][method].keys() >= released_report["methods"][method].keys()
        assert_rows_are_preserved(rows, read_rows(f"report/{method}.jsonl"))
