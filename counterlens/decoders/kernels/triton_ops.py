"""Fused elementwise operators for CUDA. They compute in fp32, whatever the type of their inputs."""

# Triton reads the kernels' annotations, and allows only `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS_PER_PROGRAM = 1024
_HEADS_PER_PROGRAM = 8


def silu_and_mul(inputs: Tensor) -> Tensor:
    """Return the SiLU of the first half of the last dimension of contiguous `inputs`, times its second half."""
    width = inputs.shape[-1] // 2
    outputs = inputs.new_empty((*inputs.shape[:-1], width))
    grid = outputs.numel() // width, triton.cdiv(width, _ELEMENTS_PER_PROGRAM)
    _silu_and_mul_kernel[grid](outputs, inputs, width, _ELEMENTS_PER_PROGRAM)
    return outputs


def normalize_and_rotate_heads(
    heads: Tensor, num_kv_heads: int, cos: Tensor, sin: Tensor, query_norm: Any = None, key_norm: Any = None
) -> tuple[Tensor, ...]:
    """Apply RMS normalization and RoPE to the queries and keys in `heads`, and return views of them and the values.

    Args:
        heads: Contiguous, [tokens, query heads + 2 · `num_kv_heads`, head_size]. It is modified in place.
        num_kv_heads: The number of key heads, and of value heads.
        cos: [..., tokens, head_size].
        sin: Likewise.
        query_norm: An RMS norm module over a head, or None.
        key_norm: Likewise.
    """
    num_tokens, num_heads, head_size = heads.shape
    num_query_heads = num_heads - 2 * num_kv_heads
    _normalize_and_rotate_kernel[num_tokens, triton.cdiv(num_heads - num_kv_heads, _HEADS_PER_PROGRAM)](
        heads,
        cos.contiguous(),
        sin.contiguous(),
        heads if query_norm is None else query_norm.weight,
        heads if key_norm is None else key_norm.weight,
        0.0 if query_norm is None else query_norm.variance_epsilon,
        HAS_NORM=query_norm is not None,
        NUM_QUERY_HEADS=num_query_heads,
        NUM_KV_HEADS=num_kv_heads,
        HALF_SIZE=head_size // 2,
        PADDED_HALF_SIZE=triton.next_power_of_2(head_size // 2),
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
    )
    return heads.split([num_query_heads, num_kv_heads, num_kv_heads], dim=1)


@triton.jit
def _silu_and_mul_kernel(outputs, inputs, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(inputs + 2 * row * WIDTH + columns, mask).to(tl.float32)
    up = tl.load(inputs + (2 * row + 1) * WIDTH + columns, mask).to(tl.float32)
    tl.store(outputs + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _normalize_and_rotate_kernel(
    heads,
    cos,
    sin,
    query_weight,
    key_weight,
    epsilon,
    HAS_NORM: tl.constexpr,
    NUM_QUERY_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HALF_SIZE: tl.constexpr,
    PADDED_HALF_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head_indices = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    channels = tl.arange(0, PADDED_HALF_SIZE)[None, :]
    is_channel = channels < HALF_SIZE
    mask = (head_indices < NUM_QUERY_HEADS + NUM_KV_HEADS) & is_channel
    pointers = heads + (token * (NUM_QUERY_HEADS + 2 * NUM_KV_HEADS) + head_indices) * 2 * HALF_SIZE + channels
    first = tl.load(pointers, mask, other=0.0).to(tl.float32)
    second = tl.load(pointers + HALF_SIZE, mask, other=0.0).to(tl.float32)
    if HAS_NORM:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF_SIZE) + epsilon)[:, None]
        is_query = head_indices < NUM_QUERY_HEADS
        first *= scale * _load_norm_weight(query_weight, key_weight, channels, is_channel, is_query)
        second *= scale * _load_norm_weight(query_weight, key_weight, HALF_SIZE + channels, is_channel, is_query)
    cos_values = tl.load(cos + token * 2 * HALF_SIZE + channels, is_channel).to(tl.float32)
    sin_values = tl.load(sin + token * 2 * HALF_SIZE + channels, is_channel).to(tl.float32)
    tl.store(pointers, first * cos_values - second * sin_values, mask)
    tl.store(pointers + HALF_SIZE, second * cos_values + first * sin_values, mask)


@triton.jit
def _load_norm_weight(query_weight, key_weight, channels, is_channel, is_query):
    query_values = tl.load(query_weight + channels, is_channel).to(tl.float32)
    return tl.where(is_query, query_values, tl.load(key_weight + channels, is_channel).to(tl.float32))
