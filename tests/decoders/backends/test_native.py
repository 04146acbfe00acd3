"""What a checkpoint's own template, tokenizer and settings change in the native backend's results."""

import shutil
from dataclasses import replace

import pytest
from transformers import GenerationConfig

from benchmarks.stock import StockBaseline
from counterlens import Settings, build_graph
from counterlens.decoders.backends.native import load_native_backend
from counterlens.decoders.messages import Message, create_user_prompt
from counterlens.decoders.types import SamplingParams
from counterlens.errors import ContextLengthError
from counterlens.images.loading import ImageInput
from tests.decoders.helpers import create_noise_image, get_token_ids
from tests.tiny_models import save_llava_next

PIXELS = create_noise_image(0, (256, 192))
IMAGE = ImageInput.from_pil(PIXELS)
PROMPT = create_user_prompt(IMAGE, "Why?")


@pytest.fixture
def load_model(get_tiny_model):
    return lambda family: load_native_backend(get_tiny_model(family), "exact", "cpu")


def copy_with_generation_settings(model_directory, output_directory, **settings):
    shutil.copytree(model_directory, output_directory, dirs_exist_ok=True)
    GenerationConfig.from_pretrained(model_directory, **settings).save_pretrained(output_directory)
    return str(output_directory)


@pytest.mark.parametrize("backend", ["auto", "general"])
def test_generation_settings_of_the_checkpoint_apply_as_in_stock_generate(tiny_smolvlm, tmp_path, backend):
    default_ids = StockBaseline(tiny_smolvlm).generate((PIXELS, "Why?"), max_tokens=16)[0]
    settings = {"repetition_penalty": 1.5, "suppress_tokens": default_ids[:1], "bad_words_ids": [default_ids[1:2]]}
    model_directory = copy_with_generation_settings(tiny_smolvlm, tmp_path, **settings)
    model = load_native_backend(model_directory, "exact", "cpu", backend=backend)
    token_ids = get_token_ids(model.generate(PROMPT, SamplingParams(16)))
    assert token_ids == StockBaseline(model_directory).generate((PIXELS, "Why?"), max_tokens=16)[0]
    assert token_ids != get_token_ids(model.generate(PROMPT, SamplingParams(16, repetition_penalty=1)))


def test_two_user_turns_in_a_row_are_answered_on_gemma3(load_model):
    prompt = (*create_user_prompt(IMAGE, "Look."), Message("user", ("Why?",)))
    assert load_model("gemma3").generate(prompt, SamplingParams(3)).token_count == 3


@pytest.mark.parametrize("family", ["llava", "llava_next"])
def test_first_token_scores_do_not_tie_with_a_llama_tokenizer(load_model, family):
    (scores,) = load_model(family).score_candidates([(PROMPT, ["yes", "no", "1", "2"])], first_token_only=True)
    assert len(set(scores)) == 4


def test_candidates_keep_the_case_of_all_but_their_first_letter(load_model):
    assert load_model("smolvlm").select_best_candidate(PROMPT, ["a USB cable"])[0] == "A USB cable"


def test_answers_and_scores_follow_the_closed_thought_of_a_thinking_template(load_model):
    model = load_model("qwen3_vl_moe")
    decode = model.engine.adapter.processor.decode
    assert model.supports_thinking
    assert decode(model.tokenize_prompt(PROMPT)).endswith("<think>\n\n</think>\n\n")
    first_token = model.generate(PROMPT, SamplingParams(1, prefix="Yes")).tokens[0]
    assert model.score_candidates([(PROMPT, ["yes"])], True) == [[pytest.approx(first_token.logprob, abs=1e-4)]]


@pytest.mark.parametrize(("family", "thought_end"), [("qwen3_vl_moe", "</think>"), ("gemma4", "<channel|>")])
def test_thought_is_generated_up_to_its_closing_marker(load_model, family, thought_end):
    model = load_model(family)
    (end_token_id,) = model.tokenize(thought_end)
    step_count = 0

    def close_thought_at_fourth_step(stream_logprobs):
        nonlocal step_count
        step_count += 1
        scores = stream_logprobs[0].clone()
        scores[..., end_token_id] = 100 if step_count == 4 else -100
        return scores

    # The penalty turns off speculative decoding, so that each step has one token.
    sampling_params = SamplingParams(20, thinking=True, presence_penalty=0.1)
    thought = model.generate_combined((PROMPT,), close_thought_at_fourth_step, sampling_params)
    assert (thought.token_count, thought.cut_off) == (4, False)
    assert thought.text == model.generate(PROMPT, replace(sampling_params, max_tokens=3)).text
    assert thought.tokens[0].logprob != model.generate(PROMPT, SamplingParams(1)).tokens[0].logprob


