"""The engine against transformers' own forward pass and `generate`, for every model family."""

import random

import pytest
import torch
from PIL import Image

from counterlens.decoders.combiners import create_red_combiner
from tests.decoders.helpers import (
    assert_outputs_close,
    compute_reference_logprobs,
    create_noise_image,
    create_request,
    generate_concurrently,
    get_stream_logprobs,
    get_token_ids,
    reconfigure_engine,
)

IMAGE_PARTS = (create_noise_image(1), "What is it?")
RATIONALE_PARTS = ("Context: it is a green frog on a leaf.\nWhat is it?",)
MIXED_REQUESTS = [
    create_request(("Hi",), max_tokens=3),
    create_request(("A much longer prompt. " * 10,), max_tokens=9),
    create_request(IMAGE_PARTS, RATIONALE_PARTS, combiner=create_red_combiner(1), max_tokens=14),
    create_request((IMAGE_PARTS[0], "Another question about it?"), max_tokens=5),
    create_request((create_noise_image(2), create_noise_image(3), create_noise_image(4, (64, 160)), "Which differs?")),
    create_request(IMAGE_PARTS, temperature=1.0, seed=7, max_tokens=11),
]


def create_red_request(weight, max_tokens=6):
    return create_request(IMAGE_PARTS, RATIONALE_PARTS, combiner=create_red_combiner(weight), max_tokens=max_tokens)


@pytest.fixture(scope="module")
def unbatched_outputs_by_model():
    return {}


@pytest.fixture
def unbatched_outputs(engine, unbatched_outputs_by_model):
    """The output of each of `MIXED_REQUESTS` alone, with cold caches."""
    if engine.name not in unbatched_outputs_by_model:
        outputs = unbatched_outputs_by_model[engine.name] = []
        for request in MIXED_REQUESTS:
            outputs.append(engine.generate(request))
            engine.clear_caches()
    return unbatched_outputs_by_model[engine.name]


def test_one_stream_and_lambda_zero_equal_stock_greedy(engine, baseline):
    expected = baseline.generate(IMAGE_PARTS, max_tokens=12)[0]
    assert get_token_ids(engine.generate(create_request(IMAGE_PARTS, max_tokens=12))) == expected
    assert get_token_ids(engine.generate(create_red_request(0, max_tokens=12))) == expected


@pytest.mark.parametrize("weight", [0.5, 40])
def test_red_equals_equation_12_over_uncached_forward_passes(engine, baseline, weight):
    output = engine.generate(create_red_request(weight, max_tokens=10))
    token_ids = get_token_ids(output)
    image_logprobs = compute_reference_logprobs(baseline, IMAGE_PARTS, token_ids)
    rationale_logprobs = compute_reference_logprobs(baseline, RATIONALE_PARTS, token_ids)
    assert token_ids == (image_logprobs + weight * rationale_logprobs).argmax(-1).tolist()
    assert weight < 1 or token_ids != image_logprobs.argmax(-1).tolist(), "the rationale must change some token"
    expected = torch.stack([logprobs[range(10), token_ids] for logprobs in (image_logprobs, rationale_logprobs)], dim=1)
    torch.testing.assert_close(get_stream_logprobs(output), expected, atol=2e-4, rtol=0)


