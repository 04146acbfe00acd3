"""`files/` was written by counterlens 0.1.0 with a tiny random model in the directory `model`. Never regenerate it.

Its paths are relative to that directory. `expected.json` holds what 0.1.0 returned as it wrote the threads and the
planner. The pair store of that release is in `tests/retrieval`.
"""

import json
import shutil
from pathlib import Path

import pytest

FILES = Path(__file__).with_name("files")


@pytest.fixture(autouse=True)
def working_directory(tiny_smolvlm, tmp_path, monkeypatch):
    """Run the test in a copy of `FILES`, beside the tiny model."""
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    shutil.copytree(tiny_smolvlm, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COUNTERLENS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def released_outputs():
    return json.loads((FILES / "expected.json").read_text())
