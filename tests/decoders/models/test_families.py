"""The recent families on the fast engine, and those that take the general backend."""

import pytest
import torch

from counterlens.decoders.backends.native import load_native_backend
from counterlens.decoders.combiners import create_red_combiner
from counterlens.decoders.loading import load_engine
from counterlens.decoders.models.recurrent_state import run_recurrent_layer
from counterlens.images.loading import ImageInput
from tests.decoders.conftest import DEVICE
from tests.decoders.helpers import (
    assert_outputs_close,
    create_noise_image,
    create_request,
    generate_concurrently,
    get_stream_logprobs,
    reconfigure_engine,
)
from tests.tiny_models import GENERAL_FAMILIES, RECENT_FAMILIES

IMAGE = ImageInput.from_pil(create_noise_image(0))
RED = create_red_combiner(1)


def assert_checks_pass(model, is_exact):
    failures = {name: result for name, result in model.run_checks(IMAGE).items() if not result.is_passed(is_exact)}
    assert not failures


@pytest.mark.parametrize("family", [*RECENT_FAMILIES, *GENERAL_FAMILIES])
def test_family_matches_uncached_forward_passes_and_depends_on_the_image(get_tiny_model, family):
    model = load_native_backend(get_tiny_model(family), "exact", DEVICE, compiled=True)
    assert model.get_model_info().backend == ("fast" if family in RECENT_FAMILIES else "general")
    assert_checks_pass(model, is_exact=True)
    requests = [create_request((create_noise_image(seed), "Why?"), max_tokens=1) for seed in (1, 2)]
    first, second = (get_stream_logprobs(model.engine.generate(request)) for request in requests)
    assert (first - second).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "qwen4_moe", "gemma4", "gemma4_moe"])
def test_batched_chunked_and_cached_outputs_equal_the_general_backend(get_tiny_model, family):
    first, second = create_noise_image(1), create_noise_image(2, (64, 128))
    requests = [
        create_request((first, "Why?"), ("Because.",), combiner=RED, max_tokens=4),
        create_request((first, "Why not, after all?"), max_tokens=5),
        create_request(("One", second, "and", first, "Which?"), max_tokens=3),
        create_request(("No image.",), max_tokens=2),
    ]
    general_engine = load_engine(get_tiny_model(family), "exact", DEVICE, backend="general")
    expected_outputs = [general_engine.generate(request) for request in requests]
    engine = reconfigure_engine(load_engine(get_tiny_model(family), "exact", DEVICE), max_num_batched_tokens=23)
    for _ in ("cold", "warm"):
        for output, expected_output in zip(generate_concurrently(engine, requests), expected_outputs, strict=True):
            assert_outputs_close(output, expected_output)
    assert engine.get_stats().prefix_cache_hit_tokens_total > 0
    candidates = ["Yes", "Yet", "No", "12"]
    expected_scores = general_engine.score(requests[0], candidates)
    assert engine.score(requests[0], candidates) == pytest.approx(expected_scores, abs=1e-3)


def test_first_token_of_a_sequence_is_not_batched_with_decoding_sequences():
    """A fresh n-gram embedding starts from EOS tokens, so a zero state in a batch would not be equivalent."""
    batches = []

    def forward(hidden_states, cache):
        batches.append((len(hidden_states), cache.get_recurrent_state(0) is not None))
        cache.update_recurrent_state(hidden_states, 0)
        return hidden_states

    first, second, third = {}, {}, {}
    run_recurrent_layer(forward, [(first, slice(0, 1)), (second, slice(1, 2))], torch.ones(1, 2, 4))
    batches.clear()
    sequences = [(first, slice(0, 1)), (third, slice(1, 2)), (second, slice(2, 3))]
    run_recurrent_layer(forward, sequences, torch.ones(1, 3, 4))
    assert sorted(batches) == [(1, False), (2, True)]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4", "gemma4", "gemma4_unified"])
def test_family_runs_at_the_default_precision(get_tiny_model, family):
    assert_checks_pass(load_native_backend(get_tiny_model(family), device=DEVICE), is_exact=False)
