"""Runs the command line in this process, through the same entry point as a shell does."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from counterlens.apps.cli.main import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capfd, monkeypatch):
    def run_command(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["counterlens", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capfd.readouterr())

    return run_command


@pytest.fixture
def model_options(tiny_smolvlm):
    return "--model", tiny_smolvlm, "--answer-tokens", 4, "--rationale-tokens", 4


@pytest.fixture
def questions_path(tmp_path, photo):
    path = tmp_path / "questions.jsonl"
    rows = [{"id": number, "image": str(photo), "question": f"Is there a {number}?"} for number in range(5)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def start_command(*arguments, setup_code="pass", **options):
    """Start the command in a subprocess that first runs `setup_code`."""
    code = f"{setup_code}\nfrom counterlens.apps.cli.main import main\nmain()"
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options
    )
