"""Runs the documented commands and snippets, with a tiny default model and a mock of the remote providers."""

import json
import re
import shlex
import shutil

import pytest
import uvicorn

from counterlens.runtime import devices
from tests.mock_providers import MockProvider
from tests.test_docs import PAGES, ROOT, extract_commands

SHORT_ANSWERS = ["--answer-tokens", "4"]
# By command prefix. They bound the run time, and select a free port.
EXTRA_ARGUMENTS = {
    "run": SHORT_ANSWERS,
    "batch": SHORT_ANSWERS,
    "extract": SHORT_ANSWERS,
    "eval": SHORT_ANSWERS,
    "explain": SHORT_ANSWERS,
    "calibrate": [*SHORT_ANSWERS, "--rationale-tokens", "2", "--shots", "0"],
    "train": ["--steps", "1"],
    "pairs build": ["--edits", "4"],
    "serve": ["--port", "0"],
    "chat": ["--port", "0"],
    "review": ["--port", "0"],
}
# Commands that read the public data sets or start a Ray cluster have tests of their own.
SKIPPED_COMMANDS = re.compile(r"\bDATA\b|(tuning|coco)\.jsonl|--ray")


def create_input_files():
    """Return the contents of the text files that the documentation names, by file name."""
    question_rows = [f"{index},photo.jpg,What color is ball {index}?,red\n" for index in range(24)]
    question_table = "id,image,question,answer\n" + "".join(question_rows)
    pair_fields = {"image": "photo.jpg", "question": "Is it red?", "pair": "1"}
    pair_rows = [
        json.dumps(pair_fields | {"id": side, "side": side, "answer": answer})
        for side, answer in [("original", "yes"), ("counterfactual", "no")]
    ]
    return {
        "questions.csv": question_table,
        "my-questions.csv": question_table,
        "labelled.csv": question_table,
        "receipt.json": re.search(r"```json\n(.*?)```", PAGES[ROOT / "docs/extraction.md"], re.DOTALL)[1],
        "questions.txt": "Any dogs?",
        "table.csv": "image,q,answer,edited,counterfactual_answer\nphoto.jpg,Any dogs?,no,photos/1.jpg,yes",
        "questions.json": json.dumps([{"question": "Any owls?", "functions": ["select", "exist"]}]),
        "testdev_balanced_questions.json": json.dumps({"1": {"imageId": "photo", "question": "Red?", "answer": "no"}}),
        "sides.jsonl": "\n".join(pair_rows),
        "coco_pope_random.json": json.dumps({"question_id": 1, "image": "photo.jpg", "text": "A cat?", "label": "no"}),
        "pope-answers.jsonl": json.dumps({"id": 1, "answer": "No."}),
    }


@pytest.fixture(autouse=True)
def working_directory(photo, annotation_directory, tmp_path, monkeypatch):
    """Run the test in a directory with the files that the documentation names."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(annotation_directory / "images", "photos")
    shutil.copy(annotation_directory / "val_sceneGraphs.json", "photos")
    for name in ("photo.jpg", "before.jpg", "after.jpg", "photos/photo.jpg"):
        shutil.copy(photo, name)
    for name, text in create_input_files().items():
        (tmp_path / name).write_text(text)


@pytest.fixture(autouse=True)
def mock_remote_providers(monkeypatch):
    provider = MockProvider()
    for prefix in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{prefix}_API_KEY", "none")
        monkeypatch.setenv(f"{prefix}_BASE_URL", provider.url)
    yield
    provider.close()


@pytest.fixture(autouse=True)
def tiny_default_model(tiny_smolvlm, monkeypatch):
    """The documentation names no model, so the default itself has to change."""
    monkeypatch.setattr(devices, "CPU_MODEL", str(tiny_smolvlm))
    monkeypatch.setattr(devices, "GPU_MODELS", {})


@pytest.fixture
def nonblocking_server(monkeypatch):
    """Make uvicorn return at once."""

    async def close_sockets(server, sockets):
        for listening_socket in sockets:
            listening_socket.close()

    monkeypatch.setattr(uvicorn.Server, "serve", close_sockets)


def get_runnable_commands(page):
    return [command for command in extract_commands(PAGES[page]) if not SKIPPED_COMMANDS.search(command)]


def get_snippets(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize("page", list(filter(get_runnable_commands, PAGES)), ids=lambda path: path.name)
def test_page_commands_run_in_order(page, nonblocking_server, cli):
    for command in get_runnable_commands(page):
        arguments = shlex.split(command.partition(" > ")[0], comments=True)
        for prefix, extra_arguments in EXTRA_ARGUMENTS.items():
            if command.startswith(prefix):
                arguments += extra_arguments
        outcome = cli(*arguments)
        assert outcome.status == 0, f"{command}\n{outcome.err}"


@pytest.mark.parametrize("page", list(filter(get_snippets, PAGES)), ids=lambda path: path.name)
def test_page_snippets_run_in_order(page):
    namespace = {}
    for snippet in get_snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)
    assert len(namespace) > 1
