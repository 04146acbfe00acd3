"""Token for token against stock transformers, on real weights. COUNTERLENS_TEST_MODEL names another SmolVLM."""

import gc
import os

import pytest
from PIL import Image

from benchmarks.stock import StockBaseline
from counterlens.decoders import combiners
from counterlens.decoders.loading import load_engine, release_engine
from tests.decoders.helpers import assert_outputs_close, create_request, generate_concurrently, get_token_ids

RATIONALE_PARTS = ("Context: A green circle is beside a yellow triangle.\nDescribe the shapes and their colours.",)
MAX_TOKENS = 16


@pytest.fixture(scope="module")
def model_directory(real_model):
    return os.environ.get("COUNTERLENS_TEST_MODEL", real_model)


@pytest.fixture(scope="module")
def baseline(model_directory):
    return StockBaseline(model_directory, size={"longest_edge": 512})


@pytest.fixture(scope="module")
def image_parts(photo):
    return Image.open(photo), "Describe the shapes and their colours."


def test_lambda_zero_equals_stock_greedy_and_red_equals_stock_guidance(engine, baseline, image_parts):
    direct_ids, red_ids = (
        get_token_ids(
            engine.generate(
                create_request(
                    image_parts, RATIONALE_PARTS, combiner=combiners.create_red_combiner(weight), max_tokens=MAX_TOKENS
                )
            )
        )
        for weight in (0, 2)
    )
    assert direct_ids == baseline.generate(image_parts, max_tokens=MAX_TOKENS)[0]
    assert red_ids == baseline.generate_with_guidance(image_parts, RATIONALE_PARTS, 2, MAX_TOKENS)
    assert direct_ids != red_ids


def test_output_is_independent_of_batching_and_cache_state(engine, image_parts):
    requests = [
        create_request(image_parts, RATIONALE_PARTS, combiner=combiners.create_red_combiner(0.5), max_tokens=8),
        create_request((image_parts[0], "How many?")),
        create_request(RATIONALE_PARTS),
    ]
    for request, batched_output in zip(requests, generate_concurrently(engine, requests), strict=True):
        assert_outputs_close(engine.generate(request), batched_output, tolerance=1e-3)


def test_default_precision_answers_a_color_question(model_directory, image_parts):
    request = create_request((image_parts[0], "What color is the circle? Answer in one word."))
    assert "red" in load_engine(model_directory, device="cpu").generate(request).text.lower()


def test_default_precision_output_is_independent_of_the_batch(model_directory, image_parts):
    engine = load_engine(model_directory, device="cpu")
    requests = [
        create_request((image_parts[0], "Describe it. " * count), max_tokens=8 + count) for count in range(1, 7)
    ]
    unbatched_ids = [get_token_ids(engine.generate(request)) for request in requests]
    engine.clear_caches()
    assert [get_token_ids(result) for result in generate_concurrently(engine, requests)] == unbatched_ids


@pytest.mark.parametrize(
    "model_name",
    [
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        pytest.param("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", marks=pytest.mark.slow),
    ],
)
def test_general_and_fast_backends_give_equal_tokens(model_name, image_parts):
    request = create_request(image_parts, RATIONALE_PARTS, combiner=combiners.create_red_combiner(1), max_tokens=12)
    outputs = []
    for backend in ("auto", "general"):
        engine = load_engine(model_name, "exact", "cpu", backend=backend)
        outputs.append(engine.generate(request))
        release_engine(engine)
        del engine
        gc.collect()
    assert_outputs_close(*outputs, tolerance=1e-3)
    assert len(outputs[0].tokens) > 4