def test_thought_is_the_rationale_that_red_answers_from(load_model, photo):
    model = load_model("qwen3_5")
    settings = Settings(model=model.engine.name, method="red", precision="exact", rationale_tokens=6, answer_tokens=2)
    result = build_graph(settings).invoke({"images": [photo], "question": "Why?"})
    thought = model.generate(create_user_prompt(ImageInput.read(photo), "Why?"), SamplingParams(6, thinking=True))
    assert result["rationale"] == thought.text
    assert result["rationale_weight"] > 0


def test_json_output_works_with_a_tokenizer_that_is_longer_than_vocab_size(load_model):
    model = load_model("internvl")
    adapter = model.engine.adapter
    assert len(adapter.processor.tokenizer) > adapter.model.config.text_config.vocab_size
    assert model.generate(PROMPT, SamplingParams(10, schema={"type": "boolean"})).text in ("true", "false")


def test_dynamic_rope_runs_uncaptured_when_compiled(get_tiny_model):
    model = load_native_backend(get_tiny_model("internvl"), "exact", "cpu", compiled=True)
    assert not model.engine.adapter.supports_cuda_graphs
    assert model.generate(PROMPT, SamplingParams(3)).token_count == 3


@pytest.mark.parametrize(
    ("family", "large_edge"),
    [
        ("smolvlm", 1024),
        ("qwen3_vl", None),
        ("llava_next", None),
        ("internvl", None),
        ("gemma4", 256),
        ("mistral3", None),
        ("glm4v", None),
        ("llava_onevision", None),
        ("lfm2_vl", None),
    ],
)
def test_image_edge_bounds_the_image_tokens(load_model, family, large_edge):
    model = load_model(family)
    image = ImageInput.from_pil(create_noise_image(0, (400, 200)))
    small_prompt, large_prompt = (create_user_prompt(replace(image, edge=edge), "?") for edge in (64, large_edge))
    assert model.count_prompt_tokens(small_prompt) < model.count_prompt_tokens(large_prompt)
    assert model.generate(small_prompt, SamplingParams(1)).prompt_tokens == model.count_prompt_tokens(small_prompt)


def test_llava_next_overview_has_the_features_that_precede_the_tiles(load_model):
    adapter = load_model("llava_next").engine.adapter
    pixels = create_noise_image(0, (64, 48))
    overview, tiled = (adapter.encode(adapter.preprocess(pixels, edge))["features"] for edge in (64, 128))
    assert len(overview) == 17
    assert overview[:16].allclose(tiled[:16], atol=1e-5)


def test_examples_lose_their_tiles_first_when_the_context_is_full(tmp_path):
    model = load_native_backend(save_llava_next(tmp_path, max_position_embeddings=160), "exact", "cpu")
    first, second = (ImageInput.from_pil(create_noise_image(seed, (256, 192))) for seed in (1, 2))
    prompt = create_user_prompt(first, second, IMAGE, "Why?")
    assert model.count_prompt_tokens(prompt) > model.context_length
    expected_prompt = create_user_prompt(replace(first, edge=64), replace(second, edge=64), IMAGE, "Why?")
    assert model.tokenize_prompt(prompt) == model.tokenize_prompt(expected_prompt)
    assert model.get_stats().encoded_images_total == 3


def test_too_many_images_are_refused_before_any_is_encoded(tmp_path):
    model = load_native_backend(save_llava_next(tmp_path, max_position_embeddings=160), "exact", "cpu")
    with pytest.raises(ContextLengthError, match="maximum context length is 160 tokens"):
        model.generate(create_user_prompt(*[IMAGE] * 20, "Why?"), SamplingParams(1))
    assert model.get_stats().encoded_images_total == 0
