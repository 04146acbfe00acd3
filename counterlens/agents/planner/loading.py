"""Resolves the `planner` setting to a `Planner`."""

from collections.abc import Callable
from pathlib import Path

from counterlens.agents.planner.base import Planner
from counterlens.agents.planner.nearest import NearestPlanner
from counterlens.agents.trained_planner import TrainedPlanner
from counterlens.retrieval.store import PairStore

NEAREST_PLANNER_NAME = "nearest"


def load_planner(name: str | None, get_store: Callable[[], PairStore]) -> Planner:
    """Load a planner.

    Args:
        name: None for the bundled weights, "nearest", or the directory of a trained planner.
        get_store: Returns the pair store. Only the nearest-neighbor planner calls it.
    """
    if name == NEAREST_PLANNER_NAME:
        return NearestPlanner(get_store())
    return TrainedPlanner.load(Path(name).expanduser()) if name else TrainedPlanner.load()
