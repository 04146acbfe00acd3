"""Selects the CPU kernels by instruction set, and installs them in a model's layers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from counterlens.decoders.attention.interface import compute_paged_attention
from counterlens.decoders.attention.metadata import AttentionOptions
from counterlens.decoders.kernels.allocator import retain_freed_memory
from counterlens.decoders.kernels.avx2 import compute_int16_attention, is_avx2_target
from counterlens.decoders.kernels.fusion import RMS_NORM_CLASSES, FusedLinear, group_linear_layers, is_silu_mlp
from counterlens.decoders.kernels.linear import (
    LinearKernelFactory,
    create_bf16_kernel,
    create_fp16_weight_kernel,
    create_fp32_kernel,
    select_float_kernel,
    select_fp32_input_kernel,
    supports_onednn,
)
from counterlens.decoders.kernels.numba_ops import rms_norm, sigmoid_gelu, silu_and_mul, split_and_rotate_qkv, to_matrix
from counterlens.decoders.kernels.quantization import (
    create_avx2_kernel,
    create_int16_kernel,
    create_vnni_kernel,
    quantize_int8,
)
from counterlens.decoders.kernels.weight_cache import load_quantized_weight, save_quantized_weight

_INT8_KERNELS = {"int8": create_vnni_kernel, "int8_weights": create_avx2_kernel}
_WIDE_KERNELS: dict[str, LinearKernelFactory] = {
    "bf16": create_bf16_kernel,
    "int16": create_int16_kernel,
    "fp16_weights": create_fp16_weight_kernel,
    "fp32": create_fp32_kernel,
}
_WIDE_KERNEL_NAMES = {factory: name for name, factory in _WIDE_KERNELS.items()}
_TANH_GELU_COEFFICIENT = 2 * math.sqrt(2 / math.pi)
_GELU_COEFFICIENTS = {
    "GELUTanh": (_TANH_GELU_COEFFICIENT, 0.044715 * _TANH_GELU_COEFFICIENT),
    "QuickGELUActivation": (1.702, 0.0),
}
# One forward pass over this text finds the outlier channels of the language model.
_CALIBRATION_TEXT = """User: Look at the picture. Is there a red cup to the left of the two plates, or only a spoon?
Assistant: No. A woman in a blue coat holds 3 apples beside a wooden table, and her dog sleeps under it.
User: What does the sign say? Answer in one word.
Assistant: Open."""


def select_text_kernel() -> str:
    """Return the name of this CPU's fastest kernel for a language model."""
    if supports_onednn(torch.ops.onednn, "qlinear_pointwise", "avx512_vnni", "avx_vnni", "amx_int8"):
        return "int8"
    return "int8_weights" if _has_avx2() else _WIDE_KERNEL_NAMES[select_fp32_input_kernel()]


def select_encoder_kernel() -> str:
    """Return the name of this CPU's fastest kernel for a vision tower, in which 8 bits change too many answers."""
    if _has_avx2() and not torch.cpu.get_capabilities().get("avx512_f"):
        return "int16"
    return _WIDE_KERNEL_NAMES[select_float_kernel()]


def apply_cpu_kernels(model: Any, tokenizer: Any, checkpoint_fingerprint: str | None = None) -> str:
    """Install the fastest kernels in the vision-language `model`, and return their names.

    Parameters outside the linear layers are converted to fp32.

    Args:
        model: The model, which is modified in place.
        tokenizer: Encodes the calibration text.
        checkpoint_fingerprint: Identifies the weights. Unless it is None, quantized weights are cached on disk.
    """
    retain_freed_memory()
    text_kernel = select_text_kernel()
    encoder_kernel = select_encoder_kernel()
    text_modules = {*model.get_decoder().modules(), model.lm_head}
    layer_names = {module: name for name, module in model.named_modules()}
    uncalibrated: dict[FusedLinear, str | None] = {}
    for module in model.modules():
        for layers in group_linear_layers(module):
            fused = _fuse_layers(module, layers)
            if layers[0] not in text_modules:
                _pack_wide_weights(module, fused, encoder_kernel)
            elif text_kernel in _WIDE_KERNELS:
                _pack_wide_weights(module, fused, text_kernel)
            else:
                uncalibrated[fused] = checkpoint_fingerprint and f"{checkpoint_fingerprint} {layer_names[layers[0]]}"
        _replace_elementwise_operator(module)
    _set_encoder_attention(model.get_encoder(modality="image"), encoder_kernel)
    _pack_int8_weights(model, tokenizer, uncalibrated, text_kernel)
    return f"{text_kernel} text, {encoder_kernel} vision"


def apply_encoder_kernels(model: nn.Module) -> None:
    """Install the vision tower's linear and activation kernels in `model`, a frozen encoder."""
    retain_freed_memory()
    sync_thread_counts()
    kernel_name = select_encoder_kernel()
    for module in model.modules():
        for layers in group_linear_layers(module):
            _pack_wide_weights(module, _fuse_layers(module, layers), kernel_name)
        _replace_elementwise_operator(module)


