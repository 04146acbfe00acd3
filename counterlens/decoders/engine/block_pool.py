"""The KV cache's blocks, with reference counts and a map from prefix hashes."""

from collections import OrderedDict

NULL_BLOCK_ID = 0  # never allocated; the padding tokens of a CUDA graph write to it


class BlockPool:
    """Allocates the block ids 1 to `num_blocks`.

    A cached block whose reference count is zero is idle: it keeps its content until it is evicted, least recently
    used first. A block that was never used is preferred to an eviction while at most `max_num_idle_blocks` are idle.
    """

    def __init__(self, num_blocks: int, max_num_idle_blocks: int | None = None) -> None:
        self.num_blocks = num_blocks
        self._max_num_idle_blocks = num_blocks if max_num_idle_blocks is None else max_num_idle_blocks
        self._ref_counts = [0]  # by block id; it grows as blocks are first used
        self._num_referenced_blocks = 0
        self._empty_block_ids: list[int] = []
        self._idle_block_ids: OrderedDict[int, None] = OrderedDict()
        self._block_id_by_hash: dict[bytes, int] = {}
        self._hash_by_block_id: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        """The number of blocks that `allocate_block` can return, including the idle ones."""
        return self.num_blocks - self._num_referenced_blocks

    def allocate_block(self) -> int:
        """Return the id of a block with a reference count of one. `num_free_blocks` must be positive."""
        has_unused_block = len(self._ref_counts) <= self.num_blocks
        if self._empty_block_ids:
            block_id = self._empty_block_ids.pop()
        elif has_unused_block and len(self._idle_block_ids) <= self._max_num_idle_blocks:
            block_id = len(self._ref_counts)
            self._ref_counts.append(0)
        else:
            block_id, _ = self._idle_block_ids.popitem(last=False)
            del self._block_id_by_hash[self._hash_by_block_id.pop(block_id)]
        self.acquire_block(block_id)
        return block_id

    def acquire_block(self, block_id: int) -> None:
        """Add a reference to `block_id`."""
        if self._ref_counts[block_id] == 0:
            self._idle_block_ids.pop(block_id, None)
            self._num_referenced_blocks += 1
        self._ref_counts[block_id] += 1

    def release_block(self, block_id: int) -> None:
        """Remove a reference to `block_id`."""
        self._ref_counts[block_id] -= 1
        if self._ref_counts[block_id] > 0:
            return
        self._num_referenced_blocks -= 1
        if block_id in self._hash_by_block_id:
            self._idle_block_ids[block_id] = None
        else:
            self._empty_block_ids.append(block_id)

    def get_cached_block(self, block_hash: bytes) -> int | None:
        """Return the id of the block that holds `block_hash`, without adding a reference, or None."""
        return self._block_id_by_hash.get(block_hash)

    def cache_block(self, block_id: int, block_hash: bytes) -> None:
        """Record that `block_id` holds `block_hash`, unless another block already does."""
        if block_hash not in self._block_id_by_hash:
            self._block_id_by_hash[block_hash] = block_id
            self._hash_by_block_id[block_id] = block_hash

    def reset_prefix_cache(self) -> None:
        """Forget every hash. Referenced blocks keep their content."""
        self._empty_block_ids.extend(self._idle_block_ids)
        self._idle_block_ids.clear()
        self._block_id_by_hash.clear()
        self._hash_by_block_id.clear()