def test_several_images_and_tiles_equal_an_uncached_forward_pass(engine, baseline):
    images = create_noise_image(1, (200, 50)), create_noise_image(2), create_noise_image(3, (64, 128))
    parts = ("First ", images[0], " then ", *images[1:], "Compare them.")
    output = engine.generate(create_request(parts))
    expected = compute_reference_logprobs(baseline, parts, get_token_ids(output)).max(-1).values
    torch.testing.assert_close(get_stream_logprobs(output)[:, 0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "limits",
    [
        pytest.param(None, id="default"),
        pytest.param({"max_num_batched_tokens": 26, "max_num_seqs": 5}, id="chunked_prefill"),
        pytest.param({"block_size": 16, "cuda_graph_sizes": (2, 8, 32)}, id="padded_steps"),
    ],
)
def test_batched_equals_single_in_any_order(engine, unbatched_outputs, limits):
    if limits:
        engine = reconfigure_engine(engine, **limits)
    indices = list(range(len(MIXED_REQUESTS))) * 2
    random.Random(str(limits)).shuffle(indices)
    outputs = generate_concurrently(engine, [MIXED_REQUESTS[index] for index in indices])
    for index, output in zip(indices, outputs, strict=True):
        assert_outputs_close(output, unbatched_outputs[index])


def test_warm_cache_equals_cold_and_computes_no_prompt_again(engine):
    request = create_request(IMAGE_PARTS)
    cold_output = engine.generate(request)
    cold_stats = engine.get_stats()
    engine.generate(create_request((IMAGE_PARTS[0], "Something else entirely, at more length?")))
    assert_outputs_close(engine.generate(request), cold_output)
    assert_outputs_close(engine.generate(request), cold_output)
    warm_stats = engine.get_stats()
    assert warm_stats.encoded_images_total == cold_stats.encoded_images_total
    assert warm_stats.prefix_cache_hit_tokens_total > cold_stats.prefix_cache_hit_tokens_total


def test_scores_equal_uncached_forward_passes(engine, baseline):
    candidates = ["yes", "no", "not", "now", "a long one"]
    scores = engine.score(create_red_request(0.5), candidates)
    for candidate, score in zip(candidates, scores, strict=True):
        token_ids = list(engine.adapter.renderer.tokenize_answer_start(candidate))
        assert baseline.decode_tokens(token_ids) == candidate
        image_logprobs = compute_reference_logprobs(baseline, IMAGE_PARTS, token_ids)
        rationale_logprobs = compute_reference_logprobs(baseline, RATIONALE_PARTS, token_ids)
        logprobs = (image_logprobs + 0.5 * rationale_logprobs).log_softmax(-1)
        assert score == pytest.approx(float(logprobs[range(len(token_ids)), token_ids].sum()), abs=1e-3)


def test_stale_rope_deltas_on_the_module_have_no_effect(engine):
    expected = engine.generate(create_red_request(1))
    engine.clear_caches()
    engine.adapter.model.model.rope_deltas = torch.tensor([[-1000]])
    assert_outputs_close(engine.generate(create_red_request(1)), expected)


def test_logprobs_depend_on_the_image(engine):
    requests = [create_request((Image.new("RGB", (64, 64), color), "?"), max_tokens=1) for color in ("red", "blue")]
    red_logprobs, blue_logprobs = (get_stream_logprobs(engine.generate(request)) for request in requests)
    assert (red_logprobs - blue_logprobs).abs().max() > 1e-3


def test_equal_pixel_bytes_in_another_shape_are_another_image(engine):
    pixels = create_noise_image(5, (8, 2)).tobytes()
    num_encoded_images = engine.get_stats().encoded_images_total
    requests = [create_request((Image.frombytes("RGB", size, pixels), "?")) for size in [(8, 2), (2, 8)]]
    wide_logprobs, tall_logprobs = (get_stream_logprobs(engine.generate(request)) for request in requests)
    assert engine.get_stats().encoded_images_total == num_encoded_images + 2
    assert not torch.allclose(wide_logprobs, tall_logprobs)


@pytest.mark.parametrize("size", [(1, 1), (1, 201), (900, 2)])
def test_extreme_aspect_ratios_are_accepted(engine, size):
    assert len(engine.generate(create_request((Image.new("RGB", size, "red"), "?"), max_tokens=2)).tokens) == 2


def test_typed_control_tokens_stay_text(engine):
    control_tokens = engine.adapter.processor.tokenizer.get_added_vocab()
    text = "".join(control_tokens)

    def get_control_token_ids(*parts):
        token_ids = engine.input_processor.process(create_request(parts).streams[0]).token_ids
        return [token_id for token_id in token_ids if token_id in control_tokens.values()]

    image = IMAGE_PARTS[0]
    assert get_control_token_ids(text, image, text[:3], text[3:]) == get_control_token_ids("a", image, "b")
