"""Row-wise operators compiled by Numba. Each row is computed independently, in a fixed order."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit, prange
from torch import Tensor

ZERO_POINT = 128
_MIN_BUTTERFLY_LENGTH = 12  # shorter butterflies would not fill a vector register


def compile_operator[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return a decorator for `numba.njit(**options)` that may reorder sums, propagates NaN, and caches on disk."""

    def compile_function(function: Function) -> Function:
        defaults = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}}
        dispatcher = njit(error_model="numpy", nogil=True, **defaults | options)(function)
        with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
            dispatcher.enable_caching()
        return dispatcher

    return compile_function


def to_matrix(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as a contiguous array, [rows, last dimension]. NumPy reshapes ten times faster than torch."""
    array = tensor.numpy()
    return np.ascontiguousarray(array).reshape(-1, array.shape[-1])


@compile_operator()
def apply_hadamard_transform(row: np.ndarray) -> float:
    """Transform `row` in place, and return the factor by which its norm grew."""
    half, gain = len(row), 1.0
    while half % 2 == 0 and half >= 2 * _MIN_BUTTERFLY_LENGTH:
        half, gain = half // 2, gain * 2
        for start in range(0, len(row), 2 * half):
            first, second = row[start : start + half], row[start + half : start + 2 * half]
            for i in range(half):
                first[i], second[i] = first[i] + second[i], first[i] - second[i]
    return gain**0.5


@compile_operator(parallel=True)
def quantize_rows(rows: np.ndarray, channel_scales: np.ndarray, num_padding_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Scale `rows` by `channel_scales`, rotate them, and return them as uint8 with one scale a row.

    `num_padding_rows` uninitialized rows follow the quantized rows.
    """
    quantized = np.empty((len(rows) + num_padding_rows, rows.shape[1]), np.uint8)
    scales = np.empty(len(rows), np.float32)
    for r in prange(len(rows)):
        row = np.empty(rows.shape[1], np.float32)
        for i in range(len(row)):
            row[i] = rows[r, i] * channel_scales[i]
        gain = apply_hadamard_transform(row)
        bits, max_bits = row.view(np.int32), np.int32(1 << 24)
        for i in range(len(row)):  # magnitudes order as their bits do, and an integer maximum vectorizes
            max_bits = max(max_bits, np.int32(bits[i] & 0x7FFFFFFF))
        step = np.int32(max_bits).view(np.float32) / np.float32(127)
        scales[r] = step / gain
        for i in range(len(row)):
            quantized[r, i] = np.int32(row[i] / step + np.float32(ZERO_POINT + 0.5))
    return quantized, scales


@compile_operator(parallel=True)
def rescale_rows(rows: np.ndarray, scales: np.ndarray, bias: np.ndarray) -> None:
    """Multiply each of `rows` by its entry of `scales` and add `bias`, in place."""
    for r in prange(len(rows)):
        for i in range(len(bias)):
            rows[r, i] = rows[r, i] * scales[r] + bias[i]


@compile_operator(parallel=True)
def rms_norm(rows: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    """Return the RMS normalization of `rows`."""
    normalized = np.empty_like(rows)
    for r in prange(len(rows)):
        sum_of_squares = np.float32(0)
        for i in range(len(weight)):
            sum_of_squares += rows[r, i] * rows[r, i]
        scale = np.float32(1 / np.sqrt(sum_of_squares / len(weight) + epsilon))
        for i in range(len(weight)):
            normalized[r, i] = rows[r, i] * scale * weight[i]
    return normalized


@compile_operator(inline="always")
def _exp(x: float) -> float:
    """Return e to the `x` at fp32 precision. Unlike the C library's, it vectorizes."""
    f = np.float32
    log2_result = min(max(x * f(1.442695041), f(-126)), f(126))
    exponent = np.floor(log2_result + f(0.5))
    r = (log2_result - exponent) * f(0.6931471806)
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * (f(1 / 120) + r * f(1 / 720))))))
    return series * np.int32((np.int32(exponent) + 127) << 23).view(np.float32)


@compile_operator()
def exponentiate_shifted(scores: np.ndarray) -> float:
    """Replace `scores` with exp(`scores` - their maximum), and return the sum: a softmax without its division."""
    bits, max_key = scores.view(np.int32), np.int32(-(2**31))
    for i in range(len(scores)):  # these keys order as the floats do, and an integer maximum vectorizes
        max_key = max(max_key, _flip_negative_bits(bits[i]))
    max_score = np.int32(_flip_negative_bits(max_key)).view(np.float32)
    total = np.float32(0)
    for i in range(len(scores)):
        scores[i] = _exp(scores[i] - max_score)
        total += scores[i]
    return total + (max_score - max_score)  # NaN unless the maximum is finite


@compile_operator(inline="always")
def _flip_negative_bits(bits: int) -> int:
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@compile_operator(parallel=True)
def sigmoid_gelu(rows: np.ndarray, linear_coefficient: float, cubic_coefficient: float) -> np.ndarray:
    """Return x · sigmoid(`linear_coefficient` · x + `cubic_coefficient` · x³), the form of tanh GELU and quick GELU."""
    linear, cubic = np.float32(linear_coefficient), np.float32(cubic_coefficient)
    outputs = np.empty_like(rows)
    for r in prange(len(rows)):
        for i in range(rows.shape[1]):
            x = rows[r, i]
            outputs[r, i] = x / (np.float32(1) + _exp(-x * (linear + cubic * x * x)))
    return outputs


@compile_operator(parallel=True)
def silu_and_mul(rows: np.ndarray) -> np.ndarray:
    """Return the SiLU of the first half of each of `rows`, times its second half."""
    width = rows.shape[1] // 2
    outputs = np.empty((len(rows), width), np.float32)
    for r in prange(len(rows)):
        gate, up = rows[r, :width], rows[r, width:]
        for i in range(width):
            outputs[r, i] = gate[i] * up[i] / (np.float32(1) + _exp(-gate[i]))
    return outputs


@compile_operator(fastmath=False)  # rounds exactly as transformers does
def split_and_rotate_qkv(rows: np.ndarray, cos: np.ndarray, sin: np.ndarray, group_size: int) -> tuple[np.ndarray, ...]:
    """Split fused `rows` into queries, keys and values, [rows, heads, head_size], and apply RoPE in place."""
    half = cos.shape[1] // 2
    heads = rows.reshape(len(rows), -1, 2 * half)
    num_kv_heads = heads.shape[1] // (group_size + 2)
    for r in range(len(rows)):
        for head in range(heads.shape[1] - num_kv_heads):
            first, second = heads[r, head, :half], heads[r, head, half:]
            for i in range(half):
                x, y = first[i], second[i]
                first[i], second[i] = x * cos[r, i] - y * sin[r, i], y * cos[r, i] + x * sin[r, i]
    return heads[:, : -2 * num_kv_heads], heads[:, -2 * num_kv_heads : -num_kv_heads], heads[:, -num_kv_heads:]
