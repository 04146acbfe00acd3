"""Models with the CPU kernels installed, against precision `exact`."""

import gc
import shutil

import pytest
import torch

from counterlens.decoders.kernels.cpu import select_text_kernel
from counterlens.decoders.loading import load_engine, release_engine
from tests.decoders.helpers import assert_outputs_close, create_noise_image, create_request

REQUEST = create_request((create_noise_image(1), "What is it?"))


def test_fused_fp32_layers_equal_exact(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    engine = load_engine(str(shutil.copytree(model_directory, tmp_path / "copy")), device="cpu")
    assert engine.kernel == "fp32 text, fp32 vision"
    assert_outputs_close(engine.generate(REQUEST), load_engine(model_directory, "exact", "cpu").generate(REQUEST))


def test_default_precision_is_close_to_exact(model_directory):
    expected = load_engine(model_directory, "exact", "cpu").score(REQUEST, list("abc"))
    assert load_engine(model_directory, "fast", "cpu").score(REQUEST, list("abc")) == pytest.approx(expected, abs=0.25)


@pytest.mark.skipif(not select_text_kernel().startswith("int8"), reason="no 8-bit kernel")
def test_weights_from_disk_equal_newly_quantized_ones_even_if_some_files_are_damaged(
    tiny_smolvlm, tmp_path, monkeypatch
):
    monkeypatch.setenv("COUNTERLENS_CACHE", str(tmp_path / "cache"))
    model_directory = str(shutil.copytree(tiny_smolvlm, tmp_path / "model"))

    def load_and_generate():
        gc.collect()  # frees the previous engine, so that the model is loaded again
        engine = load_engine(model_directory, device="cpu")
        release_engine(engine)
        return engine.generate(REQUEST)

    def get_inodes():
        return {path: path.stat().st_ino for path in (tmp_path / "cache/weights").iterdir()}

    expected = load_and_generate()
    inodes = get_inodes()
    assert load_and_generate() == expected
    assert get_inodes() == inodes
    damaged_path = min(inodes)
    damaged_path.unlink()
    damaged_path.write_bytes(b"junk")
    assert load_and_generate() == expected
    assert damaged_path.read_bytes() != b"junk"
