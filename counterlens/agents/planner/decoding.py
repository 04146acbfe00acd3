"""Constrained greedy decoding, which only produces well-formed programs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from math import prod
from typing import NamedTuple

import torch

from counterlens.agents.planner.encoder import EncodedBatch
from counterlens.agents.planner.network import TranslationModel
from counterlens.agents.planner.operations import (
    FIND,
    MAX_OPERATIONS,
    Operations,
    TypeStack,
    apply_operation,
    get_slots,
)
from counterlens.agents.planner.tokenization import Words, decode_copy_index

_TOP_K = 6  # candidates per slot; several may decode to the same parameter


class Translation(NamedTuple):
    """The decoded `operations` and `parameters` of one text, with the probability of each sequence."""

    operations: Operations
    parameters: tuple[str, ...]
    function_confidence: float
    parameter_confidence: float


@torch.no_grad()
def translate_batch(model: TranslationModel, source: EncodedBatch, texts: Sequence[Words]) -> list[Translation]:
    """Decode a program for each of `texts`. `source` is their shared embedding under `model`."""
    sequences, function_confidences = decode_functions(model, source)
    decoded_parameters = decode_parameters(model, source, texts, sequences)
    return [
        Translation(operations, parameters, function_confidence, parameter_confidence)
        for operations, function_confidence, (parameters, parameter_confidence) in zip(
            sequences, function_confidences, decoded_parameters, strict=True
        )
    ]


def decode_functions(model: TranslationModel, source: EncodedBatch) -> tuple[list[Operations], list[float]]:
    """Return the operations of each row of `source`, and their probability. Finished rows leave the batch."""
    table = model.operation_table
    batch_size = len(source.vectors)
    output_ids = torch.zeros(batch_size, MAX_OPERATIONS + 1, dtype=torch.long)
    cumulative_logprobs = torch.zeros(batch_size)
    stacks: dict[int, TypeStack] = dict.fromkeys(range(batch_size), ())
    # Most programs start with Find, and then one forward pass gives the first two steps.
    initial_logprobs = model.functions(source, torch.full((batch_size, 1), table.ids[FIND]))
    for step in range(MAX_OPERATIONS + 1):
        rows = torch.tensor(list(stacks))
        if step == 0 or (step == 1 and (output_ids[rows, 0] == table.ids[FIND]).all()):
            logprobs = initial_logprobs[rows, step]
        else:
            logprobs = model.functions(source.select_rows(rows), output_ids[rows, :step])[:, -1]
        has_objects = (output_ids == table.ids[FIND]).any(1).tolist()
        mask = torch.tensor(
            [table.get_mask(stack, MAX_OPERATIONS - step, has_objects[row]) for row, stack in stacks.items()]
        )
        best_logprobs, best_ids = logprobs.masked_fill(~mask, -torch.inf).max(-1)
        output_ids[rows, step] = best_ids
        cumulative_logprobs[rows] += best_logprobs
        stacks = {
            row: apply_operation(stack, table.operations[operation_id]) or ()
            for (row, stack), operation_id in zip(stacks.items(), best_ids.tolist(), strict=True)
            if operation_id
        }
        if not stacks:
            break
    sequences = [
        tuple(table.operations[operation_id] for operation_id in row if operation_id) for row in output_ids.tolist()
    ]
    return sequences, cumulative_logprobs.exp().tolist()


def decode_parameters(
    model: TranslationModel, source: EncodedBatch, texts: Sequence[Words], sequences: Sequence[Operations]
) -> list[tuple[tuple[str, ...], float]]:
    """Return the parameters of each of `texts` given its operations in `sequences`, and their probability."""
    probabilities = model.arguments(source, sequences).exp()
    top = probabilities.topk(min(_TOP_K, probabilities.shape[1]))
    slot_candidates = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    results = []
    for words, operations in zip(texts, sequences, strict=True):
        slots = get_slots(operations)
        selected = [_select_parameter(model, words, *candidates) for candidates in islice(slot_candidates, len(slots))]
        parameters = tuple(parameter for parameter, _ in selected)
        # A label is only a hint to the reader, and several spans serve equally well.
        confidence = prod(
            probability for slot, (_, probability) in zip(slots, selected, strict=True) if slot != "label"
        )
        results.append((parameters, confidence))
    return results


def _select_parameter(
    model: TranslationModel, words: Words, output_indices: list[int], probabilities: list[float]
) -> tuple[str, float]:
    """Return the most probable parameter, summing over the `output_indices` that decode to the same text."""
    phrases = model.config.phrases
    totals: dict[str, float] = defaultdict(float)
    for index, probability in zip(output_indices, probabilities, strict=True):
        if not probability:
            continue
        parameter = phrases[index][1] if index < len(phrases) else decode_copy_index(index - len(phrases), words)
        totals[parameter] += probability
    return max(totals.items(), key=lambda item: item[1])
