"""Resuming: no stale answer is trusted, and no file that counterlens did not write is replaced."""

import json
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from counterlens.batch.answers_file import ResumeMode
from counterlens.batch.runner import BatchRunner
from counterlens.datasets.questions import Question
from counterlens.datasets.tables import read_rows
from counterlens.errors import InputError, SetupError
from tests.command_line import read_jsonl
from tests.fake_models import ScriptedModel

RELEASED_FILES = Path(__file__).parents[1] / "released_formats" / "files"


class RecordingJob:
    """Answers two questions with `result`, and records their ids."""

    def __init__(self, photo):
        self.questions = [Question(index, (str(photo),), f"Q{index}?", image_names=("a.png",)) for index in range(2)]
        self.result = {"answer": "=1+1", "value": "=1+1"}
        self.context = ScriptedModel({}).create_context()

    def run(self, path, resume_mode=ResumeMode.VERIFY):
        answered_ids = []

        def answer(graph, question):
            answered_ids.append(question.id)
            return self.result

        BatchRunner(self.context, answer=answer).write_answers(path, self.questions, resume_mode)
        return sorted(answered_ids)


@pytest.fixture
def job(photo):
    return RecordingJob(photo)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "answers.jsonl"


def edit_stamps(path, **changes):
    path.write_text("".join(json.dumps(row | {"stamp": row["stamp"] | changes}) + "\n" for row in read_jsonl(path)))


def test_rows_echo_the_current_image_name_and_changed_choices_are_asked_again(job, path):
    job.run(path)
    job.questions = [replace(job.questions[0], image_names=("b.png",)), replace(job.questions[1], choices=("x", "y"))]
    assert job.run(path) == [1]
    assert [(row["image"], row["question"]) for row in read_jsonl(path)] == [("b.png", "Q0?"), ("a.png", "Q1?")]


def test_new_weights_in_the_same_directory_are_refused(cli, questions_path, tiny_smolvlm, path, tmp_path):
    from safetensors.torch import load_file, save_file

    model_directory = shutil.copytree(tiny_smolvlm, tmp_path / "model")
    command = (
        "batch",
        questions_path,
        "--out",
        path,
        "--model",
        model_directory,
        "--method",
        "direct",
        "--answer-tokens",
        1,
    )
    assert cli(*command).status == 0
    original = path.read_bytes()
    weights = {name: tensor * 2 for name, tensor in load_file(model_directory / "model.safetensors").items()}
    save_file(weights, model_directory / "model.safetensors")
    result = cli(*command)
    assert (result.status, path.read_bytes()) == (2, original)
    assert "before the model changed" in result.err
    assert (cli(*command, "--keep-answers").status, path.read_bytes()) == (0, original)


def test_answers_of_another_release_are_saved_and_asked_again(job, path, caplog):
    job.run(path)
    edit_stamps(path, release="0.0.1")
    original = path.read_bytes()
    path.with_name("answers.backup-1.jsonl").write_text("mine")
    assert job.run(path, ResumeMode.KEEP) == []
    assert job.run(path) == [0, 1]
    assert path.with_name("answers.backup-1.jsonl").read_text() == "mine"
    assert path.with_name("answers.backup-2.jsonl").read_bytes() == original
    assert "answers.backup-2.jsonl" in caplog.text


@pytest.mark.parametrize("name", ["answers.jsonl", "answers.csv"])
def test_a_format_1_file_is_saved_whole_and_asked_again(job, tmp_path, name):
    shutil.copy(RELEASED_FILES / "answers.jsonl", tmp_path / name)
    assert job.run(tmp_path / name) == [0, 1]
    [backup_path] = tmp_path.rglob("answers.backup-1.jsonl")
    assert backup_path.read_bytes() == (RELEASED_FILES / "answers.jsonl").read_bytes()


def test_a_newer_format_is_refused(job, path):
    job.run(path)
    edit_stamps(path, format=3)
    with pytest.raises(SetupError, match="newer counterlens"):
        job.run(path)


@pytest.mark.parametrize(
    "failure", [{"error": "out of memory"}, {"answer": "x", "tool_errors": {"detector": "offline"}}]
)
def test_a_failed_row_or_one_answered_without_a_tool_is_asked_again(job, path, failure):
    job.result, result = failure, job.result
    job.run(path)
    job.result = result
    assert [job.run(path), job.run(path)] == [[0, 1], []]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx"])
@pytest.mark.parametrize(
    "row", [{"id": 0, "error": None}, {"id": 0, "error": "timeout"}, {"id": 0, "error": "", "stamp": {"day": 1}}]
)
def test_another_tools_file_is_refused(job, tmp_path, row, suffix):
    path = tmp_path / f"theirs{suffix}"
    path.write_text(json.dumps(row) + "\n")
    with pytest.raises(SetupError, match="--overwrite"):
        job.run(path)
    assert read_jsonl(path) == [row]
    assert job.run(path, ResumeMode.OVERWRITE) == [0, 1]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_a_resume_keeps_the_mode_and_the_link(job, tmp_path, suffix, create_link):
    target, link = tmp_path / f"target{suffix}", tmp_path / f"link{suffix}"
    job.run(target)
    target.chmod(0o600)
    create_link(link, target)
    job.questions.append(replace(job.questions[0], id=2))
    assert job.run(link if create_link is Path.symlink_to else target) == [2]
    assert (link.samefile(target), stat.S_IMODE(target.stat().st_mode), len(read_rows(target))) == (True, 0o600, 3)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_the_suffix_selects_a_table_that_resumes_until_it_is_edited(job, tmp_path, suffix):
    path = tmp_path / f"answers{suffix}"
    assert [job.run(path), job.run(path)] == [[0, 1], []]
    rows = read_rows(path, ["id", "answer"])
    assert [(str(row["id"]), row["image"], row["value"]) for row in rows] == [
        ("0", "a.png", "=1+1"),
        ("1", "a.png", "=1+1"),
    ]
    path.write_bytes(b"edited")
    with pytest.raises(SetupError, match="was edited"):
        job.run(path)
    path.rename(tmp_path / "mine")
    assert (job.run(path), read_rows(path, ["id", "answer"])) == ([], rows)


def test_a_workbook_format_that_cannot_be_written_is_refused(job, tmp_path):
    with pytest.raises(InputError, match=r"use \.xlsx"):
        job.run(tmp_path / "answers.xls")
