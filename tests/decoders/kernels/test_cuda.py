"""The fused CUDA kernels and captured graphs. `python -m benchmarks.gpu` runs these on a GPU."""

import logging

import pytest
import torch

from counterlens.decoders.combiners import create_red_combiner
from counterlens.decoders.loading import load_engine
from tests.decoders.helpers import assert_outputs_close, create_noise_image, create_request, generate_concurrently

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

REQUESTS = [
    create_request(
        (create_noise_image(seed, (64 * seed, 64)), "What is it?"), ("A frog.",), combiner=create_red_combiner(1)
    )
    for seed in (1, 2, 3)
]


def test_fused_fp32_layers_equal_exact(model_directory, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    engine = load_engine(model_directory, "fast", "cuda:0", compiled=True)
    assert (engine.kernel, engine.adapter.model.dtype) == ("triton", torch.float32)
    reference_engine = load_engine(model_directory, "exact", "cpu")
    for request, output in zip(REQUESTS, generate_concurrently(engine, REQUESTS), strict=True):
        assert_outputs_close(output, reference_engine.generate(request))
    assert not [
        record for record in caplog.records if record.levelno >= logging.WARNING and "counterlens" in record.name
    ]


def test_default_precision_is_close_to_exact(model_directory):
    requests = [(request, list("abc")) for request in REQUESTS]
    expected = load_engine(model_directory, "exact", "cpu").score_all(requests)
    actual = load_engine(model_directory, "fast", "cuda", compiled=True).score_all(requests)
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), atol=0.5, rtol=0)


def test_batched_image_features_equal_single(model_directory):
    adapter = load_engine(model_directory, "fast", "cuda", compiled=True).adapter
    batch = [adapter.preprocess(create_noise_image(seed, (64 * seed, 64)), 512) for seed in (1, 2, 3)]
    with torch.inference_mode():
        for image_inputs, tensors in zip(batch, adapter.encode_batch(batch), strict=True):
            expected = adapter.encode(image_inputs)["features"].float()
            assert (tensors["features"] - expected).norm() < 0.03 * expected.norm()
