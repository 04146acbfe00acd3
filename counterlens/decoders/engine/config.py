"""The engine's limits, and their defaults for each device."""

from dataclasses import dataclass

import psutil
import torch

from counterlens.decoders.attention.interface import supports_triton
from counterlens.decoders.models.adapter import ModelAdapter
from counterlens.runtime.caches import MIB

_CUDA_GRAPH_SIZES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)


@dataclass(frozen=True)
class EngineConfig:
    """The limits of one engine. The defaults suit a CPU.

    Attributes:
        num_blocks: The number of KV cache blocks that sequences can hold.
        block_size: The number of tokens in a block. Only full blocks are shared, so 1 recomputes the least.
        max_num_idle_blocks: The number of unreferenced blocks that stay in the prefix cache. None is no limit.
        max_num_seqs: The maximum number of running sequences. A request has one for each stream.
        max_num_batched_tokens: The token budget of a step. A larger step would delay the requests that are decoding.
        max_num_speculative_tokens: Draft tokens fill a decode step up to this size, below which it is memory-bound.
        cuda_graph_sizes: The token counts for which a step is captured, ascending. Empty disables capture.
        encoder_cache_bytes: The size limit of the image features in memory.
        max_num_encoder_images: The number of images that may be preprocessed or encoded at once.
    """

    num_blocks: int
    block_size: int = 1
    max_num_idle_blocks: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    max_num_speculative_tokens: int = 12
    cuda_graph_sizes: tuple[int, ...] = ()
    encoder_cache_bytes: int = 128 * MIB
    max_num_encoder_images: int = 2


def create_engine_config(adapter: ModelAdapter, context_length: int, use_cuda_graphs: bool = True) -> EngineConfig:
    """Return the limits for the devices and the free memory of `adapter`'s model, which must be loaded."""
    specs = [spec for spec in adapter.get_kv_cache_specs() if spec and spec.shared_layer_index is None]
    token_bytes = max(1, sum(2 * spec.num_kv_heads * spec.head_size for spec in specs) * adapter.model.dtype.itemsize)
    devices = {parameter.device for parameter in adapter.model.parameters()}
    cuda_devices = [device for device in devices if device.type == "cuda"]
    if not cuda_devices:
        # On a CPU, a block takes no memory until it is first written.
        max_bytes = psutil.virtual_memory().available // 2 if adapter.model.device.type == "cpu" else 0
        cache_bytes = max(1024 * MIB, min(2 * context_length * token_bytes, max_bytes))
        num_blocks = min(cache_bytes // token_bytes, EngineConfig.max_num_seqs * context_length)
        return EngineConfig(num_blocks, max_num_idle_blocks=max(256 * MIB // token_bytes, num_blocks // 4))
    torch.cuda.empty_cache()
    free_bytes = min(torch.cuda.mem_get_info(device)[0] for device in cuda_devices)
    max_num_seqs = 256
    num_tokens = min(free_bytes * len(cuda_devices) // 2 // token_bytes, max_num_seqs * context_length)
    block_size = 1 if adapter.has_recurrent_state else 16  # a state snapshot must lie on a block boundary
    can_capture = len(devices) == 1 and adapter.supports_cuda_graphs and not adapter.has_recurrent_state
    can_capture &= supports_triton(cuda_devices[0])  # the fallback attention backend waits for the device
    return EngineConfig(
        num_blocks=num_tokens // block_size,
        block_size=block_size,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=8192 if free_bytes > 16 * 1024 * MIB else 2048,
        max_num_speculative_tokens=0,
        cuda_graph_sizes=_CUDA_GRAPH_SIZES if use_cuda_graphs and can_capture else (),
        encoder_cache_bytes=free_bytes // 16,
        max_num_encoder_images=max(2, min(32, free_bytes // (1024 * MIB))),
    )
