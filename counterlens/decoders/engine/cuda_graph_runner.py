"""Replays small text-only steps as CUDA graphs, which removes the launch overhead of every kernel."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from counterlens.decoders.attention.metadata import AttentionBatch, AttentionMetadata, LayerCache
from counterlens.decoders.engine.block_pool import NULL_BLOCK_ID
from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.models.adapter import ModelAdapter

logger = logging.getLogger(__name__)


class StepInputs(NamedTuple):
    """A step's inputs on the host.

    Attributes:
        token_ids: [tokens].
        position_ids: [..., 1, tokens].
        token_indices: As in `AttentionBatch`.
        block_tables: As in `AttentionBatch`.
    """

    token_ids: np.ndarray
    position_ids: np.ndarray
    token_indices: np.ndarray
    block_tables: np.ndarray


class _StaticStep(NamedTuple):
    buffer: Tensor
    metadata: AttentionMetadata  # a graph reads its tensors by address, so they must stay allocated
    run: Callable[[], Tensor]


class CUDAGraphRunner:
    """Pads a step to one of `config.cuda_graph_sizes`, and runs it from buffers whose addresses never change.

    Each size is captured at its first use. On a `device` other than CUDA, the same padded step runs without capture.
    """

    def __init__(
        self, adapter: ModelAdapter, layer_caches: list[LayerCache | None], config: EngineConfig, device: torch.device
    ) -> None:
        self._adapter = adapter
        self._layer_caches = layer_caches
        self._config = config
        self._device = device
        # Entry 0 is the block table of the padding tokens. Shared blocks appear once for each sequence.
        self._block_tables = torch.full((1 + 4 * config.num_blocks,), NULL_BLOCK_ID, dtype=torch.int32, device=device)
        self._steps: dict[int, _StaticStep] = {}
        self._memory_pool: Any = None
        self._capture_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def can_run(self, inputs: StepInputs) -> bool:
        """Return whether `inputs` fit in the buffers."""
        fits_largest_graph = len(inputs.token_ids) <= self._config.cuda_graph_sizes[-1]
        return fits_largest_graph and len(inputs.block_tables) < len(self._block_tables)

    def run(self, inputs: StepInputs) -> Tensor:
        """Return the hidden states for `inputs`, [tokens, hidden size]. The next call overwrites them."""
        num_tokens = len(inputs.token_ids)
        size = next(size for size in self._config.cuda_graph_sizes if size >= num_tokens)
        rows = np.vstack([inputs.token_indices, inputs.token_ids, inputs.position_ids.reshape(-1, num_tokens)])
        rows[1] += 1  # the offsets into `block_tables`
        padded_rows = np.zeros((len(rows), size), np.int64)
        padded_rows[:, :num_tokens] = rows
        if size not in self._steps:
            self._steps[size] = self._create_step(padded_rows.shape, inputs.position_ids.shape[:-1])
        step = self._steps[size]
        step.buffer.copy_(torch.from_numpy(padded_rows), non_blocking=True)
        block_tables = torch.from_numpy(inputs.block_tables)
        self._block_tables[1 : 1 + len(block_tables)].copy_(block_tables, non_blocking=True)
        return step.run()[:num_tokens]

    def _create_step(self, buffer_shape: tuple[int, ...], position_shape: tuple[int, ...]) -> _StaticStep:
        """Return a step whose input buffer is all padding."""
        buffer = torch.zeros(buffer_shape, dtype=torch.int64, device=self._device)
        size = buffer_shape[1]
        # Each token is its own query block, so one graph serves any division of the tokens among sequences.
        batch = AttentionBatch(buffer[:4], self._block_tables, self._config.block_size, np.arange(size + 1))
        metadata = AttentionMetadata(self._layer_caches, batch, [])
        adapter = self._adapter

        def run_model() -> Tensor:
            return adapter.forward(buffer[4], buffer[5:].view(*position_shape, size), None, {}, metadata)

        run_step = run_model if self._capture_stream is None else self._capture_graph(run_model)
        return _StaticStep(buffer, metadata, run_step)

    def _capture_graph(self, run_model: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run_model()  # compiles the kernels and creates the library handles, which capture does not allow
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads may use the device meanwhile, to load cached image features.
            with (
                torch.cuda.device(self._device),
                torch.cuda.stream(torch.cuda.current_stream()),  # restores the stream even if capture fails
                torch.cuda.graph(graph, self._memory_pool, self._capture_stream, capture_error_mode="thread_local"),
            ):
                hidden_states = run_model()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            logger.warning("The model cannot be captured as a CUDA graph, so it runs eagerly: %s", error)
            self._capture_stream = None
            return run_model
        self._memory_pool = graph.pool()

        def replay_graph() -> Tensor:
            graph.replay()
            return hidden_states

        return replay_graph
