"""Installs fused kernels in the layers of a model on one CUDA device.

A decode step is bound by memory bandwidth and by the number of kernels. transformers launches about fifty a layer,
and these replacements leave thirteen.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from counterlens.decoders.attention.interface import compute_paged_attention, supports_triton
from counterlens.decoders.attention.metadata import AttentionOptions
from counterlens.decoders.kernels.fusion import RMS_NORM_CLASSES, FusedLinear, group_linear_layers, is_silu_mlp

# These apply an optional RMS norm and then RoPE to each whole head, and nothing else.
_TEXT_ATTENTION_CLASSES = {"LlamaAttention", "Qwen3VLTextAttention", "Qwen3VLMoeTextAttention"}
_VISION_ATTENTION_CLASSES = {"Qwen3VLVisionAttention", "Qwen3VLMoeVisionAttention", "Qwen3_5VisionAttention"}


def apply_cuda_kernels(model: Any) -> str:
    """Fuse the layers of the vision-language `model` in place, and return the name of the kernels."""
    if not supports_triton(model.device):
        return "torch"
    text_modules = set(model.get_decoder().modules())
    for module in model.modules():
        class_name = type(module).__name__
        for layers in group_linear_layers(module) if module in text_modules else ():
            if len(layers) > 1:
                _fuse_text_layers(module, layers)
        if class_name in RMS_NORM_CLASSES:
            module.forward = partial(_forward_rms_norm, module)
        if class_name in _VISION_ATTENTION_CLASSES and model.dtype is torch.bfloat16:
            module.forward = partial(_forward_vision_attention, module)
        if class_name == "Conv3d" and module.kernel_size == module.stride:
            module.forward = partial(_forward_patch_embedding, module)
    return "triton"


def _fuse_text_layers(parent: Any, layers: list[Any]) -> None:
    fused = FusedLinear(layers)
    weight, bias = fused.pop_parameters(layers[0].weight.dtype)
    fused.kernel = partial(linear, weight=weight, bias=bias)
    if is_silu_mlp(parent, fused):
        parent.forward = partial(_forward_mlp, parent, fused)
    if type(parent).__name__ in _TEXT_ATTENTION_CLASSES:
        parent.forward = partial(_forward_text_attention, parent, fused)


def _forward_rms_norm(module: Any, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, module.weight.shape, module.weight, module.variance_epsilon)


def _forward_mlp(module: Any, gate_up_projection: FusedLinear, inputs: Tensor) -> Tensor:
    from counterlens.decoders.kernels.triton_ops import silu_and_mul

    with torch.cuda.device_of(inputs):
        return module.down_proj(silu_and_mul(gate_up_projection(inputs)))


def _forward_text_attention(module: Any, qkv_projection: FusedLinear, hidden_states: Tensor, **options: Any) -> Any:
    from counterlens.decoders.kernels.triton_ops import normalize_and_rotate_heads

    metadata = options.get("attention_metadata")
    if metadata is None:
        return type(module).forward(module, hidden_states, **options)
    num_tokens = hidden_states.shape[1]
    heads = qkv_projection(hidden_states).view(num_tokens, -1, module.head_dim)
    norms = getattr(module, "q_norm", None), getattr(module, "k_norm", None)
    cos, sin = options["position_embeddings"]
    with torch.cuda.device_of(heads):
        query, key, value = normalize_and_rotate_heads(heads, module.config.num_key_value_heads, cos, sin, *norms)
    outputs = compute_paged_attention(module, query, key, value, metadata, AttentionOptions(module.scaling))
    return module.o_proj(outputs.view(1, num_tokens, -1)), None


def _forward_vision_attention(
    module: Any, hidden_states: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
) -> Tensor:
    """Attend within every image in one call. transformers calls once an image, and waits for the device."""
    from torch.nn.attention.varlen import varlen_attn

    from counterlens.decoders.kernels.triton_ops import normalize_and_rotate_heads

    num_patches = len(hidden_states)  # an upper bound on each image's, which is on the device
    heads = module.qkv(hidden_states).view(num_patches, -1, module.head_dim)
    with torch.cuda.device_of(heads):
        query, key, value = normalize_and_rotate_heads(heads, module.num_heads, *position_embeddings)
    outputs: Any = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, num_patches, num_patches)
    return module.proj(outputs.reshape(num_patches, -1))


def _forward_patch_embedding(module: nn.Conv3d, patches: Tensor) -> Tensor:
    """Compute a convolution over single patches as a matrix product. cuDNN plans again for each batch size."""
    if patches.shape[2:] != module.kernel_size:
        return nn.Conv3d.forward(module, patches)
    return linear(patches.flatten(1), module.weight.flatten(1), module.bias)[..., None, None, None]
