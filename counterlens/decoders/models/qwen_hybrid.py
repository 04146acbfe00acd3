"""Qwen3.5 and later, in which most layers are recurrent (Gated DeltaNet)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_compression_mask

from counterlens.decoders.attention.metadata import AttentionMetadata
from counterlens.decoders.models.adapter import KVCacheSpec
from counterlens.decoders.models.qwen import Qwen2VLAdapter
from counterlens.decoders.models.recurrent_state import run_recurrent_layer

_SPARSE_CACHE_KEY = "sparse_attention"


class Qwen35Adapter(Qwen2VLAdapter):
    """Qwen3.5 to Qwen3.8. The attention layers use the paged cache, and the others their sequence's state."""

    has_recurrent_state = True

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        for layer in model.get_decoder().layers:
            if hasattr(layer, "linear_attn"):
                _override_packed_forward(layer.linear_attn, _run_linear_attention)

    def get_state_bytes(self, num_tokens: int) -> int:
        config = self.model.config.text_config
        state_size = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
        return config.layer_types.count("linear_attention") * state_size * torch.float32.itemsize


class Qwen4Adapter(Qwen35Adapter):
    """Qwen4, whose attention layers are sparse. Each sequence keeps their keys and index in a cache of its own."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        for layer in model.get_decoder().layers:
            if hasattr(layer, "self_attn"):
                _override_packed_forward(layer.self_attn, partial(_run_sparse_attention, layer.self_attn))
            if getattr(layer, "ple", None) is not None:
                _override_packed_forward(layer.ple, _run_ngram_embedding)

    def get_kv_cache_specs(self) -> list[KVCacheSpec | None]:
        return [None] * len(self.model.get_decoder().layers)

    def get_state_bytes(self, num_tokens: int) -> int:
        config = self.model.config.text_config
        layer_size = 2 * config.num_key_value_heads * config.head_dim + config.indexer_head_dim
        token_bytes = config.layer_types.count("indexed_attention") * layer_size * self.model.dtype.itemsize
        return super().get_state_bytes(num_tokens) + num_tokens * token_bytes

    def set_attention_implementation(self, name: str) -> None:
        """Keep transformers' own implementation, since no layer uses the paged cache."""

    def get_extra_inputs(
        self, token_ids: Tensor, image_mask: Tensor | None, image_tensors: dict[str, Tensor]
    ) -> dict[str, Any]:
        extra_inputs: dict[str, Any] = {"attention_mask": {"indexed_attention": None, "linear_attention": None}}
        if getattr(self.model.config.text_config, "ple_layer_ids", None):
            extra_inputs["ple_input_ids"] = token_ids[None]
        return extra_inputs


def _override_packed_forward(module: Any, packed_forward: Callable[..., Any]) -> None:
    """Make `module` call `packed_forward(own forward, metadata, ...)` in the engine's steps, and only in those."""
    own_forward = module.forward

    def forward(*args: Any, attention_metadata: AttentionMetadata | None = None, **kwargs: Any) -> Any:
        if attention_metadata is None:
            return own_forward(*args, **kwargs)
        return packed_forward(own_forward, attention_metadata, *args, **kwargs)

    module.forward = forward


def _run_linear_attention(
    forward: Callable[..., Tensor], metadata: AttentionMetadata, hidden_states: Tensor, **_: Any
) -> Tensor:
    return run_recurrent_layer(forward, metadata.sequences, hidden_states)


def _run_ngram_embedding(
    forward: Callable[..., Tensor],
    metadata: AttentionMetadata,
    hidden_states: Tensor,
    token_ids: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    return run_recurrent_layer(forward, metadata.sequences, hidden_states, token_ids)


def _run_sparse_attention(
    module: Any,
    forward: Callable[..., Any],
    metadata: AttentionMetadata,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **_: Any,
) -> tuple[Tensor, None]:
    outputs = []
    for state, tokens in metadata.sequences:
        if _SPARSE_CACHE_KEY not in state:
            state[_SPARSE_CACHE_KEY] = DynamicCache(config=module.config)
        cache = state[_SPARSE_CACHE_KEY]
        sequence_states = hidden_states[:, tokens]
        mask = create_compression_mask(module.config, sequence_states, None, cache, module.layer_idx)
        sequence_positions = tuple(embedding[:, tokens] for embedding in position_embeddings)
        outputs.append(forward(sequence_states, sequence_positions, attention_mask=mask, cache=cache)[0])
    return torch.cat(outputs, dim=1), None
