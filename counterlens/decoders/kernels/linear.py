"""Floating-point linear kernels for CPUs, over weights that are packed once. Rows do not affect each other."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

LinearKernel = Callable[[Tensor], Tensor]
# Takes a weight, an optional bias, and optional calibration inputs.
LinearKernelFactory = Callable[[Tensor, Tensor | None, Tensor | None], LinearKernel]


def create_bf16_kernel(
    weight: Tensor, bias: Tensor | None, _: Tensor | None = None, fuse_gelu: bool = False
) -> LinearKernel:
    """Return oneDNN's bf16 kernel. With `fuse_gelu` the output stays bf16, since only the next kernel reads it."""
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), 64)
    bias = None if bias is None else bias.bfloat16()
    operator = torch.ops.mkldnn._linear_pointwise.default
    if fuse_gelu:
        return lambda inputs: operator(inputs.bfloat16(), packed_weight, bias, "gelu", [], "tanh")
    return lambda inputs: operator(inputs.bfloat16(), packed_weight, bias, "none", [], "").float()


def create_fp16_weight_kernel(weight: Tensor, bias: Tensor | None, _: Tensor | None = None) -> LinearKernel:
    """Return FBGEMM's fp32 kernel over `weight` stored as fp16, which halves the memory traffic."""
    packed_weight = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16.default(inputs, packed_weight)


def create_fp32_kernel(weight: Tensor, bias: Tensor | None, _: Tensor | None = None) -> LinearKernel:
    """Return an fp32 kernel for `weight` and `bias`: oneDNN's if available, which is twice as fast on a few rows."""
    if not supports_onednn(torch.ops.mkldnn, "_linear_pointwise", "avx2"):
        return lambda inputs: linear(inputs, weight, bias)
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed_weight, bias, "none", [], "")


def select_float_kernel() -> LinearKernelFactory:
    """Return the fastest floating-point kernel for this CPU."""
    if supports_onednn(torch.ops.mkldnn, "_linear_pointwise", "avx512_bf16", "amx_bf16"):
        return create_bf16_kernel
    return select_fp32_input_kernel()


def select_fp32_input_kernel() -> LinearKernelFactory:
    """Return the fastest kernel for this CPU that does not round its inputs."""
    has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
    if has_fbgemm and _supports_operator(torch.ops.quantized, "linear_dynamic_fp16", "avx2"):
        return create_fp16_weight_kernel
    return create_fp32_kernel


def supports_onednn(namespace: object, operator_name: str, *instruction_sets: str) -> bool:
    """Return whether oneDNN has `operator_name` in `namespace`, and the CPU has one of `instruction_sets`."""
    return torch.backends.mkldnn.is_available() and _supports_operator(namespace, operator_name, *instruction_sets)


def _supports_operator(namespace: object, operator_name: str, *instruction_sets: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in instruction_sets) and hasattr(namespace, operator_name)
