"""Stopping, streaming, constraints, scoring, statistics and errors."""

import json
import math
import shutil
import threading
from dataclasses import replace

import pytest
import torch

from counterlens.decoders.combiners import select_single_stream
from counterlens.decoders.loading import load_engine
from counterlens.decoders.messages import create_user_prompt
from counterlens.errors import DecodingError, InputError
from counterlens.images.loading import ImageInput
from counterlens.programs.scene_json import SCENE_GRAPH_SCHEMA
from counterlens.runtime.compute_thread import run_on_compute_thread
from tests.decoders.helpers import (
    assert_outputs_close,
    create_noise_image,
    create_request,
    generate_concurrently,
    get_token_ids,
    reconfigure_engine,
)

IMAGE_PARTS = (create_noise_image(1), "What is it?")
ANIMAL_SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}},
    "required": ["kind"],
    "additionalProperties": False,
}


@pytest.fixture
def engine(smolvlm_engine):
    return smolvlm_engine


def test_streamed_deltas_concatenate_to_the_text(engine):
    deltas = []
    output = engine.generate(create_request(IMAGE_PARTS, max_tokens=20), deltas.append)
    assert len(deltas) > 1
    assert ("".join(deltas), output.finish) == (output.text, "length")


def test_stop_string_ends_the_text_and_is_never_streamed(engine):
    full_text = engine.generate(create_request(IMAGE_PARTS, max_tokens=20)).text
    stop = full_text[5:8]
    deltas = []
    output = engine.generate(create_request(IMAGE_PARTS, max_tokens=20, stop=(stop,)), deltas.append)
    assert (output.text, output.finish) == (full_text[: full_text.index(stop)].strip(), "stop")
    assert "".join(deltas) == output.text


def test_end_tokens_come_from_the_generation_config_the_tokenizer_and_the_request(engine, tmp_path):
    first_token_id = get_token_ids(engine.generate(create_request(IMAGE_PARTS)))[0]
    assert engine.generate(create_request(IMAGE_PARTS, stop_token_ids=(first_token_id,))).finish == "end"
    shutil.copytree(engine.name, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [first_token_id]}))
    engine = load_engine(str(tmp_path), "exact", "cpu")
    eos_token_id = engine.adapter.processor.tokenizer.eos_token_id

    def boost_eos_token(logprobs):
        return logprobs[0].index_fill(-1, torch.tensor(eos_token_id), 10)

    for combiner, expected_id in [(select_single_stream, first_token_id), (boost_eos_token, eos_token_id)]:
        output = engine.generate(create_request(IMAGE_PARTS, combiner=combiner))
        assert (get_token_ids(output), output.text, output.finish) == ([expected_id], "", "end")


def test_forced_prefix_takes_one_step_and_equals_forcing_token_by_token(engine):
    num_steps = engine.get_stats().steps_total
    output = engine.generate(create_request(IMAGE_PARTS, prefix="a frog", max_tokens=8))
    assert output.text.startswith("a frog")
    assert engine.get_stats().steps_total == num_steps + 1
    # A penalty disables drafting.
    stepwise_request = create_request(IMAGE_PARTS, prefix="a frog", max_tokens=8, presence_penalty=1e-9)
    assert_outputs_close(output, engine.generate(stepwise_request))


@pytest.mark.parametrize("seed", range(3))
def test_constrained_output_is_valid_json_despite_a_stop_string(engine, seed):
    request = create_request(IMAGE_PARTS, max_tokens=60, temperature=2.0, seed=seed, schema=ANIMAL_SCHEMA, stop=(":",))
    assert json.loads(engine.generate(request).text)["kind"] in ("cat", "dog")


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"type": "integer", "minimum": 2, "maximum": 1}, {"type": "frog"}])
def test_unsatisfiable_schema_is_rejected(engine, schema):
    with pytest.raises(InputError, match="schema cannot be used"):
        engine.generate(create_request(IMAGE_PARTS, schema=schema))


def test_looping_json_ends_at_max_tokens_with_reason_length(engine):
    output = engine.generate(create_request(IMAGE_PARTS, max_tokens=40, schema=SCENE_GRAPH_SCHEMA))
    assert output.text.startswith('{"objects": [{"name": "')
    assert (len(output.tokens), output.finish) == (40, "length")


