"""Integer matrix products for CPUs that have AVX2 but no VNNI, at twice the throughput of fp32.

`vpmaddubsw`, the 8-bit product, saturates, and needs a second instruction to widen its sums. `vpmaddwd` multiplies
16-bit integers at the same overall rate, and cannot saturate. So inputs are int16, and weights are int16 or int8.

An int16 row is scaled so that its Euclidean norm is 32767. By the Cauchy-Schwarz inequality no int32 sum can then
overflow. Sums are exact and every row has its own scale, so a row's result does not depend on the other rows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from counterlens.decoders.kernels.numba_ops import apply_hadamard_transform, compile_operator, exponentiate_shifted

PANEL_WIDTH = 16  # output columns that are packed together
_TILE_ROWS = 6  # 6 rows of 2 accumulators, and 4 operands, fill the 16 vector registers
_LANES = 8
_INT16_NORM = np.float32(32767)
_INPUT_BLOCK_BYTES = 192 * 1024  # inputs that stay in the L2 cache while all panels pass over them
_PREFETCH_BYTES = 4096
_QUERY_BLOCK_ROWS = 8 * _TILE_ROWS


def is_avx2_target() -> bool:
    """Return whether Numba generates code for a CPU with AVX2."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+avx2" in features.split(",")


@intrinsic
def _multiply_tile(_: Any, inputs, input_scales, panels, weight_scales, bias, outputs, row, panel, row_count):  # type: ignore[no-untyped-def]
    """Compute the outputs of `row_count` rows from `row` on, for the columns of `panel`. Arrays are C-contiguous."""
    arguments = inputs, input_scales, panels, weight_scales, bias, outputs, types.intp, types.intp, types.intp
    return types.void(*arguments), _generate_tile_switch


