"""Preemption, fairness, speculative decoding and recovery from errors, on a tiny model."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch

from counterlens.decoders.combiners import create_red_combiner
from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.engine.core import PagedEngineCore
from counterlens.decoders.engine.engine import Engine
from counterlens.decoders.engine.model_runner import ModelRunner
from counterlens.decoders.engine.ngram_proposer import propose_continuation
from counterlens.errors import DecodingError
from tests.decoders.helpers import (
    assert_outputs_close,
    create_noise_image,
    create_request,
    generate_concurrently,
    reconfigure_engine,
)

RED_REQUESTS = [
    create_request(
        (create_noise_image(seed % 2), f"Question {seed}"),
        (f"Rationale {seed}",),
        combiner=create_red_combiner(1),
        temperature=0.5 * (seed % 2),
        seed=seed,
        max_tokens=40,
    )
    for seed in range(5)
]


class MemoryLimitedRunner(ModelRunner):
    """Runs out of memory when the sequences of a step hold more than `max_num_tokens`."""

    def __init__(self, adapter, config, max_num_tokens):
        super().__init__(adapter, config)
        self.max_num_tokens = max_num_tokens
        self.num_failures = 0

    def execute_model(self, batch):
        if sum(scheduled.end for scheduled in batch) > self.max_num_tokens:
            self.num_failures += 1
            raise torch.OutOfMemoryError("out of memory")
        return super().execute_model(batch)


@pytest.fixture
def engine(smolvlm_engine):
    return smolvlm_engine


def create_memory_limited_engine(engine, max_num_tokens):
    config = EngineConfig(4096)
    runner = MemoryLimitedRunner(engine.adapter, config, max_num_tokens)
    core = PagedEngineCore(engine.adapter, config, runner)
    return Engine(engine.name, engine.adapter, engine.kernel, engine.input_processor, core), runner


@pytest.mark.parametrize("block_size", [1, 16])
def test_outputs_are_unchanged_by_preemption(engine, block_size):
    small_engine = reconfigure_engine(engine, num_blocks=320 // block_size, block_size=block_size)
    for request, output in zip(RED_REQUESTS, generate_concurrently(small_engine, RED_REQUESTS), strict=True):
        assert_outputs_close(output, engine.generate(request))
    assert small_engine.get_stats().preemptions_total > 0


def test_request_is_limited_by_the_size_of_the_kv_cache(engine):
    engine = reconfigure_engine(engine, num_blocks=64)
    output = engine.generate(create_request(("Hi",), max_tokens=1000))
    assert (output.prompt_tokens + len(output.tokens), output.finish) == (65, "length")
    with pytest.raises(DecodingError, match="tokens of KV cache, and there are 64"):
        engine.generate(create_request(("word " * 20,)))


def test_short_requests_finish_beside_one_with_a_huge_max_tokens(engine):
    engine = reconfigure_engine(engine, num_blocks=2048)
    has_started, should_stop = threading.Event(), threading.Event()

    def on_token(text):
        has_started.set()
        if should_stop.is_set():
            raise InterruptedError

    with ThreadPoolExecutor(1) as pool, suppress(InterruptedError):
        long_output = pool.submit(engine.generate, create_request(("Go on",), max_tokens=100_000), on_token)
        has_started.wait()
        outputs = generate_concurrently(engine, [create_request((f"Question {index}",)) for index in range(4)])
        stats, was_long_request_running = engine.get_stats(), not long_output.done()
        should_stop.set()
        long_output.result()
    assert [len(output.tokens) for output in outputs] == [6] * 4
    assert (was_long_request_running, stats.preemptions_total) == (True, 0)


def test_more_requests_than_max_num_seqs_all_finish(engine):
    outputs = generate_concurrently(engine, [create_request((f"Question {i % 5}",), max_tokens=3) for i in range(150)])
    for index, output in enumerate(outputs):
        assert_outputs_close(output, outputs[index % 5])


def test_speculative_decoding_saves_steps_and_changes_no_token(engine):
    stepwise_engine = reconfigure_engine(engine, max_num_speculative_tokens=0)
    text = stepwise_engine.generate(create_request(("Hi",), max_tokens=30)).text
    rationale = f"Context: {text[:15]}###{text[18:]}"
    request = create_request(("Hi",), (rationale,), combiner=create_red_combiner(0), max_tokens=30)
    speculative_engine = reconfigure_engine(engine)
    assert_outputs_close(speculative_engine.generate(request), stepwise_engine.generate(request))
    stats = speculative_engine.get_stats()
    assert 10 < stats.accepted_draft_tokens_total < stats.draft_tokens_total
    assert stats.steps_total < 20


@pytest.mark.parametrize(
    ("output_token_ids", "expected"),
    [([], []), ([2], []), ([9, 9], []), ([1, 2], [7, 8]), ([0, 1, 2], [3, 4, 1]), ([7, 8], [])],
)
def test_draft_continues_the_longest_and_then_latest_match(output_token_ids, expected):
    assert propose_continuation(np.array([0, 1, 2, 3, 4, 1, 2, 7, 8]), output_token_ids, 5) == expected


def test_outputs_are_unchanged_by_recovery_from_out_of_memory(engine):
    limited_engine, runner = create_memory_limited_engine(engine, 300)
    for request, output in zip(RED_REQUESTS, generate_concurrently(limited_engine, RED_REQUESTS), strict=True):
        assert_outputs_close(output, engine.generate(request))
    assert runner.num_failures > 0


def test_request_that_runs_out_of_memory_alone_fails_alone(engine):
    engine, _ = create_memory_limited_engine(engine, 200)
    with pytest.raises(DecodingError, match="out of memory for even one question"):
        engine.generate(create_request(("A much longer prompt. " * 14,)))
    assert len(engine.generate(create_request(("Hi",))).tokens) == 6


def test_exception_in_one_request_does_not_fail_its_batch(engine):
    def raise_error(logprobs):
        raise ZeroDivisionError

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(engine.generate, request) for request in RED_REQUESTS[:2]]
        with pytest.raises(ZeroDivisionError):
            engine.generate(create_request(("Hi",), combiner=raise_error))
    for request, future in zip(RED_REQUESTS, futures, strict=False):
        assert_outputs_close(future.result(), engine.generate(request))