def test_multi_token_candidates_take_one_step_that_computes_each_trie_node_once(engine):
    engine = reconfigure_engine(engine)
    request = create_request(IMAGE_PARTS)
    engine.score(request, ["yes", "no", "not", "now", "nothing"])
    num_prompt_tokens = len(engine.input_processor.process(request.streams[0]).token_ids)
    num_inner_nodes = len([" ", "y", "ye", "n", "no", "not", "noth", "nothi", "nothin"])
    stats = engine.get_stats()
    assert (stats.steps_total, stats.computed_tokens_total) == (1, num_prompt_tokens + num_inner_nodes)


def test_best_candidate_has_the_highest_score(engine):
    candidates = ["a", "b", "cab", "dog"]
    scores = engine.score(create_request(IMAGE_PARTS), candidates)
    expected = candidates[scores.index(max(scores))], pytest.approx(max(scores), abs=1e-4)
    assert engine.select_best_candidate(create_request(IMAGE_PARTS), candidates) == expected


def test_empty_candidate_is_rejected(engine):
    with pytest.raises(InputError, match="empty"):
        engine.score(create_request(("?",)), ["yes", " "])


def test_nan_is_a_named_error_that_does_not_affect_later_requests(engine):
    expected = engine.generate(create_request(IMAGE_PARTS))
    nan_request = create_request(IMAGE_PARTS, combiner=lambda logprobs: logprobs[0] * math.nan)
    with pytest.raises(DecodingError, match="not finite"):
        engine.generate(nan_request)
    with pytest.raises(DecodingError, match="not finite"):
        engine.score(nan_request, ["yes"])
    assert_outputs_close(engine.generate(create_request(IMAGE_PARTS)), expected)


def test_prompt_or_candidate_beyond_the_context_is_rejected(engine):
    with pytest.raises(InputError, match="maximum context length is 2048"):
        engine.generate(create_request(("word " * 500,)))
    with pytest.raises(DecodingError, match="exceed the context"):
        engine.score(create_request(("w" * 2015,)), ["x" * 100])


def test_output_ends_at_the_context_length(engine):
    output = engine.generate(create_request(("w" * 2015,), max_tokens=100))
    assert (output.prompt_tokens + len(output.tokens), output.finish) == (2048, "length")


def test_exception_in_the_callback_cancels_the_request_and_frees_its_blocks(engine):
    def disconnect(text):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        engine.generate(create_request(IMAGE_PARTS, max_tokens=1500), disconnect)
    engine.generate(create_request(IMAGE_PARTS))
    stats = run_on_compute_thread(engine.get_stats)
    assert (stats.num_requests_running, stats.num_requests_waiting, stats.kv_cache_usage) == (0, 0, 0)


def test_stats_count_requests_tokens_and_images(engine):
    engine = reconfigure_engine(engine)
    outputs = generate_concurrently(engine, [create_request(IMAGE_PARTS, max_tokens=4)] * 3)
    stats = engine.get_stats()
    assert (stats.requests_total, stats.first_tokens_total, stats.generation_tokens_total) == (3, 3, 12)
    assert stats.prompt_tokens_total == 3 * outputs[0].prompt_tokens
    assert stats.prefix_cache_hit_tokens_total == 2 * (outputs[0].prompt_tokens - 1)
    assert stats.encoded_images_total == 1
    assert stats.time_to_first_token_seconds_total > 0


def test_images_are_preprocessed_on_the_calling_thread_and_encoded_on_the_compute_thread(engine, monkeypatch):
    threads = {}

    def record_thread(name):
        method = getattr(engine.adapter, name)

        def call_method(*arguments):
            threads[name] = threading.current_thread()
            return method(*arguments)

        monkeypatch.setattr(engine.adapter, name, call_method)

    record_thread("preprocess")
    record_thread("encode_batch")
    engine.generate(create_request(IMAGE_PARTS, max_tokens=1))
    compute_thread = run_on_compute_thread(threading.current_thread)
    assert threads == {"preprocess": threading.current_thread(), "encode_batch": compute_thread}


def test_persistent_features_are_read_from_disk_and_encoded_again_if_damaged(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("COUNTERLENS_CACHE", str(tmp_path))
    image = replace(ImageInput.from_pil(create_noise_image(9)), persist_features=True)
    request = replace(create_request(), streams=(create_user_prompt(image, "?"),))
    expected = engine.generate(request)
    num_encoded_images = engine.get_stats().encoded_images_total
    for is_damaged in (False, True):
        for path in (tmp_path / "features").iterdir() if is_damaged else ():
            path.write_bytes(b"junk")
        engine.clear_caches()
        assert_outputs_close(engine.generate(request), expected)
        assert engine.get_stats().encoded_images_total == num_encoded_images + is_damaged
