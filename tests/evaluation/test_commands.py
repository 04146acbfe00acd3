import json

import pytest

from counterlens.apps.reports.evaluation_report import render_html_report
from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.decoders.engine.engine import Engine
from counterlens.evaluation.summary import summarize_results
from counterlens.evaluation.tasks import TASKS
from counterlens.synthesis.starter import load_starter_store
from tests.command_line import read_jsonl


def test_eval_shares_rationales_counts_failures_and_resumes(cli, model_options, gold_path, tmp_path, monkeypatch):
    gold_path.write_text(
        gold_path.read_text() + '\n{"id": "<i>", "image": "gone.png", "question": "?", "answer": "no"}'
    )
    requests = []
    generate = Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda self, *args: requests.append(args[0]) or generate(self, *args))
    sweep_options = "--methods", "direct,cot,red", "--lambdas", "0.1,1"
    command = "eval", "custom", gold_path, "--out", tmp_path / "out", *sweep_options, *model_options
    result = cli(*command, "--json")
    methods = result.rows[0]["methods"]
    assert (result.status, list(methods)) == (1, ["direct", "cot", "red λ=0.1", "red λ=1"])
    assert all([failure["id"] for failure in method["failed"]] == ["<i>"] for method in methods.values())
    assert sum(request.streams[0][0].parts[-1].startswith("Describe") for request in requests) == 25
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    requests.clear()
    assert "red λ=1" in cli(*command).out
    assert requests == []


def test_a_store_that_holds_a_copy_of_a_test_image_is_refused(cli, model_options, tmp_path):
    store = load_starter_store()
    original = next(pair for pair in store if pair.split == "train").original
    store.load_image(original.image).decode().resize((300, 300)).save(tmp_path / "copy.jpg", quality=70)
    (tmp_path / "gold.csv").write_text("image,question,answer\ncopy.jpg,What?,x")
    result = cli(
        "eval", "custom", tmp_path / "gold.csv", "--out", tmp_path / "out", "--store", store.directory, *model_options
    )
    assert (result.status, "holds the test image copy.jpg" in result.err) == (2, True)


def test_a_judged_benchmark_is_refused_before_any_answering(cli, gold_path, tmp_path):
    assert "--judge" in cli("eval", "mm-vet", gold_path, "--out", tmp_path / "out").err


@pytest.mark.parametrize("name", ["report.json", "report.html", "direct.jsonl"])
def test_eval_does_not_overwrite_foreign_files(cli, model_options, photo, tmp_path, name):
    (tmp_path / "gold.json").write_text(json.dumps({"image": str(photo), "question": "Red?", "answer": "yes"}))
    (tmp_path / name).write_text('{"mine": 1}')
    result = cli("eval", "custom", tmp_path / "gold.json", "--out", tmp_path, "--methods", "direct", *model_options)
    assert (result.status, (tmp_path / name).read_text()) == (2, '{"mine": 1}')


def test_eval_answers_as_batch_does_and_a_method_may_have_its_own_options(cli, model_options, gold_path, tmp_path):
    baseline = "direct --brief --image-edge 64"
    command = "eval", "custom", gold_path, "--out", tmp_path / "out", "--methods", f"{baseline},direct", "--json"
    result = cli(*command, *model_options)
    methods = result.rows[0]["methods"]
    assert methods[baseline]["settings"] == methods["direct"]["settings"] | {"brief": True, "image_edge": 64}
    assert "--brief --image-edge 64" in result.err
    assert cli("batch", gold_path, "--out", tmp_path / "batch.csv", "--method", "direct", *model_options).status == 0
    batch_rows = read_jsonl(tmp_path / "batch.csv.counterlens" / "answers.jsonl")
    assert {row["id"]: row["stamp"] for row in read_jsonl(tmp_path / "out" / "direct.jsonl")} == {
        str(row["id"]): row["stamp"] for row in batch_rows
    }
    accuracy = cli("score", "custom", tmp_path / "batch.csv", "--gold", gold_path, "--json").rows[0]["accuracy"]
    assert accuracy == methods["direct"]["credit"] == 100 - 4 * len(methods["direct"]["wrong"])


@pytest.mark.parametrize("column", ["image_path", "images", "File Name"])
def test_eval_uses_the_image_under_a_common_column_name(cli, model_options, photo, tmp_path, column):
    (tmp_path / "gold.csv").write_text(f"{column},question,answers\n{photo},Red?,yes")
    cli("eval", "custom", tmp_path / "gold.csv", "--out", tmp_path / "out", "--methods", "direct", *model_options)
    [row] = read_jsonl(tmp_path / "out" / "direct.jsonl")
    assert (row["image"], row["route"]) == (str(photo), "answer")


@pytest.mark.parametrize(
    ("text", "methods", "expected_message"),
    [
        ("id,image,question,answer\n7,,Red?,yes", "direct", "id 7 has no image"),
        ("id,snapshot,question,answer\n7,a.png,Red?,yes", "direct", "id 7 has no image"),
        ("id,image,question,answer\n7,a.png,Red?,yes", "direct --edge 5", "--edge 5"),
    ],
)
def test_eval_refuses_a_row_without_an_image_and_an_unknown_option(cli, tmp_path, text, methods, expected_message):
    (tmp_path / "gold.csv").write_text(text)
    result = cli("eval", "custom", tmp_path / "gold.csv", "--out", tmp_path / "out", "--methods", methods)
    assert (result.status, expected_message in result.err) == (2, True)


def test_the_report_names_the_tools_that_failed():
    items = [EvaluationItem(str(index), (), "Q?", ("yes",)) for index in range(2)]
    rows = [{"answer": "no", "tool_errors": {"detector": "offline"}}] * 2
    summary = summarize_results(TASKS["custom"], items, {"auto": rows})
    summary["methods"]["auto"]["settings"] = {"method": "auto"}
    assert "the detector failed on 2 items: offline" in render_html_report(summary, "title")
