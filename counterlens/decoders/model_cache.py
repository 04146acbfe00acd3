"""A process-wide cache that shares loaded models without keeping unused ones in memory."""

import logging
import threading
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from cachetools import TTLCache

logger = logging.getLogger(__name__)


class ModelCache[Model]:
    """Returns the same model for a key for as long as any caller references it.

    The most recently requested models are also kept alive for a limited time, so that a program that builds one
    graph after another does not reload the model for each.

    Args:
        max_idle_models: The number of models that are kept alive.
        keep_alive_seconds: How long a model is kept alive after it was last requested.
    """

    def __init__(self, max_idle_models: int = 2, keep_alive_seconds: float = 300) -> None:
        self._models: WeakValueDictionary[Hashable, Model] = WeakValueDictionary()
        self._kept_alive: TTLCache[Hashable, Model] = TTLCache(max_idle_models, keep_alive_seconds)
        self._load_locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._expiry_timer: threading.Timer | None = None

    def get_or_load(self, key: Hashable, load_model: Callable[[], Model]) -> Model:
        """Return the model for `key`. On a miss, call `load_model`, which blocks only callers with the same `key`."""
        with self._lock:
            load_lock = self._load_locks.setdefault(key, threading.Lock())
        with load_lock:
            model = self._models.get(key)
            if model is None:
                logger.info("Loading model %s", key)
                model = load_model()
            else:
                logger.debug("Model cache hit for %s", key)
            with self._lock:
                self._models[key] = model
                self._kept_alive[key] = model
                self._restart_expiry_timer()
        return model

    def release(self, model: Model) -> None:
        """Stop keeping `model` alive, so that it is freed with its last reference."""
        with self._lock:
            for key, cached_model in list(self._kept_alive.items()):
                if cached_model is model:
                    self._kept_alive.pop(key, None)

    def _restart_expiry_timer(self) -> None:
        if self._expiry_timer is not None:
            self._expiry_timer.cancel()
        self._expiry_timer = threading.Timer(self._kept_alive.ttl, self._release_all)
        self._expiry_timer.daemon = True
        self._expiry_timer.start()

    def _release_all(self) -> None:
        with self._lock:
            self._kept_alive.clear()
