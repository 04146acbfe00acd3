"""Paged attention for CUDA: FlashAttention's online softmax over a block table, for prefill and decode alike.

Unlike torch's `varlen_attn` it supports soft-capping and bidirectional image tokens, and unlike FlexAttention it
compiles in about a second. Every length is read from device memory, so a launch can be captured in a CUDA graph.
"""

# Triton reads the kernels' annotations, and allows only `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from counterlens.decoders.attention.metadata import AttentionBatch, AttentionOptions

_MIN_DOT_SIZE = 16
_MIN_NUM_PROGRAMS = 128  # about one for each multiprocessor; a smaller launch splits the keys among programs
_NUM_KEY_SPLITS = 8


def write_kv_cache(cache: Tensor, key: Tensor, value: Tensor, batch: AttentionBatch) -> None:
    """Store `key` and `value` in the slots of `cache` that `batch` assigns."""
    num_tokens, num_kv_heads, head_size = key.shape
    with torch.cuda.device_of(cache):
        _write_kv_cache_kernel[(num_tokens,)](
            cache,
            key,
            value,
            batch.token_indices,
            cache.shape[2],
            *key.stride(),
            *value.stride(),
            NUM_KV_HEADS=num_kv_heads,
            HEAD_SIZE=head_size,
            BLOCK=triton.next_power_of_2(num_kv_heads * head_size),
        )


