"""Integer linear kernels, with one scale for each row of the inputs and of the weight.

They accumulate in integers, so the number of rows in a batch changes no result.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from counterlens.decoders.kernels.allocator import use_huge_pages
from counterlens.decoders.kernels.avx2 import PANEL_WIDTH, multiply_packed, pack_int16
from counterlens.decoders.kernels.linear import LinearKernel
from counterlens.decoders.kernels.numba_ops import ZERO_POINT, quantize_rows, rescale_rows, to_matrix


class QuantizedWeight(NamedTuple):
    """An integer weight in the layout of `multiply_packed`.

    Attributes:
        panels: [panels, input pairs · PANEL_WIDTH · 2], zero-padded.
        output_scales: The scale of each output channel, padded to whole panels.
        input_scales: The factor applied to each input channel before the rotation. Empty if inputs are not rotated.
        bias: One value for each output channel, not padded.
    """

    panels: Tensor
    output_scales: Tensor
    input_scales: Tensor
    bias: Tensor


def quantize_int8(weight: Tensor, bias: Tensor | None, calibration_inputs: Tensor | None = None) -> QuantizedWeight:
    """Quantize `weight` to 8 bits.

    Outlier channels are hundreds of times larger than the rest, and would use the whole 8-bit range. Smoothing by
    `calibration_inputs` and a Hadamard rotation of both operands spread them out, and leave the product unchanged.
    """
    output_size, input_size = weight.shape
    input_scales = torch.from_numpy(np.random.default_rng(0).choice(np.array([-1, 1], np.float32), input_size))
    if calibration_inputs is not None:
        input_scales = input_scales * _compute_smoothing_scales(weight, calibration_inputs.flatten(0, -2))
    unsigned_values, output_scales = map(torch.from_numpy, quantize_rows(weight.numpy(), 1 / input_scales.numpy(), 0))
    num_padding_outputs = -output_size % PANEL_WIDTH
    values = pad(unsigned_values.bitwise_xor_(ZERO_POINT), (0, input_size % 2, 0, num_padding_outputs))
    pairs = values.view(torch.int16).unflatten(0, (-1, PANEL_WIDTH))
    panels = pairs.transpose(1, 2).contiguous().flatten(1).view(torch.int8)
    bias = torch.zeros(output_size) if bias is None else bias
    return QuantizedWeight(panels, pad(output_scales, (0, num_padding_outputs)), input_scales, bias)


def create_int16_kernel(weight: Tensor, bias: Tensor | None, _: Tensor | None = None) -> LinearKernel:
    """Return the AVX2 kernel for `weight` as int16. Its rounding error is a fifth of bf16's."""
    panels, output_scales = map(torch.from_numpy, pack_int16(weight.numpy()))
    bias = torch.zeros(len(weight)) if bias is None else bias
    return create_avx2_kernel(QuantizedWeight(panels, output_scales, torch.empty(0), bias))


def create_avx2_kernel(weight: QuantizedWeight) -> LinearKernel:
    """Return the kernel that multiplies `weight` by inputs quantized to 16 bits."""
    output_size = len(weight.bias)
    padded_bias = pad(weight.bias, (0, -output_size % PANEL_WIDTH))
    operands = [tensor.numpy() for tensor in (weight.input_scales, weight.panels, weight.output_scales, padded_bias)]

    def apply_kernel(inputs: Tensor) -> Tensor:
        outputs = multiply_packed(to_matrix(inputs), *operands)[:, :output_size]
        return torch.from_numpy(np.ascontiguousarray(outputs).reshape(*inputs.shape[:-1], output_size))

    return apply_kernel


def create_vnni_kernel(weight: QuantizedWeight) -> LinearKernel:
    """Return oneDNN's kernel, which multiplies the int8 `weight` by inputs quantized to 8 bits."""
    input_scales, bias = weight.input_scales.numpy(), weight.bias.numpy()
    pairs = weight.panels.view(torch.int16).unflatten(1, (-1, PANEL_WIDTH)).transpose(1, 2)
    values = pairs.contiguous().flatten(0, 1).view(torch.int8)[: len(bias), : len(input_scales)].contiguous()
    packed_weight = torch.ops.onednn.qlinear_prepack(values, None)
    use_huge_pages(torch.ops.mkldnn.data_ptr(packed_weight), values.nbytes)
    output_scales = weight.output_scales[: len(bias)].clone()
    weight_zero_points = torch.zeros(1, dtype=torch.int64)
    operands = 1.0, ZERO_POINT, packed_weight, output_scales, weight_zero_points, None, 1.0, 0, torch.float32
    operator = torch.ops.onednn.qlinear_pointwise.default

    def apply_kernel(inputs: Tensor) -> Tensor:
        rows = to_matrix(inputs)
        quantized_rows, row_scales = quantize_rows(rows, input_scales, _get_padding_row_count(len(rows)))
        outputs = operator(torch.from_numpy(quantized_rows), *operands, "none", [], "").numpy()[: len(rows)]
        rescale_rows(outputs, row_scales, bias)
        return torch.from_numpy(outputs.reshape(*inputs.shape[:-1], len(bias)))

    return apply_kernel


def _get_padding_row_count(row_count: int) -> int:
    """Pad `row_count` to one of eight sizes in each doubling, because oneDNN compiles and keeps a kernel a size."""
    return -row_count % (1 << max(0, row_count.bit_length() - 4))


def _compute_smoothing_scales(weight: Tensor, inputs: Tensor) -> Tensor:
    """Return the factor for each channel that equalizes its norm in `inputs` and in `weight`."""
    input_norms = normalize(inputs).norm(dim=0)
    weight_norms = weight.square().sum(0).sqrt()
    # The offsets bound the factor of a channel that is near zero in `inputs`.
    numerators = weight_norms + 0.1 * weight_norms.median() + 1e-9
    denominators = input_norms + 0.25 * input_norms.median() + 1e-9
    return (numerators / denominators).sqrt()
