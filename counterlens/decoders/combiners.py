"""Combiners: functions that map the streams' log-probabilities, [streams, ..., vocabulary], to one set of scores.

The scores are not normalized. Dimensions between the first and the last are batch dimensions.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

LogitsCombiner = Callable[[Tensor], Tensor]

VCD_ALPHA = 1.0  # weight of the contrast
VCD_BETA = 0.1  # plausibility cutoff, as a fraction of the largest probability


def select_single_stream(logprobs: Tensor) -> Tensor:
    """Return the first stream of `logprobs` unchanged."""
    return logprobs[0]


def combine_vcd(logprobs: Tensor) -> Tensor:
    """Return (1 + α) · log p(y | image) - α · log p(y | noisy image), with implausible tokens masked.

    `logprobs` holds the image stream and then the noisy-image stream.
    """
    image_logprobs, noisy_logprobs = logprobs
    is_implausible = image_logprobs < image_logprobs.amax(-1, keepdim=True) + math.log(VCD_BETA)
    scores = (1 + VCD_ALPHA) * image_logprobs - VCD_ALPHA * noisy_logprobs
    return scores.masked_fill(is_implausible, -math.inf)


# The factories are cached so that equal weights give the same function, which can then be a cache or batch key.


@lru_cache
def create_red_combiner(weight: float) -> LogitsCombiner:
    """Return RED's equation 12, log p(y | image, q) + λ · log p(y | rationale, q), with λ = `weight`."""

    def combine_red(logprobs: Tensor) -> Tensor:
        image_logprobs, rationale_logprobs = logprobs
        if not weight:  # 0 · -inf would be NaN
            return image_logprobs
        return image_logprobs + weight * rationale_logprobs

    return combine_red


@lru_cache
def create_red_vcd_combiner(weight: float) -> LogitsCombiner:
    """Return RED with λ = `weight` over three streams: the image, the noisy image and the rationale."""
    combine_red = create_red_combiner(weight)

    def combine_red_vcd(logprobs: Tensor) -> Tensor:
        return combine_red(torch.stack([combine_vcd(logprobs[:2]), logprobs[2]]))

    return combine_red_vcd


@lru_cache
def create_mixture_combiner(weight: float) -> LogitsCombiner:
    """Return the mixture (1 - λ) · p(y | image, q) + λ · p(y | rationale, q), with λ = min(`weight`, 1)."""
    rationale_weight = min(weight, 1)
    image_log_weight, rationale_log_weight = torch.tensor([1.0 - rationale_weight, rationale_weight]).log().tolist()

    def combine_mixture(logprobs: Tensor) -> Tensor:
        image_logprobs, rationale_logprobs = logprobs
        return torch.stack([image_logprobs + image_log_weight, rationale_logprobs + rationale_log_weight]).logsumexp(0)

    return combine_mixture


COMBINERS: dict[str, Callable[[float], LogitsCombiner]] = {
    "red": create_red_combiner,
    "vcd": lambda _: combine_vcd,
    "red-vcd": create_red_vcd_combiner,
    "mixture": create_mixture_combiner,
}
