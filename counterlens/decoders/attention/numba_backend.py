"""Paged attention for CPUs, in fp32.

Each query's sums run in one fixed order. Its output is therefore bitwise independent of the batch, the chunking and
the prefix cache. That matters because integer products can turn a difference in the last bit into another token.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from counterlens.decoders.attention.metadata import AttentionBatch, AttentionOptions
from counterlens.decoders.kernels.numba_ops import compile_operator, exponentiate_shifted

_QUERY_BLOCK_SIZE = 16
_KEY_CHUNK_ELEMENTS = 4096  # these stay in the L1 cache while a block's queries pass over them


def write_kv_cache(cache: Tensor, key: Tensor, value: Tensor, batch: AttentionBatch) -> None:
    """Store `key` and `value` in the slots of `cache` that `batch` assigns."""
    keys, values = cache.numpy()
    slots = batch.token_indices.numpy()[0]
    keys[:, slots] = key.numpy().swapaxes(0, 1)
    values[:, slots] = value.numpy().swapaxes(0, 1)


def compute_attention(query: Tensor, cache: Tensor, batch: AttentionBatch, options: AttentionOptions) -> Tensor:
    """Return the output for `query` over the keys and values in `cache`."""
    outputs = _compile_kernel(query.shape[-1])(
        np.ascontiguousarray(query.numpy()),
        cache.numpy(),
        batch.token_indices.numpy(),
        batch.block_tables.numpy(),
        batch.get_query_blocks(_QUERY_BLOCK_SIZE).numpy(),
        batch.block_size,
        float(options.scale),
        options.window,
        float(options.softcap),
        3 if options.is_bidirectional else 2,
    )
    return torch.from_numpy(outputs)


@cache
def _compile_kernel(head_size: int) -> Callable[..., np.ndarray]:
    """Return the kernel for a constant `head_size`, which lets a whole head stay in vector registers."""
    chunk_size = max(1, _KEY_CHUNK_ELEMENTS // head_size)

    def attend_query_blocks(
        query: np.ndarray,
        cache: np.ndarray,
        token_indices: np.ndarray,
        block_tables: np.ndarray,
        query_blocks: np.ndarray,
        block_size: int,
        scale: float,
        window: int,
        softcap: float,
        last_index_row: int,
    ) -> np.ndarray:
        num_kv_heads, num_blocks = cache.shape[1], len(query_blocks) - 1
        outputs = np.empty_like(query)
        for job in prange(num_kv_heads * num_blocks):
            kv_head, block = np.intp(job) // num_blocks, np.intp(job) % num_blocks
            start, end = query_blocks[block], query_blocks[block + 1]
            group_size = query.shape[1] // num_kv_heads
            slots, bounds = _locate_keys(token_indices, block_tables, start, end, block_size, window, last_index_row)
            keys, values = cache[0, kv_head], cache[1, kv_head]
            scores = np.empty(((end - start) * group_size, len(slots)), np.float32)
            totals = np.empty(len(scores), np.float32)
            for chunk in range(0, len(slots), chunk_size):
                for row in range(len(scores)):
                    token, head = row // group_size, kv_head * group_size + row % group_size
                    first, last = max(chunk, bounds[token, 0]), min(chunk + chunk_size, bounds[token, 1])
                    _score_keys(query[start + token, head], keys, slots, scores[row], first, last, head_size)
            for row in range(len(scores)):
                token, head = row // group_size, kv_head * group_size + row % group_size
                totals[row] = _scale_and_exponentiate(scores[row, bounds[token, 0] : bounds[token, 1]], scale, softcap)
                for i in range(head_size):
                    outputs[start + token, head, i] = 0
            for chunk in range(0, len(slots), chunk_size):
                for row in range(len(scores)):
                    token, head = row // group_size, kv_head * group_size + row % group_size
                    first, last = max(chunk, bounds[token, 0]), min(chunk + chunk_size, bounds[token, 1])
                    _add_values(outputs[start + token, head], values, slots, scores[row], first, last, head_size)
            for row in range(len(scores)):
                token, head = row // group_size, kv_head * group_size + row % group_size
                for i in range(head_size):
                    outputs[start + token, head, i] /= totals[row]
        return outputs

    attend_query_blocks.__qualname__ = f"attend_query_blocks_{head_size}"  # names its symbols and its cache file
    return compile_operator(parallel=True, fastmath=False)(attend_query_blocks)


@compile_operator()
def _locate_keys(
    token_indices: np.ndarray,
    block_tables: np.ndarray,
    start: int,
    end: int,
    block_size: int,
    window: int,
    last_index_row: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots that the tokens from `start` to `end` can see, and each token's range among those slots."""
    first_key = max(0, token_indices[2, start] + 1 - window) if window else 0
    bounds = np.zeros((end - start, 2), np.int64)
    for token in range(start, end):
        if window:
            bounds[token - start, 0] = max(0, token_indices[2, token] + 1 - window) - first_key
        bounds[token - start, 1] = token_indices[last_index_row, token] + 1 - first_key
    slots = np.empty(bounds[-1, 1], np.int64)
    table_index, offset = token_indices[1, start] + first_key // block_size, first_key % block_size
    for i in range(len(slots)):
        slots[i] = block_tables[table_index] * block_size + offset
        offset += 1
        if offset == block_size:
            table_index, offset = table_index + 1, 0
    return slots, bounds


