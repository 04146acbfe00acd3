"""Temporary overrides of a library's process-wide settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class AttributeOverride:
    """Sets the attribute `name` of `target` to `value` for as long as any thread is inside `apply`."""

    def __init__(self, target: Any, name: str, value: Any) -> None:
        self.original_value = getattr(target, name)
        self._target = target
        self._name = name
        self._value = value
        self._user_count = 0
        self._lock = threading.Lock()

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Override the attribute. The last thread to leave restores it."""
        with self._lock:
            if self._user_count == 0:
                self.original_value = getattr(self._target, self._name)
                setattr(self._target, self._name, self._value)
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if self._user_count == 0:
                    setattr(self._target, self._name, self.original_value)
