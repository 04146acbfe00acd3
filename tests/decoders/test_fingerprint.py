import json

import pytest
import torch
from safetensors.torch import save_file

from counterlens.decoders.fingerprint import get_model_fingerprint
from counterlens.errors import SetupError
from counterlens.runtime.hub import get_model_file

TENSORS = {"first": torch.arange(10_000.0), "second": torch.ones(2, 8)}


def save_weights(directory, tensors):
    directory.mkdir(exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    return str(directory)


def test_fingerprint_is_independent_of_directory_and_sharding(tmp_path):
    weight_map = {name: f"{name}.safetensors" for name in TENSORS}
    for name, file_name in weight_map.items():
        save_file({name: TENSORS[name]}, tmp_path / file_name, metadata={"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert get_model_fingerprint(str(tmp_path)) == get_model_fingerprint(save_weights(tmp_path / "single", TENSORS))


@pytest.mark.parametrize("update", [{"first": TENSORS["first"] + 0.5}, {"second": torch.ones(8, 2)}])
def test_fingerprint_changes_with_new_weights_in_the_same_directory(tmp_path, update):
    original = get_model_fingerprint(save_weights(tmp_path, TENSORS))
    assert get_model_fingerprint(save_weights(tmp_path, TENSORS | update)) != original


def test_hub_model_and_local_copy_have_equal_fingerprints(real_model, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(get_model_file(real_model, "model.safetensors"))
    assert get_model_fingerprint(str(tmp_path)) == get_model_fingerprint(real_model)


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1"])
def test_missing_or_invalid_weights_raise_a_setup_error(tmp_path, content):
    if content is not None:
        (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(SetupError, match="safetensors weights cannot be read"):
        get_model_fingerprint(str(tmp_path))
