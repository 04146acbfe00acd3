"""Paged attention in plain torch, one sequence at a time, for devices that have neither Numba nor Triton kernels."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from counterlens.decoders.attention.metadata import AttentionBatch, AttentionOptions


def write_kv_cache(cache: Tensor, key: Tensor, value: Tensor, batch: AttentionBatch) -> None:
    """Store `key` and `value` in the slots of `cache` that `batch` assigns."""
    cache[:, :, batch.token_indices[0]] = torch.stack([key, value]).transpose(1, 2).to(cache.dtype)


def compute_attention(query: Tensor, cache: Tensor, batch: AttentionBatch, options: AttentionOptions) -> Tensor:
    """Return the output for `query` over the keys and values in `cache`."""
    indices, last_indices = batch.token_indices[2:]
    last_indices = last_indices if options.is_bidirectional else indices
    host_table_offsets, host_indices = batch.token_indices[1:3].tolist()
    outputs = []
    for start, end in pairwise(batch.query_starts.tolist()):
        key_indices = torch.arange(host_indices[end - 1] + 1, device=query.device)
        block_ids = batch.block_tables[host_table_offsets[start] + key_indices // batch.block_size]
        keys, values = cache[:, :, block_ids * batch.block_size + key_indices % batch.block_size]
        is_visible = key_indices <= last_indices[start:end, None]
        if options.window:
            is_visible &= key_indices > indices[start:end, None] - options.window
        queries = query[start:end].transpose(0, 1)
        outputs.append(_attend(queries, keys, values, is_visible, options).transpose(0, 1))
    return torch.cat(outputs).contiguous()


def _attend(queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, options: AttentionOptions) -> Tensor:
    if not options.softcap:
        inputs = queries[None], keys[None], values[None]
        return scaled_dot_product_attention(*inputs, is_visible, scale=options.scale, enable_gqa=True)[0]
    scores = queries.unflatten(0, (len(keys), -1)) @ keys[:, None].mT * options.scale
    scores = options.softcap * torch.tanh(scores.float() / options.softcap)
    probabilities = scores.masked_fill(~is_visible, -torch.inf).softmax(-1).to(values.dtype)
    return (probabilities @ values[:, None]).flatten(0, 1)
