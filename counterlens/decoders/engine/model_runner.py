"""Executes a scheduled step: one forward pass over the packed tokens of all its sequences."""

from array import array
from collections.abc import Sequence
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from counterlens.decoders.attention.interface import ATTENTION_IMPLEMENTATION, register_attention
from counterlens.decoders.attention.metadata import AttentionBatch, AttentionHook, AttentionMetadata, LayerCache
from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.engine.cuda_graph_runner import CUDAGraphRunner, StepInputs
from counterlens.decoders.engine.scheduler import ScheduledSequence
from counterlens.decoders.models.adapter import ModelAdapter


class ModelRunner:
    """Owns the KV cache tensors of `adapter`'s model, sized by `config`. Their addresses never change."""

    def __init__(self, adapter: ModelAdapter, config: EngineConfig) -> None:
        self._adapter = adapter
        self._block_size = config.block_size
        self._device = adapter.model.get_input_embeddings().weight.device
        register_attention()
        adapter.set_attention_implementation(ATTENTION_IMPLEMENTATION)
        self._layer_caches = _allocate_layer_caches(adapter, num_slots=(config.num_blocks + 1) * config.block_size)
        self._has_bidirectional_layers = any(cache and cache.is_bidirectional for cache in self._layer_caches)
        self._graph_runner = None
        if config.cuda_graph_sizes:
            self._graph_runner = CUDAGraphRunner(adapter, self._layer_caches, config, self._device)

    def execute_model(self, batch: Sequence[ScheduledSequence], attention_hook: AttentionHook | None = None) -> Tensor:
        """Return the logits that `batch` asks for, [rows, vocabulary]. `attention_hook` observes each layer."""
        token_counts = np.array([len(scheduled.token_ids) for scheduled in batch])
        query_starts = np.concatenate([[0], token_counts.cumsum()])
        inputs = self._prepare_inputs(batch, token_counts, query_starts)
        image_mask, image_tensors = self._gather_image_inputs(batch, query_starts, inputs)
        if self._graph_runner and image_mask is None and self._graph_runner.can_run(inputs):
            hidden_states = self._graph_runner.run(inputs)
        else:
            attention_batch = AttentionBatch(
                self._to_device(inputs.token_indices),
                self._to_device(inputs.block_tables),
                self._block_size,
                query_starts,
            )
            token_slices = starmap(slice, pairwise(query_starts.tolist()))
            states = [scheduled.sequence.recurrent_state for scheduled in batch]
            sequences = list(zip(states, token_slices, strict=True))
            hidden_states = self._adapter.forward(
                self._to_device(inputs.token_ids),
                self._to_device(inputs.position_ids),
                image_mask,
                image_tensors,
                AttentionMetadata(self._layer_caches, attention_batch, sequences, attention_hook),
            )
        logit_indices = [
            index
            for scheduled, end in zip(batch, query_starts[1:].tolist(), strict=True)
            for index in range(end - scheduled.num_logits, end)
        ]
        if not logit_indices:
            return hidden_states[:0]
        if len(logit_indices) < len(hidden_states):
            hidden_states = hidden_states[self._to_device(np.array(logit_indices)).to(hidden_states.device)]
        return self._adapter.compute_logits(hidden_states)

    def _prepare_inputs(
        self, batch: Sequence[ScheduledSequence], token_counts: np.ndarray, query_starts: np.ndarray
    ) -> StepInputs:
        token_ids: list[int] = []
        block_ids = array("i")
        table_offsets = []
        for scheduled in batch:
            token_ids += scheduled.token_ids
            table_offsets.append(len(block_ids))
            block_ids += scheduled.sequence.block_ids
        block_tables = np.frombuffer(block_ids, np.int32)
        starts = np.array([scheduled.start for scheduled in batch])
        indices = np.arange(len(token_ids)) + np.repeat(starts - query_starts[:-1], token_counts)
        token_table_offsets = np.repeat(table_offsets, token_counts)
        token_block_ids = block_tables[token_table_offsets + indices // self._block_size].astype(np.int64)
        slots = token_block_ids * self._block_size + indices % self._block_size

        position_offsets = np.array([scheduled.sequence.position_offsets for scheduled in batch])
        position_ids = indices + np.repeat(position_offsets.T, token_counts, axis=1)
        for scheduled, query_start in zip(batch, query_starts.tolist(), strict=False):
            if scheduled.start < scheduled.sequence.position_ids.shape[1]:
                prompt_position_ids = scheduled.sequence.position_ids[:, scheduled.start : scheduled.end]
                position_ids[:, query_start : query_start + prompt_position_ids.shape[1]] = prompt_position_ids
        position_ids = position_ids.reshape(*batch[0].sequence.prompt.position_ids.shape[:-1], -1)
        token_indices = np.stack([slots, token_table_offsets, indices, indices])
        return StepInputs(np.array(token_ids), position_ids, token_indices, block_tables)

    def _gather_image_inputs(
        self, batch: Sequence[ScheduledSequence], query_starts: np.ndarray, inputs: StepInputs
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """Return the mask of the step's image tokens, and their tensors. Set their last visible index in `inputs`."""
        image_mask = np.zeros(query_starts[-1], bool)
        chunks: dict[str, list[Tensor]] = {name: [] for name in self._adapter.per_token_tensors}
        for scheduled, query_start in zip(batch, query_starts.tolist(), strict=False):
            prompt = scheduled.sequence.prompt
            for image in prompt.images if scheduled.start < len(prompt.token_ids) else ():
                first, last = image.token_indices.searchsorted([scheduled.start, scheduled.end])
                if first == last:
                    continue
                indices = image.token_indices[first:last]
                step_indices = indices - scheduled.start + query_start
                image_mask[step_indices] = True
                for name, tensors in chunks.items():
                    tensors.append(image.tensors[name][..., first:last, :])
                if self._has_bidirectional_layers:  # within each run of consecutive image tokens
                    run_ends = indices[np.diff(indices, append=-1) != 1]
                    inputs.token_indices[3, step_indices] = run_ends[run_ends.searchsorted(indices)]
        if not image_mask.any():
            return None, {}
        return self._to_device(image_mask), {name: torch.cat(tensors, dim=-2) for name, tensors in chunks.items()}

    def _to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=self._device.type == "cuda")


def _allocate_layer_caches(adapter: ModelAdapter, num_slots: int) -> list[LayerCache | None]:
    """Return each layer's cache. It is not initialized, because attention reads only slots that were written."""
    caches: list[LayerCache | None] = []
    tensors: dict[int, Tensor] = {}
    for index, spec in enumerate(adapter.get_kv_cache_specs()):
        if spec is None:
            caches.append(None)
        elif spec.shared_layer_index is None:
            shape = 2, spec.num_kv_heads, num_slots, spec.head_size
            tensors[index] = torch.empty(shape, dtype=adapter.model.dtype, device=spec.device)
            caches.append(LayerCache(tensors[index], is_owner=True, is_bidirectional=spec.is_bidirectional))
        else:
            tensor = tensors[spec.shared_layer_index]
            caches.append(LayerCache(tensor, is_owner=False, is_bidirectional=spec.is_bidirectional))
    return caches
