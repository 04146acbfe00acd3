"""Selects the device, the data type and the default model from the hardware."""

from functools import lru_cache
from typing import Any

import psutil
import torch

from counterlens.errors import SetupError

ALL_GPUS = "cuda:all"
CPU_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
# Parameter counts, with the vision encoder, in order of preference. Qwen3.5's recurrent layers get no CUDA graphs
# and no block-level prefix reuse, on which `auto`'s many short prompts depend.
GPU_MODELS = {
    "Qwen/Qwen3-VL-8B-Instruct": 8.8e9,
    "Qwen/Qwen3-VL-4B-Instruct": 4.5e9,
    "Qwen/Qwen3-VL-2B-Instruct": 2.2e9,
}
_CACHE_OVERHEAD = 1.1  # the memory of the weights and the cache, relative to that of the weights
_RESERVED_BYTES = 2e9  # for activations and the detector


@lru_cache
def select_device(name: str) -> torch.device:
    """Return the device for `name`, a torch device name, "auto" or "cuda:all". Raise `SetupError` if it is absent."""
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available_types = [device_type for device_type, count in device_counts.items() if count]
    if name == "auto":
        name = available_types[0]
    elif name == ALL_GPUS and device_counts["cuda"]:
        name = "cuda"
    device_type, _, index = name.partition(":")
    index = index or "0"
    if not index.isdigit() or int(index) >= device_counts.get(device_type, 0):
        raise SetupError(f"device {name}: not on this machine; use auto or one of {', '.join(available_types)}")
    return torch.device(name)


def select_dtype(device: torch.device, exact: bool) -> torch.dtype:
    """Return the activation data type for `device`: fp32 if `exact`, and never fp16, in which some models overflow."""
    if exact or device.type == "cpu":
        return torch.float32
    if device.type == "cuda":
        supports_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        supports_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if supports_bf16 else torch.float32


def resolve_model_name(model: str | None, device: str, precision: str = "fast") -> str:
    """Return `model`, or if it is None the default model for `device` at `precision`."""
    if model:
        return model
    selected_device = select_device(device)
    dtype = select_dtype(selected_device, exact=precision == "exact")
    return select_default_model(_get_initial_free_memory(selected_device), dtype)


def select_default_model(free_bytes: int, dtype: torch.dtype) -> str:
    """Return the name of the largest default model that runs in `free_bytes` of GPU memory with weights of `dtype`."""
    for name, parameter_count in GPU_MODELS.items():
        if parameter_count * dtype.itemsize * _CACHE_OVERHEAD + _RESERVED_BYTES <= free_bytes:
            return name
    return CPU_MODEL


@lru_cache
def _get_initial_free_memory(device: torch.device) -> int:
    """Return the free bytes of a GPU at the first call, so that loading the default model does not change it."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory(), psutil.virtual_memory().available)
    return 0


def get_device_map_options(device: str) -> dict[str, Any]:
    """Return the `from_pretrained` arguments that load weights on `device`, with room for the cache on each GPU."""
    if device != ALL_GPUS:
        return {"device_map": select_device(device)}
    max_memory = {index: int(0.8 * torch.cuda.mem_get_info(index)[0]) for index in range(torch.cuda.device_count())}
    return {"device_map": "balanced", "max_memory": max_memory}


def get_memory_usage(device: torch.device) -> int:
    """Return the bytes that torch has allocated on a CUDA `device`, or else the process's resident set size."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