def compute_attention(query: Tensor, cache: Tensor, batch: AttentionBatch, options: AttentionOptions) -> Tensor:
    """Return the output for `query` over the keys and values in `cache`."""
    num_tokens, num_heads, head_size = query.shape
    num_kv_heads = cache.shape[1]
    group_size = num_heads // num_kv_heads
    padded_group_size = triton.next_power_of_2(group_size)
    padded_head_size = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_size))
    # A tile of queries, keys or values takes at most 16 KiB of shared memory, if `_MIN_DOT_SIZE` allows.
    tile_rows = max(_MIN_DOT_SIZE, min(64, 16384 // (padded_head_size * query.element_size())))
    query_rows = max(padded_group_size, _MIN_DOT_SIZE if batch.max_query_length == 1 else tile_rows)
    query_blocks = batch.get_query_blocks(query_rows // padded_group_size)
    num_query_blocks = len(query_blocks) - 1
    is_split = batch.max_query_length == 1 and num_query_blocks * num_kv_heads < _MIN_NUM_PROGRAMS
    num_splits = _NUM_KEY_SPLITS if is_split else 1
    output = query.new_empty(query.shape)
    split_outputs = split_log_sums = output
    if is_split:
        split_outputs = query.new_empty((num_tokens, num_heads, num_splits, head_size), dtype=torch.float32)
        split_log_sums = query.new_empty((num_tokens, num_heads, num_splits), dtype=torch.float32)
    with torch.cuda.device_of(cache):
        _attention_kernel[(num_query_blocks, num_kv_heads, num_splits)](
            split_outputs,
            split_log_sums,
            query,
            cache,
            batch.token_indices,
            batch.block_tables,
            query_blocks,
            num_tokens,
            cache.shape[2],
            *query.stride(),
            options.scale,
            WINDOW=options.window,
            SOFTCAP=options.softcap,
            LAST_INDEX_ROW=3 if options.is_bidirectional else 2,
            BLOCK_SIZE=batch.block_size,
            NUM_KV_HEADS=num_kv_heads,
            GROUP_SIZE=group_size,
            PADDED_GROUP_SIZE=padded_group_size,
            HEAD_SIZE=head_size,
            PADDED_HEAD_SIZE=padded_head_size,
            QUERY_ROWS=query_rows,
            KEY_ROWS=tile_rows,
            NUM_SPLITS=num_splits,
            num_stages=2,
        )
        if is_split:
            _merge_splits_kernel[(num_tokens * num_heads,)](
                output, split_outputs, split_log_sums, head_size, padded_head_size, num_splits
            )
    return output


@triton.jit
def _write_kv_cache_kernel(
    cache,
    key,
    value,
    slots,
    num_slots,
    key_token_stride,
    key_head_stride,
    key_channel_stride,
    value_token_stride,
    value_head_stride,
    value_channel_stride,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.arange(0, BLOCK) // HEAD_SIZE).to(tl.int64)
    channels = tl.arange(0, BLOCK) % HEAD_SIZE
    mask = heads < NUM_KV_HEADS
    slot = tl.load(slots + token)
    keys = tl.load(key + token * key_token_stride + heads * key_head_stride + channels * key_channel_stride, mask)
    tl.store(cache + (heads * num_slots + slot) * HEAD_SIZE + channels, keys, mask)
    value_offsets = token * value_token_stride + heads * value_head_stride + channels * value_channel_stride
    values = tl.load(value + value_offsets, mask)
    tl.store(cache + ((NUM_KV_HEADS + heads) * num_slots + slot) * HEAD_SIZE + channels, values, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _attention_kernel(
    output,
    log_sums,
    query,
    cache,
    token_indices,
    block_tables,
    query_blocks,
    num_tokens,
    num_slots,
    query_token_stride,
    query_head_stride,
    query_channel_stride,
    scale,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    LAST_INDEX_ROW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    QUERY_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
):
    """Attend with one query block's heads that share a KV head, over one split of their keys."""
    start = tl.load(query_blocks + tl.program_id(0))
    end = tl.load(query_blocks + tl.program_id(0) + 1)
    kv_head = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    rows = tl.arange(0, QUERY_ROWS)
    tokens = start + rows // PADDED_GROUP_SIZE
    heads = kv_head * GROUP_SIZE + rows % PADDED_GROUP_SIZE
    is_query = (tokens < end) & (rows % PADDED_GROUP_SIZE < GROUP_SIZE)
    channels = tl.arange(0, PADDED_HEAD_SIZE)
    is_channel = channels < HEAD_SIZE
    query_mask = is_query[:, None] & is_channel[None, :]
    query_offsets = tokens * query_token_stride + heads * query_head_stride
    queries = tl.load(query + query_offsets[:, None] + channels[None, :] * query_channel_stride, query_mask, other=0.0)

    block_table = block_tables + tl.load(token_indices + num_tokens + start)
    indices = tl.load(token_indices + 2 * num_tokens + tokens, is_query, other=0).to(tl.int32)
    last_indices = tl.load(token_indices + LAST_INDEX_ROW * num_tokens + tokens, is_query, other=0).to(tl.int32)
    key_end = tl.max(last_indices) + 1
    key_start = 0
    if WINDOW > 0:
        key_start = tl.maximum(tl.load(token_indices + 2 * num_tokens + start).to(tl.int32) + 1 - WINDOW, 0)
        key_start = key_start // KEY_ROWS * KEY_ROWS
    key_cache = cache + kv_head * num_slots * HEAD_SIZE
    value_cache = cache + (NUM_KV_HEADS + kv_head) * num_slots * HEAD_SIZE

    max_scores = tl.full([QUERY_ROWS], -1e30, tl.float32)  # finite, so that a fully masked tile gives no NaN
    sums = tl.zeros([QUERY_ROWS], tl.float32)
    accumulator = tl.zeros([QUERY_ROWS, PADDED_HEAD_SIZE], tl.float32)
    for tile_start in range(key_start + split * KEY_ROWS, key_end, NUM_SPLITS * KEY_ROWS):
        key_indices = tile_start + tl.arange(0, KEY_ROWS)
        is_key = key_indices < key_end
        block_ids = tl.load(block_table + key_indices // BLOCK_SIZE, is_key, other=0).to(tl.int64)
        offsets = (block_ids * BLOCK_SIZE + key_indices % BLOCK_SIZE)[:, None] * HEAD_SIZE + channels[None, :]
        key_mask = is_key[:, None] & is_channel[None, :]
        keys = tl.load(key_cache + offsets, key_mask, other=0.0)
        values = tl.load(value_cache + offsets, key_mask, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        is_visible = key_indices[None, :] <= last_indices[:, None]
        if WINDOW > 0:
            is_visible = is_visible & (key_indices[None, :] > indices[:, None] - WINDOW)
        scores = tl.where(is_visible, scores, -float("inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_scores[:, None])
        decay = tl.exp(max_scores - new_max_scores)
        sums = sums * decay + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * decay[:, None], input_precision="ieee")
        max_scores = new_max_scores

    sums = tl.where(sums == 0, 1.0, sums)  # a split with no visible key; its maximum gives it no weight
    output_rows = (tokens * NUM_KV_HEADS * GROUP_SIZE + heads) * NUM_SPLITS + split
    tl.store(output + output_rows[:, None] * HEAD_SIZE + channels[None, :], accumulator / sums[:, None], query_mask)
    if NUM_SPLITS > 1:
        tl.store(log_sums + output_rows, max_scores + tl.log(sums), is_query)


@triton.jit
def _merge_splits_kernel(
    output, split_outputs, log_sums, HEAD_SIZE: tl.constexpr, PADDED_HEAD_SIZE: tl.constexpr, NUM_SPLITS: tl.constexpr
):
    row = tl.program_id(0)
    splits = row * NUM_SPLITS + tl.arange(0, NUM_SPLITS)
    channels = tl.arange(0, PADDED_HEAD_SIZE)
    is_channel = channels < HEAD_SIZE
    split_log_sums = tl.load(log_sums + splits)
    weights = tl.exp(split_log_sums - tl.max(split_log_sums))
    values = tl.load(split_outputs + splits[:, None] * HEAD_SIZE + channels[None, :], is_channel[None, :], other=0.0)
    tl.store(output + row * HEAD_SIZE + channels, tl.sum(values * weights[:, None], 0) / tl.sum(weights), is_channel)
