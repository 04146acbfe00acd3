"""Builds requests from the prompts that the stock baseline takes, which are tuples of texts and PIL images."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from counterlens.decoders.combiners import select_single_stream
from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.engine.engine import create_paged_engine
from counterlens.decoders.messages import create_user_prompt
from counterlens.decoders.types import GenerationRequest, SamplingParams
from counterlens.images.loading import ImageInput


def create_noise_image(seed, size=(96, 64)):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size)


def create_request(*streams, combiner=select_single_stream, max_tokens=6, **sampling_params):
    prompts = [
        create_user_prompt(*(part if isinstance(part, str) else ImageInput.from_pil(part) for part in parts))
        for parts in streams
    ]
    return GenerationRequest(tuple(prompts), combiner, SamplingParams(max_tokens, **sampling_params))


def reconfigure_engine(engine, num_blocks=4096, **limits):
    """Return a new engine for the model of `engine`, with these `EngineConfig` fields."""
    config = EngineConfig(num_blocks, **limits)
    return create_paged_engine(engine.name, engine.adapter, engine.kernel, "test", config=config)


def get_token_ids(output):
    return [token.id for token in output.tokens]


def get_stream_logprobs(output):
    return torch.tensor([token.stream_logprobs for token in output.tokens])


def generate_concurrently(engine, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(engine.generate, requests))


def assert_outputs_close(actual, expected, tolerance=2e-4):
    assert get_token_ids(actual) == get_token_ids(expected)
    torch.testing.assert_close(get_stream_logprobs(actual), get_stream_logprobs(expected), atol=tolerance, rtol=0)


@torch.inference_mode()
def compute_reference_logprobs(baseline, parts, token_ids):
    """Return [len(token_ids), vocabulary]: the log-probabilities for each token, from one uncached forward pass."""
    inputs = dict(baseline.create_inputs(parts))
    appended_ids = torch.tensor([token_ids[:-1]], dtype=torch.long)
    for name, values in {
        "input_ids": appended_ids,
        "attention_mask": torch.ones_like(appended_ids),
        "mm_token_type_ids": torch.zeros_like(appended_ids),
        "token_type_ids": torch.zeros_like(appended_ids),
    }.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], values], dim=1)
    return baseline.model(**inputs, use_cache=False).logits[0, -len(token_ids) :].log_softmax(-1)
