"""Loads a shared model on first use, without blocking the compute thread."""

import threading
from collections.abc import Callable

from counterlens.runtime.compute_thread import acquire_pausable, is_compute_thread
from counterlens.runtime.executors import run_on_temporary_thread


class LazyModel[Model]:
    """A callable that returns the result of `load`, which runs once. A failed load is retried at the next call."""

    def __init__(self, load: Callable[[], Model]) -> None:
        self._load = load
        self._model: Model | None = None
        self._lock = threading.Lock()

    def __call__(self) -> Model:
        with acquire_pausable(self._lock):
            if self._model is None:
                self._model = self._load() if is_compute_thread() else run_on_temporary_thread(self._load)
            return self._model
