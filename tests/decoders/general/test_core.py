import pytest

from benchmarks.stock import StockBaseline
from counterlens import GraphContext, Settings, build_graph
from counterlens.decoders.backends.native import load_native_backend
from counterlens.decoders.combiners import create_red_combiner
from counterlens.decoders.loading import load_engine
from counterlens.images.loading import ImageInput
from tests.decoders.helpers import (
    assert_outputs_close,
    create_noise_image,
    create_request,
    generate_concurrently,
    get_token_ids,
)
from tests.fake_detector import CIRCLE, ScriptedDetector
from tests.tiny_architectures import save_tiny_architecture
from tests.tiny_models import save_llava

IMAGE_PARTS = create_noise_image(0), "What is it?"
RATIONALE_PARTS = ("It is noise. What is it?",)


@pytest.fixture
def engine(get_tiny_model):
    return load_engine(get_tiny_model("mistral3"), "exact", "cpu")


def test_lambda_zero_equals_stock_greedy_and_red_equals_stock_guidance(engine):
    baseline = StockBaseline(engine.name)
    direct_ids, red_ids = (
        get_token_ids(
            engine.generate(create_request(IMAGE_PARTS, RATIONALE_PARTS, combiner=create_red_combiner(weight)))
        )
        for weight in (0, 2)
    )
    assert direct_ids == baseline.generate(IMAGE_PARTS, max_tokens=6)[0]
    assert red_ids == baseline.generate_with_guidance(IMAGE_PARTS, RATIONALE_PARTS, 2, 6)
    assert direct_ids != red_ids


def test_concurrent_requests_beyond_the_running_limit_equal_sequential_ones(engine):
    requests = [create_request((create_noise_image(index % 3), "Why?" * index), max_tokens=3) for index in range(12)]
    expected_outputs = [engine.generate(request) for request in requests]
    engine.clear_caches()
    for output, expected_output in zip(generate_concurrently(engine, requests), expected_outputs, strict=True):
        assert_outputs_close(output, expected_output)


def test_second_question_about_an_image_does_not_run_the_vision_encoder(engine):
    engine.clear_caches()
    calls = []
    with engine.adapter.model.model.vision_tower.register_forward_hook(lambda *_: calls.append(None)):
        for question in ("Why?", "How?"):
            engine.generate(create_request((IMAGE_PARTS[0], question), max_tokens=1))
    assert len(calls) == 1


def test_cancelled_and_failed_requests_free_their_slots(engine):
    def cancel(text):
        raise KeyboardInterrupt

    def fail(logprobs):
        raise ArithmeticError

    for _ in range(9):  # more than may run at once
        with pytest.raises(KeyboardInterrupt):
            engine.generate(create_request(RATIONALE_PARTS, max_tokens=2000), cancel)
        with pytest.raises(ArithmeticError):
            engine.generate(create_request(RATIONALE_PARTS, combiner=fail))
    assert len(engine.generate(create_request(RATIONALE_PARTS)).tokens) == 6
    assert engine.get_stats().generation_tokens_total < 2000


def test_auto_decides_on_the_general_backend(engine, photo):
    settings = Settings(model=engine.name, precision="exact", answer_tokens=4, early_exit=False)
    context = GraphContext(settings, detector=ScriptedDetector({"circle": [(0.95, CIRCLE)]}))
    inputs = {"images": [photo], "question": "What color is the circle?", "choices": ["red", "green"]}
    result = build_graph(context=context).invoke(inputs)
    assert result["value"] in inputs["choices"]
    assert result["evidence"]


def test_known_family_with_an_unknown_text_model_takes_the_general_backend(tmp_path):
    model = load_native_backend(save_llava(tmp_path, text_config={"model_type": "gemma2"}), "exact", "cpu")
    assert model.get_model_info().backend == "general"


@pytest.mark.parametrize("model_type", ["paligemma", "mllama", "t5gemma2"])
def test_models_without_a_template_or_with_cross_attention_match_uncached_passes(tmp_path, model_type):
    model = load_native_backend(save_tiny_architecture(tmp_path, model_type), "exact", "cpu")
    results = model.run_checks(ImageInput.from_pil(IMAGE_PARTS[0]))
    assert not {name: result for name, result in results.items() if not result.is_passed(is_exact=True)}
