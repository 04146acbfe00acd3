"""Connects transformers' attention modules to the paged backends."""

import logging
import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from counterlens.decoders.attention import numba_backend, sdpa_backend
from counterlens.decoders.attention.metadata import AttentionBackend, AttentionMetadata, AttentionOptions

logger = logging.getLogger(__name__)

ATTENTION_IMPLEMENTATION = "counterlens_paged"


def register_attention() -> None:
    """Make `ATTENTION_IMPLEMENTATION` available to `set_attn_implementation`."""
    AttentionInterface.register(ATTENTION_IMPLEMENTATION, _forward_attention)


def supports_triton(device: torch.device) -> bool:
    """Return whether Triton, which comes with torch's CUDA builds for Linux, can run on `device`."""
    if device.type != "cuda" or not find_spec("triton"):
        return False
    has_c_compiler = any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))  # builds its kernel launchers
    has_python_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return has_c_compiler and has_python_headers and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def select_attention_backend(device: torch.device) -> AttentionBackend:
    """Return the fastest backend for `device`."""
    if device.type == "cpu":
        return numba_backend
    if supports_triton(device):
        from counterlens.decoders.attention import triton_backend

        return triton_backend
    logger.info("Attention on %s runs one sequence at a time, without Triton", device)
    return sdpa_backend


def compute_paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata, options: AttentionOptions
) -> Tensor:
    """Write `key` and `value` to the cache of `module`'s layer, and return the attention output for `query`.

    The tensors are [tokens, heads, head_size]. The layer's cache decides `options.is_bidirectional`.
    """
    if metadata.hook:
        metadata.hook(module, query, key, value)
    layer_cache = metadata.layer_caches[module.layer_idx]
    assert layer_cache is not None
    if layer_cache.is_bidirectional:
        options = options._replace(is_bidirectional=True)
    device = layer_cache.tensor.device
    backend = select_attention_backend(device)
    batch = metadata.get_batch(device)
    if layer_cache.is_owner:
        backend.write_kv_cache(layer_cache.tensor, key, value, batch)
    return backend.compute_attention(query.to(device), layer_cache.tensor, batch, options).to(query.device)


def _forward_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    attention_metadata: AttentionMetadata,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface, whose inputs are [1, heads, tokens, head_size]."""
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = AttentionOptions(scale, kwargs.get("sliding_window") or 0, kwargs.get("softcap") or 0.0)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return compute_paged_attention(module, query, key, value, attention_metadata, options)[None], None
