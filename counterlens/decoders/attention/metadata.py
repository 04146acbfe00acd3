"""What attention needs to know about a step.

A step packs the tokens of all its sequences into one row, so matrix products have no padding. Only attention
distinguishes the sequences.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

# Receives each attention module, with its query, key and value as [tokens, heads, head_size].
AttentionHook = Callable[[Any, Tensor, Tensor, Tensor], None]


class LayerCache(NamedTuple):
    """One layer's paged cache.

    Attributes:
        tensor: Keys and values, [2, KV heads, slots, head_size]. Block b holds the slots from b · block_size.
        is_owner: False if the layer only reads what an earlier layer wrote.
        is_bidirectional: Whether an image token also attends to the later tokens of its image.
    """

    tensor: Tensor
    is_owner: bool
    is_bidirectional: bool


class AttentionOptions(NamedTuple):
    """One layer's attention function.

    Attributes:
        scale: Multiplies the query-key products.
        window: A token attends to this many tokens up to itself. 0 is no limit.
        softcap: Scores become softcap · tanh(score / softcap). 0 disables that.
        is_bidirectional: As in `LayerCache`.
    """

    scale: float
    window: int = 0
    softcap: float = 0.0
    is_bidirectional: bool = False


@dataclass
class AttentionBatch:
    """The location of a step's tokens in the cache.

    Attributes:
        token_indices: int64, [4, tokens]. For each token: its slot, the offset of its sequence in `block_tables`,
            its index in its sequence, and the last index that it sees in a bidirectional layer.
        block_tables: int32. The concatenated block ids of the sequences.
        block_size: The number of slots in a block.
        query_starts: The index of each sequence's first token in the step, and then the number of tokens.
    """

    token_indices: Tensor
    block_tables: Tensor
    block_size: int
    query_starts: np.ndarray
    _query_blocks: dict[int, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def max_query_length(self) -> int:
        """The largest number of tokens that one sequence has in the step."""
        return int(np.diff(self.query_starts).max())

    def get_query_blocks(self, max_size: int) -> Tensor:
        """Return the boundaries, on the device, of runs of at most `max_size` tokens from one sequence each."""
        if max_size not in self._query_blocks:
            starts = self.query_starts.tolist()
            boundaries = [index for start, end in pairwise(starts) for index in range(start, end, max_size)]
            self._query_blocks[max_size] = torch.tensor([*boundaries, starts[-1]]).to(self.block_tables.device)
        return self._query_blocks[max_size]

    def to(self, device: torch.device) -> Self:
        """Return this batch on `device`."""
        return replace(self, token_indices=self.token_indices.to(device), block_tables=self.block_tables.to(device))


class AttentionBackend(Protocol):
    """Paged attention for one kind of device. Queries, keys and values are [tokens, heads, head_size]."""

    def write_kv_cache(self, cache: Tensor, key: Tensor, value: Tensor, batch: AttentionBatch) -> None:
        """Store `key` and `value` in the slots of `cache` that `batch` assigns."""

    def compute_attention(
        self, query: Tensor, cache: Tensor, batch: AttentionBatch, options: AttentionOptions
    ) -> Tensor:
        """Return the output for `query`, contiguous and of its shape, over the keys and values in `cache`."""


@dataclass
class AttentionMetadata:
    """Passed to every decoder layer as the keyword argument `attention_metadata`.

    Attributes:
        layer_caches: Each layer's cache, or None for a layer without one.
        batch: The location of the step's tokens.
        sequences: Each sequence's recurrent state, with the slice of its tokens in the step.
        hook: Observes each attention call.
    """

    layer_caches: list[LayerCache | None]
    batch: AttentionBatch
    sequences: list[tuple[dict[Any, Any], slice]]
    hook: AttentionHook | None = None
    _batches: dict[torch.device, AttentionBatch] = field(default_factory=dict, init=False)

    def get_batch(self, device: torch.device) -> AttentionBatch:
        """Return `batch` on `device`. The layers of a model may be on several."""
        if device not in self._batches:
            self._batches[device] = self.batch.to(device)
        return self._batches[device]
