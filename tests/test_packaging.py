"""The wheel holds every file of the package, and runs without the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def list_package_files(root):
    return {path.relative_to(root) for path in root.glob("counterlens/**/*.*") if "__pycache__" not in path.parts}


def test_run_works_from_the_wheel_alone(tiny_smolvlm, photo, tmp_path):
    wheel_path = next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path)))
    zipfile.ZipFile(wheel_path).extractall(tmp_path)
    assert list_package_files(tmp_path) == list_package_files(ROOT)
    code = f"import counterlens.apps.cli.main as cli; assert cli.__file__.startswith({str(tmp_path)!r}); cli.main()"
    options = ["--model", tiny_smolvlm, "--method", "direct", "--precision", "exact", "--answer-tokens", "1"]
    command = [sys.executable, "-c", code, "run", photo, "What?", *options]
    stderr = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    assert stderr.endswith("cut off at its token limit\n"), "no library may write to stderr after the last node"
