"""Sampling, penalties and alternatives, against transformers and their definitions."""

import math

import pytest
import torch

from benchmarks.stock import StockBaseline
from tests.decoders.helpers import compute_reference_logprobs, create_request, generate_concurrently, get_token_ids

PARTS = ("Hi there",)


@pytest.fixture
def engine(smolvlm_engine):
    return smolvlm_engine


@pytest.fixture(scope="module")
def baseline(tiny_smolvlm):
    return StockBaseline(tiny_smolvlm)


def sample_first_tokens(engine, num_seeds, **sampling_params):
    requests = [create_request(PARTS, max_tokens=1, seed=seed, **sampling_params) for seed in range(num_seeds)]
    return [get_token_ids(output)[0] for output in generate_concurrently(engine, requests)]


def test_sampling_follows_the_distribution_and_a_seed_repeats_in_any_batch(engine):
    greedy_token = engine.generate(create_request(PARTS, max_tokens=1)).tokens[0]
    token_ids = sample_first_tokens(engine, 400, temperature=1.0)
    assert token_ids.count(greedy_token.id) / 400 == pytest.approx(math.exp(greedy_token.logprob), abs=0.04)
    for seed in range(5):
        output = engine.generate(create_request(PARTS, max_tokens=1, temperature=1.0, seed=seed))
        assert get_token_ids(output) == [token_ids[seed]]


@pytest.mark.parametrize("limit", [{"top_p": 1e-6}, {"top_p": 0}, {"top_k": 1}, {"temperature": 1e-50}])
def test_narrowest_limits_equal_greedy(engine, limit):
    expected = get_token_ids(engine.generate(create_request(PARTS, max_tokens=1)))
    assert sample_first_tokens(engine, 5, **{"temperature": 1.0} | limit) == expected * 5


def test_top_k_samples_exactly_the_most_probable_tokens(engine, baseline):
    expected = compute_reference_logprobs(baseline, PARTS, [0])[0].topk(3).indices.tolist()
    assert set(sample_first_tokens(engine, 40, temperature=5.0, top_k=3)) == set(expected)


def test_repetition_penalty_equals_stock_generate(engine, baseline):
    expected = baseline.generate(PARTS, max_tokens=16, repetition_penalty=3.0)[0]
    assert expected != baseline.generate(PARTS, max_tokens=16)[0]
    requests = [create_request(PARTS, max_tokens=16, repetition_penalty=penalty) for penalty in (None, 3.0)]
    assert get_token_ids(generate_concurrently(engine, requests)[1]) == expected


def test_frequency_and_presence_penalties_follow_their_definition(engine, baseline):
    output = engine.generate(create_request(PARTS, max_tokens=30, frequency_penalty=0.3, presence_penalty=0.5))
    token_ids = get_token_ids(output)
    logprobs = compute_reference_logprobs(baseline, PARTS, token_ids)
    occurrences = torch.nn.functional.one_hot(torch.tensor(token_ids), logprobs.shape[1])
    counts = occurrences.cumsum(0) - occurrences
    assert token_ids == (logprobs - 0.3 * counts - 0.5 * (counts > 0)).argmax(-1).tolist()
    assert token_ids != logprobs.argmax(-1).tolist()


def test_each_request_in_a_batch_gets_its_own_number_of_top_logprobs(engine, baseline):
    counts = 0, 2, 5
    outputs = generate_concurrently(engine, [create_request(PARTS, top_logprobs=count) for count in counts])
    logprobs = compute_reference_logprobs(baseline, PARTS, get_token_ids(outputs[0]))
    for count, output in zip(counts, outputs, strict=True):
        for token, expected_logprobs, expected_ids in zip(output.tokens, *logprobs.topk(count), strict=True):
            assert [other.id for other in token.top_logprobs] == expected_ids.tolist()
            actual_logprobs = [other.logprob for other in token.top_logprobs]
            assert actual_logprobs == pytest.approx(expected_logprobs.tolist(), abs=2e-4)
    assert outputs[1].tokens[0].top_logprobs[0].text == outputs[1].tokens[0].text
