"""Assigns KV cache blocks to sequences, and shares them by prefix."""

import copy
from typing import Any

from counterlens.decoders.engine.block_pool import BlockPool
from counterlens.decoders.engine.config import EngineConfig
from counterlens.decoders.engine.sequence import Sequence
from counterlens.decoders.models.adapter import ModelAdapter
from counterlens.runtime.caches import MIB, MemoryCache


class KVCacheManager:
    """Maintains the block tables within the limits of `config`. The tensors belong to the model runner.

    A block enters the prefix cache when its tokens are scheduled. Another sequence can read it in the same step,
    because each layer writes all of the step's keys and values before it computes attention.

    If `adapter`'s model has recurrent state, a prefix can be reused only where that state was saved.
    """

    def __init__(self, config: EngineConfig, adapter: ModelAdapter) -> None:
        self.block_pool = BlockPool(config.num_blocks, config.max_num_idle_blocks)
        self._block_size = config.block_size
        self._adapter = adapter
        self._snapshots: MemoryCache[dict[Any, Any]] = MemoryCache(2 * config.encoder_cache_bytes)

    def reuse_cached_prefix(self, sequence: Sequence, max_num_tokens: int) -> int:
        """Extend `sequence` with cached blocks, up to `max_num_tokens`, and return the number of tokens gained."""
        num_blocks = len(sequence.block_ids)
        if num_blocks * self._block_size != sequence.num_computed_tokens:
            return 0
        hit_block_ids = []
        for block_hash in sequence.block_hashes[num_blocks : max_num_tokens // self._block_size]:
            block_id = self.block_pool.get_cached_block(block_hash)
            if block_id is None:
                break
            hit_block_ids.append(block_id)
        if self._adapter.has_recurrent_state:
            self._restore_last_snapshot(sequence, hit_block_ids)
        for block_id in hit_block_ids:
            self.block_pool.acquire_block(block_id)
        sequence.block_ids.extend(hit_block_ids)
        sequence.num_computed_tokens = len(sequence.block_ids) * self._block_size
        return len(hit_block_ids) * self._block_size

    def count_missing_blocks(self, sequence: Sequence, num_tokens: int) -> int:
        """Return the number of blocks that `sequence` must allocate to hold `num_tokens`."""
        return max(0, -(-num_tokens // self._block_size) - len(sequence.block_ids))

    def allocate_slots(self, sequence: Sequence, num_tokens: int) -> None:
        """Give `sequence` the blocks for `num_tokens`, and cache those that are full of tokens other than drafts."""
        for _ in range(self.count_missing_blocks(sequence, num_tokens)):
            sequence.block_ids.append(self.block_pool.allocate_block())
        num_full_blocks = min(num_tokens // self._block_size, len(sequence.block_hashes))
        for index in range(sequence.num_cached_blocks, num_full_blocks):
            self.block_pool.cache_block(sequence.block_ids[index], sequence.block_hashes[index])
        sequence.num_cached_blocks = num_full_blocks

    def save_snapshot(self, sequence: Sequence) -> None:
        """Save the recurrent state of `sequence` at its `num_computed_tokens`, which must end a block."""
        block_hash = sequence.block_hashes[sequence.num_computed_tokens // self._block_size - 1]
        size = max(MIB, self._adapter.get_state_bytes(sequence.num_computed_tokens))
        self._snapshots.put(block_hash, copy.deepcopy(sequence.recurrent_state), size)

    def free_sequence(self, sequence: Sequence) -> None:
        """Release the blocks of `sequence`, last first, so that a prefix outlives its continuations."""
        for block_id in reversed(sequence.block_ids):
            self.block_pool.release_block(block_id)
        sequence.reset()

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix."""
        self.block_pool.reset_prefix_cache()
        self._snapshots.clear()

    def _restore_last_snapshot(self, sequence: Sequence, hit_block_ids: list[int]) -> None:
        """Truncate `hit_block_ids` at the last block that has a snapshot, and copy that into `sequence`."""
        while hit_block_ids:
            snapshot = self._snapshots.get(sequence.block_hashes[len(sequence.block_ids) + len(hit_block_ids) - 1])
            if snapshot is not None:
                sequence.recurrent_state = copy.deepcopy(snapshot)
                return
            hit_block_ids.pop()
