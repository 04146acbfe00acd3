"""Each paged attention backend against dense attention in fp64."""

import os

import numpy as np
import pytest
import torch

from counterlens.decoders.attention import numba_backend, sdpa_backend
from counterlens.decoders.attention.interface import select_attention_backend
from counterlens.decoders.attention.metadata import AttentionBatch, AttentionOptions

DEVICE = torch.device(os.environ.get("COUNTERLENS_TEST_DEVICE", "cpu"))
BLOCK_SIZE = 4
NUM_KV_HEADS = 2
IMAGE_SPAN = range(10, 30)


def create_tensors(num_tokens, group_size, head_size):
    generator = torch.Generator().manual_seed(num_tokens)
    head_counts = NUM_KV_HEADS * group_size, NUM_KV_HEADS, NUM_KV_HEADS
    return torch.randn(num_tokens, sum(head_counts), head_size, generator=generator).split(head_counts, dim=1)


def get_last_index(index):
    return IMAGE_SPAN[-1] if index in IMAGE_SPAN else index


def compute_dense_attention(query, key, value, options):
    query, key, value = (tensor.double().transpose(0, 1) for tensor in (query, key, value))
    key, value = (tensor.repeat_interleave(len(query) // NUM_KV_HEADS, dim=0) for tensor in (key, value))
    scores = query @ key.mT * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    indices = torch.arange(scores.shape[-1])
    last_indices = torch.tensor([*map(get_last_index, indices.tolist())]) if options.is_bidirectional else indices
    is_hidden = (indices > last_indices[:, None]) | (indices <= indices[:, None] - (options.window or len(indices)))
    return (scores.masked_fill(is_hidden, -torch.inf).softmax(-1) @ value).transpose(0, 1)


def run_steps(backend, sequences, steps, options, device, dtype=torch.float32):
    """Run `steps`, each a list of (sequence index, start, end), and return each sequence's output."""
    head_size = sequences[0][0].shape[-1]
    block_tables = np.random.default_rng(0).permutation(64 * len(sequences)).astype(np.int32)
    cache_shape = 2, NUM_KV_HEADS, len(block_tables) * BLOCK_SIZE, head_size
    cache = torch.full(cache_shape, torch.nan, dtype=dtype, device=device)
    outputs = [[] for _ in sequences]
    for step in steps:
        token_indices = [
            (
                block_tables[64 * number + i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE,
                64 * number,
                i,
                get_last_index(i),
            )
            for number, start, end in step
            for i in range(start, end)
        ]
        token_counts = [end - start for _, start, end in step]
        token_indices = torch.tensor(token_indices).T.contiguous()
        batch = AttentionBatch(token_indices, torch.from_numpy(block_tables), BLOCK_SIZE, np.cumsum([0, *token_counts]))
        query, key, value = (
            torch.cat([sequences[number][part][start:end] for number, start, end in step]).to(device, dtype)
            for part in range(3)
        )
        backend.write_kv_cache(cache, key, value, batch.to(device))
        step_output = backend.compute_attention(query, cache, batch.to(device), options)
        for (number, _, _), output in zip(step, step_output.split(token_counts), strict=True):
            outputs[number].append(output.cpu())
    return [torch.cat(chunks) for chunks in outputs]


@pytest.mark.parametrize("backend", [select_attention_backend(DEVICE), sdpa_backend], ids=["default", "sdpa"])
@pytest.mark.parametrize(
    ("group_size", "head_size", "options"),
    [
        (3, 64, AttentionOptions(0.2)),
        (1, 8, AttentionOptions(0.5, window=7, is_bidirectional=True)),
        (2, 16, AttentionOptions(1.0, window=100, softcap=2.0)),
        *[(8, head_size, AttentionOptions(0.05)) for head_size in (128, 256, 512) if DEVICE.type == "cuda"],
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16] if DEVICE.type == "cuda" else [torch.float32])
def test_backend_equals_dense_attention(backend, group_size, head_size, options, dtype):
    sequences = [create_tensors(num_tokens, group_size, head_size) for num_tokens in (150, 36)]
    steps = [[(0, 0, 33)], [(1, 0, 34), (0, 33, 148)], [(0, 148, 149), (1, 34, 35)], [(1, 35, 36)], [(0, 149, 150)]]
    tolerance = 1e-4 if dtype is torch.float32 else 0.1
    for tensors, output in zip(sequences, run_steps(backend, sequences, steps, options, DEVICE, dtype), strict=True):
        torch.testing.assert_close(output.double(), compute_dense_attention(*tensors, options), atol=tolerance, rtol=0)


def test_numba_backend_is_bitwise_independent_of_chunking():
    sequences = [create_tensors(150, 3, 64)]
    options = AttentionOptions(0.2)
    chunked_steps = [[(0, 0, 7)], [(0, 7, 100)], *([(0, index, index + 1)] for index in range(100, 150))]
    expected = run_steps(numba_backend, sequences, [[(0, 0, 150)]], options, torch.device("cpu"))[0]
    assert torch.equal(run_steps(numba_backend, sequences, chunked_steps, options, torch.device("cpu"))[0], expected)
