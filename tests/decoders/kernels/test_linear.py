"""The linear kernels against fp32, and their selection by instruction set."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from counterlens.decoders.kernels.avx2 import compute_int16_attention, is_avx2_target
from counterlens.decoders.kernels.cpu import select_encoder_kernel, select_text_kernel
from counterlens.decoders.kernels.linear import create_fp32_kernel, select_float_kernel
from counterlens.decoders.kernels.quantization import (
    create_avx2_kernel,
    create_int16_kernel,
    create_vnni_kernel,
    quantize_int8,
)

requires_avx2 = pytest.mark.skipif(not is_avx2_target(), reason="no AVX2")
requires_vnni = pytest.mark.skipif(select_text_kernel() != "int8", reason="no VNNI")
INT8_KERNELS = [
    pytest.param(lambda *arguments: create_avx2_kernel(quantize_int8(*arguments)), marks=requires_avx2, id="avx2"),
    pytest.param(lambda *arguments: create_vnni_kernel(quantize_int8(*arguments)), marks=requires_vnni, id="vnni"),
]
INT16_KERNEL = pytest.param(create_int16_kernel, marks=requires_avx2)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("create_kernel", [*INT8_KERNELS, INT16_KERNEL, select_float_kernel(), create_fp32_kernel])
def test_kernel_is_close_to_fp32_and_rows_are_independent(create_kernel):
    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 40).requires_grad_(False)
    inputs = torch.randn(37, 96)
    kernel = create_kernel(layer.weight, layer.bias, inputs)
    torch.testing.assert_close(kernel(inputs), layer(inputs), atol=0.03, rtol=0)
    scaled_inputs = torch.cat([inputs[:1], 1000 * inputs[1:]])
    torch.testing.assert_close(kernel(scaled_inputs)[0], kernel(inputs)[0])


@pytest.mark.parametrize("create_kernel", INT8_KERNELS)
def test_int8_linear_error_is_bounded_with_an_outlier_channel(create_kernel):
    torch.manual_seed(0)
    weight = torch.randn(64, 768)
    inputs = torch.randn(40, 768)
    inputs[:, 5] *= 300
    weight[:, 5] /= 300
    outputs = create_kernel(weight, None, inputs[:20])(inputs[20:])
    assert compute_relative_error(outputs, inputs[20:] @ weight.T) < 0.03


@pytest.mark.parametrize("create_kernel", [INT8_KERNELS[0], INT16_KERNEL])
@settings(deadline=None, max_examples=30, derandomize=True)
@given(num_rows=st.integers(1, 20), input_size=st.integers(1, 70), output_size=st.integers(1, 40))
def test_avx2_kernel_handles_any_shape_and_a_batch_is_bitwise_equal_to_single_rows(
    create_kernel, num_rows, input_size, output_size
):
    torch.manual_seed(0)
    weight, bias, inputs = (
        torch.randn(output_size, input_size),
        torch.randn(output_size),
        torch.randn(num_rows, input_size),
    )
    kernel = create_kernel(weight, bias, None)
    torch.testing.assert_close(kernel(inputs), inputs @ weight.T + bias, atol=0.04 * input_size**0.5, rtol=0)
    assert torch.equal(kernel(inputs), torch.stack([kernel(row) for row in inputs]))


@requires_avx2
def test_int16_sums_do_not_overflow_when_inputs_are_parallel_to_the_weights():
    weight = torch.stack([torch.ones(16384), -torch.ones(16384), torch.eye(1, 16384)[0]])
    assert (
        compute_relative_error(create_int16_kernel(weight, None)(weight.repeat(30, 1)), weight.repeat(30, 1) @ weight.T)
        < 1e-3
    )


@requires_avx2
@pytest.mark.parametrize("non_finite", [math.nan, math.inf])
def test_int16_kernel_propagates_a_non_finite_input_to_its_own_row_only(non_finite):
    inputs = torch.tensor([[1, non_finite], [0, 0]])
    outputs = create_int16_kernel(torch.ones(3, 2), None)(inputs)
    assert not outputs[0].isfinite().any()
    assert outputs[1].tolist() == [0, 0, 0]


@requires_avx2
@pytest.mark.parametrize(("num_tokens", "head_size"), [(1, 8), (53, 9), (100, 72)])
def test_int16_attention_is_close_to_fp32(num_tokens, head_size):
    torch.manual_seed(0)
    query, key, value = torch.randn(2, num_tokens, 3, 4, head_size).permute(2, 0, 3, 1, 4)
    outputs = torch.from_numpy(compute_int16_attention(query.numpy(), key.numpy(), value.numpy(), 0.5))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=0.5).transpose(1, 2)
    assert compute_relative_error(outputs, expected) < 1e-3


@requires_avx2
@pytest.mark.parametrize(
    ("instruction_sets", "text_kernel", "encoder_kernel"),
    [
        ([], "fp32", "fp32"),
        (["avx2"], "int8_weights", "int16"),
        (["avx2", "avx512_f"], "int8_weights", "fp16_weights"),
        (["avx2", "avx_vnni"], "int8", "int16"),
        (["avx2", "avx512_f", "amx_int8", "amx_bf16"], "int8", "bf16"),
    ],
)
def test_kernel_selection_follows_the_instruction_sets(monkeypatch, instruction_sets, text_kernel, encoder_kernel):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(instruction_sets, True))
    assert (select_text_kernel(), select_encoder_kernel()) == (text_kernel, encoder_kernel)
