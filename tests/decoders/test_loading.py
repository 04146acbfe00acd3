import json
import shutil

import httpx
import pytest
import torch
from huggingface_hub.errors import GatedRepoError

from counterlens.decoders import loading
from counterlens.errors import SetupError
from counterlens.runtime.hub import load_pretrained


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({"model_type": "gpt2"}, "gpt2, is not an image-text-to-text model"),
        ({"model_type": "idefics3", "quantization_config": {"quant_method": "origami"}}, "quantised by origami"),
    ],
)
def test_unusable_config_is_rejected_with_its_cause(tiny_smolvlm, tmp_path, config, expected_message):
    model_directory = shutil.copytree(tiny_smolvlm, tmp_path / "copy")
    (model_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=expected_message):
        loading.load_engine(str(model_directory))


def test_out_of_memory_while_loading_is_a_setup_error(tiny_smolvlm, tmp_path, monkeypatch):
    def raise_out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loading, "load_pretrained_model", raise_out_of_memory)
    with pytest.raises(SetupError, match=r"out of memory while loading it as torch\.float32"):
        loading.load_engine(str(shutil.copytree(tiny_smolvlm, tmp_path / "copy")), "exact", "cpu")


def test_gated_model_gets_advice_to_log_in():
    def raise_as_transformers_does(name, **options):
        response = httpx.Response(401, request=httpx.Request("GET", "https://example.invalid"))
        raise OSError("You are trying to access a gated repo.") from GatedRepoError("401", response=response)

    with pytest.raises(SetupError, match=r"is gated.*hf auth login"):
        load_pretrained(raise_as_transformers_does, "google/gemma-3-4b-it")
