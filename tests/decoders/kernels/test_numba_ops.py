"""The Numba operators against torch and transformers."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from counterlens.decoders.kernels.numba_ops import quantize_rows, rms_norm, silu_and_mul, split_and_rotate_qkv


@pytest.mark.parametrize("non_finite", [math.nan, math.inf])
def test_quantization_propagates_non_finite_values_and_preserves_zeros(non_finite):
    _, scales = quantize_rows(np.float32([[1, non_finite] * 24, [0] * 48]), np.ones(48, np.float32), 0)
    assert not np.isfinite(scales[0])
    assert scales[1] < 1e-30


@given(st.integers(0, 2**31), st.integers(1, 70), st.floats(0.01, 100))
def test_row_operators_equal_torch(seed, width, scale):
    rows = scale * torch.randn(3, 2 * width, generator=torch.Generator().manual_seed(seed))
    expected = torch.nn.functional.silu(rows[:, :width]) * rows[:, width:]
    torch.testing.assert_close(torch.from_numpy(silu_and_mul(rows.numpy())), expected, rtol=1e-4, atol=1e-6)
    normalized = rms_norm(rows.numpy(), rows[0].numpy(), 1e-5)
    torch.testing.assert_close(torch.from_numpy(normalized), torch.rms_norm(rows, [2 * width], rows[0], 1e-5))


@given(st.integers(0, 2**31), st.integers(1, 3), st.integers(1, 3))
def test_rotary_embedding_is_bitwise_equal_to_transformers(seed, num_kv_heads, group_size):
    torch.manual_seed(seed)
    heads = torch.randn(5, num_kv_heads * (group_size + 2), 8)
    angles = torch.randn(5, 4).repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()
    query, key, value = heads.split([num_kv_heads * group_size, num_kv_heads, num_kv_heads], dim=1)
    expected = *apply_rotary_pos_emb(query, key, cos, sin), value
    actual = split_and_rotate_qkv(heads.flatten(1).numpy().copy(), cos.numpy(), sin.numpy(), group_size)
    assert all(map(np.array_equal, actual, expected, strict=True))
