"""The Triton kernels on the CPU, in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from counterlens.decoders.attention.metadata import AttentionOptions
from counterlens.decoders.kernels import cuda
from counterlens.decoders.loading import load_engine
from tests.decoders.attention.test_backends import compute_dense_attention, create_tensors, run_steps
from tests.decoders.helpers import assert_outputs_close, create_noise_image, create_request

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("triton"), reason="no Triton")]
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.mark.skipif(IS_INTERPRETED, reason="this is the subprocess")
def test_kernels_in_a_subprocess():
    """Triton reads the variable when it is imported, which torch has already done in this process."""
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "4 passed" in result.stdout, result.stdout


@pytest.mark.skipif(not IS_INTERPRETED, reason="runs in the subprocess")
class TestInInterpreter:
    @pytest.mark.parametrize(
        ("group_size", "head_size", "options"),
        [
            (3, 24, AttentionOptions(0.2)),
            (1, 8, AttentionOptions(0.5, window=7, is_bidirectional=True)),
            (2, 16, AttentionOptions(1.0, window=30, softcap=2.0)),
        ],
    )
    def test_paged_attention_equals_dense_attention(self, group_size, head_size, options):
        from counterlens.decoders.attention import triton_backend

        sequences = [create_tensors(num_tokens, group_size, head_size) for num_tokens in (70, 35)]
        steps = [[(0, 0, 33)], [(1, 0, 34), (0, 33, 69)], [(0, 69, 70), (1, 34, 35)]]
        outputs = run_steps(triton_backend, sequences, steps, options, torch.device("cpu"))
        for tensors, output in zip(sequences, outputs, strict=True):
            torch.testing.assert_close(output.double(), compute_dense_attention(*tensors, options), atol=1e-4, rtol=0)

    def test_fused_layers_equal_the_plain_ones(self, tiny_qwen3_vl, monkeypatch):
        engine = load_engine(tiny_qwen3_vl, "exact", "cpu")
        request = create_request((create_noise_image(1), "Hi"), max_tokens=2)
        expected = engine.generate(request)
        engine.clear_caches()
        monkeypatch.setattr(cuda, "supports_triton", lambda device: True)
        assert cuda.apply_cuda_kernels(engine.adapter.model) == "triton"
        assert_outputs_close(engine.generate(request), expected)
