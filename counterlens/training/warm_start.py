"""Initializes a model from a trained planner whose tables of operations and phrases may be smaller."""

from collections.abc import Hashable, Sequence

import torch

from counterlens.agents.planner.network import PlannerConfig, TranslationModel

# The tensors that have one row per entry of a table, with the `PlannerConfig` attribute that holds the table.
_ROW_TABLES = {
    "functions.operations": "operations",
    "functions.head.weight": "operations",
    "functions.head.bias": "operations",
    "arguments.queries": "queries",
    "arguments.phrases.weight": "phrases",
    "arguments.phrases.bias": "phrases",
}


def extend_config(initial_config: PlannerConfig, new_config: PlannerConfig) -> PlannerConfig:
    """Return the architecture of `initial_config`, with the operations, phrases and words of both configs."""
    tables = {
        name: tuple(dict.fromkeys([*getattr(new_config, name), *getattr(initial_config, name)]))
        for name in ("operations", "phrases", "words")
    }
    return initial_config.model_copy(update=tables)


@torch.no_grad()
def copy_weights(source: TranslationModel, target: TranslationModel) -> None:
    """Copy the weights of `source` into `target`. The rows of entries that only `target` has keep their values."""
    target_tensors = target.state_dict()
    for name, tensor in source.state_dict().items():
        if table := _ROW_TABLES.get(name):
            rows = _find_rows(getattr(source.config, table), getattr(target.config, table))
            target_tensors[name][rows] = tensor
        else:
            target_tensors[name].copy_(tensor)


def _find_rows(entries: Sequence[Hashable], table: Sequence[Hashable]) -> list[int]:
    row_indices = {entry: index for index, entry in enumerate(table)}
    return [row_indices[entry] for entry in entries]
