"""The combiners against their equations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from counterlens.decoders.combiners import COMBINERS, combine_vcd, create_red_combiner


def create_logprobs(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).log_softmax(-1)


def test_red_with_zero_weight_ignores_an_infinite_rationale_logprob():
    logprobs = torch.tensor([[-0.1, -3.0], [-math.inf, 0.0]])
    assert create_red_combiner(0)(logprobs).tolist() == logprobs[0].tolist()


@given(st.integers(0, 2**31), st.floats(0.01, 5))
def test_red_is_a_product_of_experts(seed, weight):
    logprobs = create_logprobs(seed, 2, 9)
    product = logprobs[0].exp() * logprobs[1].exp() ** weight
    torch.testing.assert_close(create_red_combiner(weight)(logprobs).softmax(0), product / product.sum())


def test_vcd_masks_tokens_below_the_plausibility_cutoff():
    logprobs = torch.tensor([[0.6, 0.39, 0.01], [0.9, 0.1, 1e-9]]).log()
    assert combine_vcd(logprobs).argmax() == 1


@pytest.mark.parametrize(("name", "num_streams"), [("red", 2), ("vcd", 2), ("red-vcd", 3), ("mixture", 2)])
def test_batched_combiner_equals_single(name, num_streams):
    combiner = COMBINERS[name](0.3)
    logprobs = create_logprobs(0, num_streams, 5, 9)
    expected = torch.stack([combiner(logprobs[:, index]) for index in range(5)])
    torch.testing.assert_close(combiner(logprobs), expected)
