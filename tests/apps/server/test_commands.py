"""How `serve`, `chat` and a remote `run` start and fail."""

import sys

import pytest
from typer.testing import CliRunner

from counterlens.apps.cli.main import app
from counterlens.errors import SetupError
from tests.mock_providers import MockProvider


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("command", ["serve", "chat"])
def test_non_loopback_host_without_key_is_refused_before_model_loads(command, monkeypatch):
    monkeypatch.delenv("COUNTERLENS_API_KEY", raising=False)
    with pytest.raises(SetupError, match="COUNTERLENS_API_KEY"):
        invoke_cli(command, "--host", "0.0.0.0", "--model", "no-such-model")


@pytest.mark.parametrize(("command", "module"), [("serve", "uvicorn"), ("chat", "sse_starlette")])
def test_missing_extra_error_names_install_command(command, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=rf"pip install 'counterlens\[{command}\]'"):
        invoke_cli(command, "--port", 0)


def test_serve_does_not_start_with_invalid_store(tiny_smolvlm, tmp_path):
    with pytest.raises(SetupError, match="not a pair store"):
        invoke_cli("serve", "--port", 0, "--model", tiny_smolvlm, "--method", "full", "--store", tmp_path)


def test_run_reports_fallback_to_local_model(tiny_smolvlm, photo):
    provider = MockProvider()
    provider.script = [401]
    remote_options = ["--rationale-model", "anthropic:m", "--remote-url", provider.url, "--remote-fallback"]
    result = invoke_cli(
        "run", photo, "What is it?", "--model", tiny_smolvlm, "--method", "red", "--answer-tokens", 4, *remote_options
    )
    provider.close()
    assert "fallback: the local model wrote the rationale" in result.stderr and result.exit_code == 0


def test_run_prints_answer_that_was_not_streamed(tiny_smolvlm, photo):
    model_options = ["--model", tiny_smolvlm, "--method", "direct", "--answer-tokens", 4]
    result = invoke_cli("run", photo, "What is it?", *model_options, "--abstain-below", 1)
    assert result.stdout.strip() and f"answer       {result.stdout.strip()}" in result.stderr
