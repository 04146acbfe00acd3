"""Fault injection: each long job is stopped in each way, and must resume to the result of an uninterrupted run."""

import json
import signal
import subprocess
from contextlib import suppress

import pytest

from counterlens.agents.planner.storage import WEIGHTS
from counterlens.errors import SetupError
from counterlens.retrieval.store import PairStore
from counterlens.training import run
from tests.command_line import read_jsonl, start_command
from tests.serving import wait_until

pytest.importorskip("resource")


class BatchJob:
    max_file_bytes = 30_000

    def __init__(self, directory, model, photo, sources):
        rows = [{"id": number, "image": str(photo), "question": f"Is there a {number}?"} for number in range(400)]
        (directory / "questions.json").write_text(json.dumps(rows))
        self.command = (
            "batch",
            directory / "questions.json",
            "--model",
            model,
            "--method",
            "direct",
            "--answer-tokens",
            8,
        )

    def has_saved_progress(self, output_path):
        return output_path.read_bytes().count(b"\n") if output_path.exists() else 0

    def read_result(self, output_path):
        return [(row["id"], row["answer"]) for row in read_jsonl(output_path)]


class BuildJob:
    max_file_bytes = 120_000

    def __init__(self, directory, model, photo, sources):
        self.command = "pairs", "build", sources / "panoptic_val.json", "--edits", 12

    def has_saved_progress(self, output_path):
        with suppress(SetupError):
            return len(PairStore(output_path))

    def read_result(self, output_path):
        store = PairStore(output_path)
        return [(pair, [store.load_image(side.image).digest for side in pair.sides.values()]) for pair in store]


class TrainingJob:
    max_file_bytes = 1_000_000

    def __init__(self, directory, model, photo, sources):
        (directory / "questions.json").write_text('[{"question": "Any owls?", "functions": ["select", "exist"]}]')
        self.command = "train", directory / "questions.json", "--steps", 10, "--held-out", 0
        self.command += "--batch-size", 3, "--checkpoint-interval", 2

    def has_saved_progress(self, output_path):
        return (output_path / run.CHECKPOINT).exists()

    def read_result(self, output_path):
        return (output_path / WEIGHTS).read_bytes()


@pytest.mark.parametrize("job_class", [BatchJob, BuildJob, pytest.param(TrainingJob, marks=pytest.mark.slow)])
def test_a_job_resumes_after_a_full_disk_a_second_writer_sigkill_and_sigint(
    job_class, cli, tiny_smolvlm, photo, annotation_directory, tmp_path
):
    job = job_class(tmp_path, tiny_smolvlm, photo, annotation_directory)
    uninterrupted, full, killed, interrupted = (
        tmp_path / name for name in ("uninterrupted", "full", "killed", "interrupted")
    )
    assert cli(*job.command, "--out", uninterrupted).status == 0

    def start_job(output_path, setup_code="pass"):
        return start_command(*job.command, "--out", output_path, setup_code=setup_code, stdout=subprocess.DEVNULL)

    # Files cannot grow past this size, so a write is cut short as on a full disk.
    with start_job(
        full, f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [{job.max_file_bytes}] * 2)"
    ) as process:
        message = process.communicate()[1].splitlines()[-1]
    assert process.returncode in (1, 2)
    assert message.startswith(f"error: {full}")

    with start_job(killed) as process:
        wait_until(lambda: job.has_saved_progress(killed))
        process.send_signal(signal.SIGSTOP)
        second_run = cli(*job.command, "--out", killed)
        process.kill()
    assert (second_run.status, "another run is writing" in second_run.err) == (2, True)

    with start_job(interrupted, "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)") as process:
        wait_until(lambda: job.has_saved_progress(interrupted))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130

    for output_path in (full, killed, interrupted):
        assert cli(*job.command, "--out", output_path).status == 0
        assert job.read_result(output_path) == job.read_result(uninterrupted)