def _generate_tile_switch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Emit one unrolled tile for each possible `row_count`."""
    arrays = [context.make_array(signature.args[index])(context, builder, arguments[index]) for index in range(6)]
    row, panel, row_count = arguments[6:]
    for constant_count in range(1, _TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", row_count, row_count.type(constant_count))):
            rows = [builder.add(row, row.type(offset)) for offset in range(constant_count)]
            _generate_tile(builder, arrays, ir.IntType(signature.args[2].dtype.bitwidth), rows, panel)


def _generate_tile(builder: Any, arrays: list[Any], weight_type: Any, rows: list[Any], panel: Any) -> None:
    inputs, input_scales, panels, weight_scales, bias, outputs = arrays
    index_type, int32, float32 = panel.type, ir.IntType(32), ir.FloatType()
    sum_vector, pair_vector = ir.VectorType(int32, _LANES), ir.VectorType(ir.IntType(16), 2 * _LANES)
    float_vector = ir.VectorType(float32, _LANES)
    byte_pointer = ir.IntType(8).as_pointer()

    def declare_function(name: str, return_type: Any, *parameter_types: Any) -> Any:
        return cgutils.get_or_insert_function(builder.module, ir.FunctionType(return_type, parameter_types), name)

    def get_row_pointer(array: Any, row: Any) -> Any:
        return builder.gep(array.data, [builder.mul(row, builder.extract_value(array.shape, 1))])

    def load_value(pointer: Any, offset: Any, value_type: Any) -> Any:
        return builder.load(builder.bitcast(builder.gep(pointer, [offset]), value_type.as_pointer()), align=1)

    def broadcast_scalar(scalar: Any) -> Any:
        vector = builder.insert_element(ir.VectorType(scalar.type, _LANES)(None), scalar, int32(0))
        return builder.shuffle_vector(vector, vector, sum_vector(None))

    multiply_add_pairs = declare_function("llvm.x86.avx2.pmadd.wd", sum_vector, pair_vector, pair_vector)
    prefetch = declare_function("llvm.prefetch.p0", ir.VoidType(), byte_pointer, int32, int32, int32)
    vector_indices = range(PANEL_WIDTH // _LANES)
    accumulators = [[cgutils.alloca_once_value(builder, sum_vector(None)) for _ in vector_indices] for _ in rows]
    input_pointers = [get_row_pointer(inputs, row) for row in rows]
    panel_pointer = get_row_pointer(panels, panel)

    depth = builder.extract_value(inputs.shape, 1)
    with cgutils.for_range_slice(builder, index_type(0), depth, index_type(2)) as (k, _):
        weight_pointer = builder.gep(panel_pointer, [builder.mul(k, index_type(PANEL_WIDTH))])
        next_bytes = builder.gep(builder.bitcast(weight_pointer, byte_pointer), [index_type(_PREFETCH_BYTES)])
        builder.call(prefetch, [next_bytes, int32(0), int32(3), int32(1)])
        weights = []
        for index in vector_indices:
            pairs = load_value(weight_pointer, index_type(2 * _LANES * index), ir.VectorType(weight_type, 2 * _LANES))
            weights.append(builder.sext(pairs, pair_vector))
        for input_pointer, row_accumulators in zip(input_pointers, accumulators, strict=True):
            input_pair = builder.bitcast(broadcast_scalar(load_value(input_pointer, k, int32)), pair_vector)
            for weight, accumulator in zip(weights, row_accumulators, strict=True):
                products = builder.call(multiply_add_pairs, [input_pair, weight])
                builder.store(builder.add(builder.load(accumulator), products), accumulator)

    for row, row_accumulators in zip(rows, accumulators, strict=True):
        input_scale = broadcast_scalar(load_value(input_scales.data, row, float32))
        for index, accumulator in enumerate(row_accumulators):
            column = builder.add(builder.mul(panel, index_type(PANEL_WIDTH)), index_type(_LANES * index))
            scale = builder.fmul(input_scale, load_value(weight_scales.data, column, float_vector))
            values = builder.fmul(builder.sitofp(builder.load(accumulator), float_vector), scale)
            values = builder.fadd(values, load_value(bias.data, column, float_vector))
            destination = builder.gep(get_row_pointer(outputs, row), [column])
            builder.store(values, builder.bitcast(destination, float_vector.as_pointer()), align=1)


@compile_operator(fastmath=False)
def _multiply_panel(
    inputs: np.ndarray,
    input_scales: np.ndarray,
    panels: np.ndarray,
    weight_scales: np.ndarray,
    bias: np.ndarray,
    outputs: np.ndarray,
    start_row: int,
    end_row: int,
    panel: int,
) -> None:
    for row in range(start_row, end_row, _TILE_ROWS):
        row_count = min(_TILE_ROWS, end_row - row)
        _multiply_tile(inputs, input_scales, panels, weight_scales, bias, outputs, row, panel, row_count)


@compile_operator()
def _quantize_int16(row: np.ndarray, quantized: np.ndarray) -> float:
    """Write `row` to `quantized` and return its scale, which is not finite if `row` is not."""
    sum_of_squares = np.float32(1e-30)
    for i in range(len(row)):
        sum_of_squares += row[i] * row[i]
    scale = np.sqrt(sum_of_squares) / _INT16_NORM
    inverse_scale = np.float32(1) / scale
    for i in range(len(row)):
        quantized[i] = np.int32(np.rint(row[i] * inverse_scale))
    return scale


@compile_operator()
def pack_int16(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the panels and scales of a strided `weight`, a panel being [input pairs, `PANEL_WIDTH`, 2]."""
    num_panels = -(-len(weight) // PANEL_WIDTH)
    num_pairs = -(-weight.shape[1] // 2)
    panels = np.zeros((num_panels, num_pairs, PANEL_WIDTH), np.int32)
    scales = np.zeros(num_panels * PANEL_WIDTH, np.float32)
    row = np.empty(weight.shape[1], np.float32)
    quantized = np.zeros(2 * num_pairs, np.int16)
    pairs = quantized.view(np.int32)
    for column in range(len(weight)):
        for i in range(len(row)):
            row[i] = weight[column, i]
        scales[column] = _quantize_int16(row, quantized)
        for pair in range(num_pairs):
            panels[column // PANEL_WIDTH, pair, column % PANEL_WIDTH] = pairs[pair]
    return panels.reshape(num_panels, -1).view(np.int16), scales


@compile_operator(parallel=True)
def multiply_packed(
    rows: np.ndarray, channel_scales: np.ndarray, panels: np.ndarray, weight_scales: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Return `rows` times the packed weight, plus `bias`, with the columns padded to a multiple of `PANEL_WIDTH`.

    Unless `channel_scales` is empty, each row is first scaled by it and rotated, as in `quantize_rows`.
    """
    num_rows, depth = rows.shape
    inputs = np.empty((num_rows, depth + depth % 2), np.int16)  # an odd depth's last weight is zero
    input_scales = np.empty(num_rows, np.float32)
    for r in prange(num_rows):
        if len(channel_scales):
            row = np.empty(depth, np.float32)
            for i in range(depth):
                row[i] = rows[r, i] * channel_scales[i]
            gain = apply_hadamard_transform(row)
            input_scales[r] = _quantize_int16(row, inputs[r]) / gain
        else:
            input_scales[r] = _quantize_int16(rows[r], inputs[r])
    outputs = np.empty((num_rows, len(weight_scales)), np.float32)
    block_rows = max(4, _INPUT_BLOCK_BYTES // (2 * depth * _TILE_ROWS)) * _TILE_ROWS
    num_blocks = -(-num_rows // block_rows)
    for start_row in range(0, num_blocks * block_rows, block_rows):
        end_row = min(start_row + block_rows, num_rows)
        for panel in prange(len(panels)):
            _multiply_panel(
                inputs, input_scales, panels, weight_scales, bias, outputs, start_row, end_row, np.intp(panel)
            )
    return outputs


@compile_operator()
def _attend_one_head(query: np.ndarray, key: np.ndarray, value: np.ndarray, scale: float, output: np.ndarray) -> None:
    num_keys, head_size = key.shape
    key_panels, key_scales = pack_int16(key)
    value_panels, value_scales = pack_int16(value.T)
    zero_bias = np.zeros(max(len(key_scales), len(value_scales)), np.float32)
    row = np.empty(head_size, np.float32)
    queries = np.zeros((_QUERY_BLOCK_ROWS, head_size + head_size % 2), np.int16)
    probabilities = np.zeros((_QUERY_BLOCK_ROWS, num_keys + num_keys % 2), np.int16)
    row_scales = np.empty(_QUERY_BLOCK_ROWS, np.float32)
    scores = np.empty((_QUERY_BLOCK_ROWS, len(key_scales)), np.float32)
    outputs = np.empty((_QUERY_BLOCK_ROWS, len(value_scales)), np.float32)
    for start in range(0, len(query), _QUERY_BLOCK_ROWS):
        num_rows = min(_QUERY_BLOCK_ROWS, len(query) - start)
        for r in range(num_rows):
            for i in range(head_size):
                row[i] = query[start + r, i]
            row_scales[r] = _quantize_int16(row, queries[r]) * scale
        for panel in range(len(key_panels)):
            _multiply_panel(queries, row_scales, key_panels, key_scales, zero_bias, scores, 0, num_rows, panel)
        for r in range(num_rows):
            total = exponentiate_shifted(scores[r, :num_keys])
            row_scales[r] = _quantize_int16(scores[r, :num_keys], probabilities[r]) / total
        for panel in range(len(value_panels)):
            _multiply_panel(
                probabilities, row_scales, value_panels, value_scales, zero_bias, outputs, 0, num_rows, panel
            )
        for r in range(num_rows):
            for i in range(output.shape[1]):
                output[start + r, i] = outputs[r, i]


@compile_operator(parallel=True)
def compute_int16_attention(query: np.ndarray, key: np.ndarray, value: np.ndarray, scale: float) -> np.ndarray:
    """Return unmasked attention, [batch, tokens, heads, head_size], of inputs [batch, heads, tokens, head_size]."""
    batch_size, num_heads, num_queries, _ = query.shape
    outputs = np.empty((batch_size, num_queries, num_heads, value.shape[3]), np.float32)
    for job in prange(batch_size * num_heads):
        b, head = job // num_heads, job % num_heads
        _attend_one_head(query[b, head], key[b, head], value[b, head], scale, outputs[b, :, head])
    return outputs
