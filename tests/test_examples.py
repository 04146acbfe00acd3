"""Runs every example on the tiny model and checks its output."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from counterlens import ChatCounterlens
from counterlens.apps.server.app import build_server
from tests.serving import run_server

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
EXPECTED_OUTPUT = {
    "ask": r"rationale: \w.*\nanswer: \w",
    "chat_model": r"reasoning: \w.*\ntext: \w.*\nfollow-up: \w.*\nstructured: kind='\w+' has_spoon=",
    "review": r"rationale: \w.*\nanswer after the edit: \w.*\nanswer at lambda 0: \w",
    "agent_tool": r"(?s)listing: .*coffee.jpg\nanswer: \w.*\nConfidence: .*\noutside the directory: .*no such file",
    "tool_calling": r"Human Message.*\n+What is the price(?s:.*)Ai Message",
    "few_shot": r"(Q: .+\nR: .*Count.*\nK: .*\nA: \w+\n\n){4}Q: How many green frogs",
    "openai_client": r"rationale: \w.*\nanswer: \w",
    "remote_writer": r"rationale by openai:counterlens: \w.*\nanswer:\n  \w",
}


@pytest.fixture(scope="module")
def server_url(tiny_smolvlm):
    with run_server(build_server(ChatCounterlens(model=tiny_smolvlm, method="direct", max_tokens=8))) as url:
        yield f"{url}/v1"


@pytest.mark.parametrize("example", sorted(EXAMPLES_DIRECTORY.glob("*.py")), ids=lambda path: path.stem)
def test_example_prints_expected_output(example, tiny_smolvlm, server_url, monkeypatch, capsys):
    arguments = {"openai_client": [server_url], "remote_writer": ["openai:counterlens", tiny_smolvlm]}
    monkeypatch.setattr(sys, "argv", [str(example), *arguments.get(example.stem, [tiny_smolvlm])])
    monkeypatch.setenv("OPENAI_BASE_URL", server_url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(EXPECTED_OUTPUT[example.stem], capsys.readouterr().out)
