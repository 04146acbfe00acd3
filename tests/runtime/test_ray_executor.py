"""A local Ray cluster of two workers against one process."""

import base64
import json
from contextlib import suppress

import psutil
import pytest

from counterlens.retrieval.store import PairStore
from tests.command_line import read_jsonl, start_command
from tests.decoders.helpers import create_noise_image
from tests.serving import wait_until

pytest.importorskip("ray")


@pytest.fixture
def gold_path(tmp_path):
    for number in range(24):
        create_noise_image(number).save(tmp_path / f"{number}.png")
    rows = [{"id": n, "image": f"{n % 24}.png", "question": f"Is there a {n}?", "answer": "no"} for n in range(384)]
    (tmp_path / "gold.json").write_text(json.dumps(rows))
    return tmp_path / "gold.json"


def read_answers(path):
    return [(row["id"], row["answer"], row["rationale"]) for row in read_jsonl(path)]


def find_workers(process):
    workers = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "MapWorker" in " ".join(child.cmdline()):
                workers.append(child)
    return workers


def test_a_batch_gives_the_same_answers_though_a_worker_is_killed(cli, model_options, gold_path, tmp_path):
    command = "batch", gold_path, "--method", "red", *model_options
    output_path = tmp_path / "distributed.jsonl"
    with start_command(*command, "--out", output_path, "--ray", 2) as process:
        wait_until(lambda: (output_path.exists() and output_path.stat().st_size) or process.poll() is not None)
        workers = find_workers(process)
        row_count = output_path.read_bytes().count(b"\n")
        connections = [
            connection for child in psutil.Process(process.pid).children(True) for connection in child.net_connections()
        ]
        workers[0].kill()
        assert process.communicate()[1].endswith("384 answered, 0 failed\n")
    assert (len(workers), row_count < 384) == (2, True)
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in connections} <= {"127.0.0.1", "::1"}
    assert cli(*command, "--out", tmp_path / "local.jsonl").status == 0
    assert read_answers(output_path) == read_answers(tmp_path / "local.jsonl")


def run_on_ray(*command):
    with start_command(*command, "--ray", 2) as process:
        errors = process.communicate()[1]
    return process.returncode, errors


@pytest.mark.slow
def test_an_evaluation_gives_the_same_answers(cli, model_options, gold_path, tmp_path):
    command = "eval", "custom", gold_path, "--methods", "direct,red", "--limit", 150, *model_options
    assert (
        run_on_ray(*command, "--out", tmp_path / "distributed")[0]
        == cli(*command, "--out", tmp_path / "local").status
        == 0
    )
    for name in ("direct.jsonl", "red.jsonl"):
        assert read_answers(tmp_path / "distributed" / name) == read_answers(tmp_path / "local" / name)


@pytest.mark.slow
def test_a_build_gives_the_same_store(cli, annotation_directory, tmp_path):
    command = "pairs", "build", annotation_directory / "panoptic_val.json", "--edits", 6
    assert (
        run_on_ray(*command, "--out", tmp_path / "distributed")[0]
        == cli(*command, "--out", tmp_path / "local").status
        == 0
    )
    assert list(PairStore(tmp_path / "distributed")) == list(PairStore(tmp_path / "local")) != []


@pytest.mark.slow
def test_a_setup_error_in_a_worker_is_reported_in_one_line(questions_path):
    status, errors = run_on_ray("batch", questions_path, "--model", "./no/such/model")
    assert (status, "Traceback" in errors) == (2, False), errors
    assert errors.splitlines()[-1].startswith("error: model ./no/such/model: cannot be loaded")


@pytest.mark.slow
def test_an_extraction_from_embedded_images_gives_the_same_table(cli, model_options, gold_path, tmp_path):
    images = [{"image": base64.b64encode(path.read_bytes()).decode()} for path in sorted(tmp_path.glob("*.png"))]
    (tmp_path / "images.json").write_text(json.dumps(images))
    fields = "--field", "color", "--field", "shape", "--field", "size:small|large"
    command = "extract", tmp_path / "images.json", *fields, "--method", "direct", *model_options
    status, errors = run_on_ray(*command, "--out", tmp_path / "distributed.jsonl")
    assert (status, cli(*command, "--out", tmp_path / "local.jsonl").status) == (0, 0), errors
    distributed_rows = read_jsonl(tmp_path / "distributed.jsonl")
    assert distributed_rows == [pytest.approx(row, abs=0.002) for row in read_jsonl(tmp_path / "local.jsonl")]