def sync_thread_counts() -> None:
    """Limit Numba to torch's thread count. By default it starts one thread a core."""
    num_threads = torch.get_num_threads()
    numba.set_num_threads(min(num_threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(num_threads)


def _has_avx2() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2")) and is_avx2_target()


def _fuse_layers(parent: Any, layers: list[Any]) -> FusedLinear:
    fused = FusedLinear(layers)
    if is_silu_mlp(parent, fused):
        parent.forward = lambda inputs: parent.down_proj(_apply_row_operator(silu_and_mul, fused(inputs)))
    if len(layers) == 3 and type(parent).__name__ == "LlamaAttention":
        parent.forward = partial(_forward_llama_attention, parent, fused)
    return fused


def _pack_wide_weights(parent: Any, fused: FusedLinear, kernel_name: str) -> None:
    weight, bias = fused.pop_parameters(torch.float32)
    activation = getattr(parent, "activation_fn", None)
    precedes_gelu = fused.layers[0] is getattr(parent, "fc1", None) and type(activation).__name__ == "GELUTanh"
    if kernel_name == "bf16" and precedes_gelu:
        parent.activation_fn = nn.Identity()
        fused.kernel = create_bf16_kernel(weight, bias, fuse_gelu=True)
    else:
        fused.kernel = _WIDE_KERNELS[kernel_name](weight, bias, None)


def _pack_int8_weights(
    model: Any, tokenizer: Any, cache_names: dict[FusedLinear, str | None], kernel_name: str
) -> None:
    """Load the weight of each layer in `cache_names` from disk, or quantize it during a calibration pass."""
    unpacked: dict[FusedLinear, str | None] = {}

    def quantize_layer(fused: FusedLinear, inputs: Tensor | None) -> None:
        weight = quantize_int8(*fused.pop_parameters(torch.float32), inputs)
        fused.kernel = _INT8_KERNELS[kernel_name](weight)
        if cache_name := unpacked.pop(fused):
            save_quantized_weight(cache_name, weight)

    def quantize_and_apply(fused: FusedLinear, inputs: Tensor) -> Tensor:
        quantize_layer(fused, inputs)
        return fused(inputs)

    for fused, cache_name in cache_names.items():
        weight = load_quantized_weight(cache_name) if cache_name else None
        if weight is None:
            unpacked[fused] = cache_name
            fused.kernel = partial(quantize_and_apply, fused)
        else:
            fused.free_parameters(torch.float32)
            fused.kernel = _INT8_KERNELS[kernel_name](weight)
    if not unpacked:
        return
    with torch.inference_mode():
        token_ids = tokenizer(_CALIBRATION_TEXT, return_tensors="pt")["input_ids"]
        model.lm_head(model.get_decoder()(input_ids=token_ids, use_cache=False).last_hidden_state)
    for fused in list(unpacked):  # layers that the pass did not reach, such as unselected experts
        quantize_layer(fused, None)


def _forward_llama_attention(module: Any, qkv_projection: FusedLinear, hidden_states: Tensor, **options: Any) -> Any:
    """Replace about thirty torch operators, whose overhead is a quarter of a small model's step."""
    metadata = options.get("attention_metadata")
    if metadata is None:
        return type(module).forward(module, hidden_states, **options)
    cos, sin = options["position_embeddings"]
    rows = to_matrix(qkv_projection(hidden_states))
    qkv = split_and_rotate_qkv(rows, to_matrix(cos), to_matrix(sin), module.num_key_value_groups)
    query, key, value = map(torch.from_numpy, qkv)
    outputs = compute_paged_attention(module, query, key, value, metadata, AttentionOptions(module.scaling))
    return module.o_proj.forward(outputs.view(1, len(rows), -1)), None


def _replace_elementwise_operator(module: Any) -> None:
    """Convert the parameters of `module` itself to fp32, and replace it if it is a norm or an activation."""
    class_name = type(module).__name__
    if type(module) is not nn.Linear:
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.float()
    if class_name in RMS_NORM_CLASSES:
        operands = module.weight.numpy(), module.variance_epsilon
        module.forward = lambda inputs: _apply_row_operator(rms_norm, inputs, *operands)
    if class_name in _GELU_COEFFICIENTS:
        module.forward = lambda inputs: _apply_row_operator(sigmoid_gelu, inputs, *_GELU_COEFFICIENTS[class_name])
    if isinstance(module, nn.Conv2d):  # otherwise every layer of the tower receives transposed patches
        module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)


def _apply_row_operator(operator: Callable[..., np.ndarray], inputs: Tensor, *operands: Any) -> Tensor:
    outputs = operator(to_matrix(inputs), *operands)
    return torch.from_numpy(outputs.reshape(*inputs.shape[:-1], outputs.shape[-1]))


def _set_encoder_attention(encoder: Any, kernel_name: str) -> None:
    kernel = {"bf16": _compute_bf16_attention, "int16": _compute_int16_attention}.get(kernel_name)
    if kernel is None or getattr(encoder.config, "_attn_implementation", None) != "sdpa":
        return

    def compute_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        mask = args[0] if args else options.get("attention_mask")
        is_causal = options.get("is_causal", getattr(module, "is_causal", True))
        has_bias = mask is not None or options.get("position_bias") is not None
        if has_bias or is_causal or query.shape[:2] != key.shape[:2]:
            return sdpa_attention_forward(module, query, key, value, *args, **options)
        return kernel(query, key, value, options.get("scaling") or query.shape[-1] ** -0.5), None

    name = f"counterlens_{kernel_name}"
    AttentionInterface.register(name, compute_attention)
    AttentionMaskInterface.register(name, sdpa_mask)
    encoder.set_attn_implementation(name)


def _compute_bf16_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Compute unmasked attention one head at a time, so that the scores stay in the CPU cache."""
    heads = (tensor.flatten(0, 1).bfloat16().contiguous() for tensor in (query * scale, key, value))
    outputs = [(queries @ keys.T).softmax(-1) @ values for queries, keys, values in zip(*heads, strict=True)]
    return torch.stack(outputs).view(query.shape).transpose(1, 2)


def _compute_int16_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return torch.from_numpy(compute_int16_attention(query.numpy(), key.numpy(), value.numpy(), scale))
