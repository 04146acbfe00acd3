"""With cached models no local command uses the network, and no untrusted file is executed."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForImageTextToText

from counterlens import Settings, build_graph
from counterlens.runtime.hub import load_pretrained_model

NETWORK_AUDIT_SCRIPT = """
import json, sys, huggingface_hub.constants
huggingface_hub.constants.AGENT_HARNESSES_PATH = "missing"  # a cached copy would hide a telemetry request
def reject_network_event(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("NETWORK", event, details, file=sys.__stderr__)
        raise OSError("no network")
sys.addaudithook(reject_network_event)
from counterlens.apps.cli.main import app
for command in json.loads(sys.argv[1]):
    assert not app(command, standalone_mode=False), command
"""


def test_commands_open_no_connection_when_models_are_cached(
    real_model, photo, annotation_directory, questions_path, tmp_path
):
    build_graph(Settings(model=real_model, method="coct", shots=0)).invoke(
        {"images": [photo], "question": "Is it red?", "options": {"answer_tokens": 1}}
    )
    (tmp_path / "gold.json").write_text(json.dumps({"image": str(photo), "question": "Is it red?", "answer": "yes"}))
    small_options = ["--model", real_model, "--answer-tokens", "2", "--rationale-tokens", "2", "--shots", "1"]
    commands = [
        ["pairs", "build", str(annotation_directory / "panoptic_val.json"), "--out", "store", "--limit", "9"],
        [
            "run",
            str(photo),
            "What is it?",
            "--method",
            "full",
            "--store",
            "store",
            "--html",
            "page.html",
            *small_options,
        ],
        ["batch", str(questions_path), "--method", "direct", *small_options],
        ["eval", "custom", "gold.json", "--out", "report", "--method", "red", *small_options],
        ["train", "store", "--out", "planner", "--steps", "1"],
    ]
    command = [sys.executable, "-c", NETWORK_AUDIT_SCRIPT, json.dumps(commands)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "NETWORK" in result.stderr) == (0, False), result.stderr


def test_model_loading_disables_hub_kernels(tiny_smolvlm):
    assert not load_pretrained_model(AutoModelForImageTextToText, tiny_smolvlm).use_kernels


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("option", "name"),
    [("--profile", ""), ("--planner", "planner.safetensors"), ("--store", "pairs.sqlite"), ("--prompts", "")],
)
def test_pickle_files_are_never_loaded(cli, model_options, photo, tmp_path, option, name):
    pickle_path = tmp_path / "given" / name
    pickle_path.parent.mkdir(exist_ok=True)
    pickle_path.write_bytes(pickle.dumps(FileCreatingPickle(tmp_path / "ran")))
    result = cli("run", photo, "What?", "--method", "full", option, tmp_path / "given", *model_options)
    assert (result.status, (tmp_path / "ran").exists()) == (2, False)


def test_remote_code_and_pickled_weights_are_never_executed(cli, tiny_smolvlm, photo, tmp_path):
    model_directory = shutil.copytree(tiny_smolvlm, tmp_path / "model")
    (model_directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((model_directory / "config.json").read_text())
    config["auto_map"] = dict.fromkeys(["AutoConfig", "AutoProcessor", "AutoModelForImageTextToText"], "own.Own")
    (model_directory / "config.json").write_text(json.dumps(config))
    (model_directory / "model.safetensors").unlink()
    torch.save(FileCreatingPickle(tmp_path / "ran"), model_directory / "pytorch_model.bin")
    assert cli("run", photo, "What?", "--model", model_directory).status == 2
    assert not (tmp_path / "ran").exists()