@compile_operator()
def _scale_and_exponentiate(scores: np.ndarray, scale: float, softcap: float) -> float:
    for i in range(len(scores)):
        scores[i] *= np.float32(scale)
    if softcap:
        for i in range(len(scores)):
            scores[i] = softcap * np.tanh(scores[i] / softcap)
    return exponentiate_shifted(scores)


class _HeadLoop:
    """Generates LLVM IR for a loop over cached heads, each of which is a list of vectors."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.head, self._cache, self._slots, self._scores = (
            context.make_array(signature.args[index])(context, builder, arguments[index]).data for index in range(4)
        )
        self._first, self._last = arguments[4:6]
        self._head_size = signature.args[6].literal_value
        self.vector_type = ir.VectorType(ir.FloatType(), math.gcd(self._head_size, 16))
        function_type = ir.FunctionType(self.vector_type, [self.vector_type] * 3)
        name = f"llvm.fmuladd.v{self.vector_type.count}f32"
        self._multiply_add = cgutils.get_or_insert_function(builder.module, function_type, name)

    def generate_loop(self, generate_body: Callable[[list[Any], Any], None]) -> None:
        """Call `generate_body` with the vectors of a cached head and the pointer to its score."""
        builder = self.builder
        with cgutils.for_range_slice(builder, self._first, self._last, self._first.type(1)) as (index, _):
            slot = builder.load(builder.gep(self._slots, [index]))
            head = builder.gep(self._cache, [builder.mul(slot, slot.type(self._head_size))])
            generate_body(self.load_vectors(head), builder.gep(self._scores, [index]))

    def get_vector_pointers(self, head: Any) -> list[Any]:
        vectors = self.builder.bitcast(head, self.vector_type.as_pointer())
        num_vectors = self._head_size // self.vector_type.count
        return [self.builder.gep(vectors, [self._first.type(index)]) for index in range(num_vectors)]

    def load_vectors(self, head: Any) -> list[Any]:
        return [self.builder.load(pointer, align=4) for pointer in self.get_vector_pointers(head)]

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.builder.call(self._multiply_add, [left, right, addend])

    def select_lanes(self, vector: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


@intrinsic(prefer_literal=True)
def _score_keys(_: Any, query, keys, slots, scores, first, last, head_size):  # type: ignore[no-untyped-def]
    """Set scores[i] to `query` · keys[slots[i]], for i from `first` to before `last`."""

    def generate_code(*codegen_arguments: Any) -> None:
        loop = _HeadLoop(*codegen_arguments)
        builder = loop.builder
        query_vectors = loop.load_vectors(loop.head)

        def generate_body(key_vectors: list[Any], score_pointer: Any) -> None:
            total = loop.vector_type(None)
            for query_vector, key_vector in zip(query_vectors, key_vectors, strict=True):
                total = loop.multiply_add(query_vector, key_vector, total)
            while half := total.type.count // 2:
                total = builder.fadd(
                    loop.select_lanes(total, range(half)), loop.select_lanes(total, range(half, 2 * half))
                )
            builder.store(builder.extract_element(total, ir.IntType(32)(0)), score_pointer)

        loop.generate_loop(generate_body)

    return types.void(query, keys, slots, scores, types.intp, types.intp, head_size), generate_code


@intrinsic(prefer_literal=True)
def _add_values(_: Any, output, values, slots, weights, first, last, head_size):  # type: ignore[no-untyped-def]
    """Add weights[i] · values[slots[i]] to `output`, for i from `first` to before `last`, in that order."""

    def generate_code(*codegen_arguments: Any) -> None:
        loop = _HeadLoop(*codegen_arguments)
        builder = loop.builder
        accumulators = [cgutils.alloca_once_value(builder, vector) for vector in loop.load_vectors(loop.head)]

        def generate_body(value_vectors: list[Any], weight_pointer: Any) -> None:
            weight = builder.insert_element(loop.vector_type(None), builder.load(weight_pointer), ir.IntType(32)(0))
            weight = loop.select_lanes(weight, [0] * loop.vector_type.count)
            for value_vector, accumulator in zip(value_vectors, accumulators, strict=True):
                builder.store(loop.multiply_add(weight, value_vector, builder.load(accumulator)), accumulator)

        loop.generate_loop(generate_body)
        for accumulator, pointer in zip(accumulators, loop.get_vector_pointers(loop.head), strict=True):
            builder.store(builder.load(accumulator), pointer, align=4)

    return types.void(output, values, slots, weights, types.intp, types.intp, head_size), generate_code
