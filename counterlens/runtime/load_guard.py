"""Makes `from_pretrained` safe beside other loads and beside inference.

After its download, transformers constructs a model with torch's default dtype changed and weight tying disabled, both
process-wide. It starts that phase by entering `local_torch_dtype`, which this module intercepts. From there to its
end a load excludes other loads, and the compute thread pauses for as long as the default dtype differs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import modeling_utils
from transformers.utils import logging as transformers_logging

from counterlens.runtime.compute_thread import acquire_pausable, pause_compute_thread
from counterlens.runtime.overrides import AttributeOverride


@dataclass
class _LoadState:
    exit_stack: ExitStack
    holds_construction_lock: bool = False
    has_paused_compute: bool = False


_current_load: ContextVar[_LoadState | None] = ContextVar("current_load", default=None)
_construction_lock = threading.Lock()


@contextmanager
def guard_model_load() -> Iterator[None]:
    """Guard a call of `from_pretrained` in this thread, and hide its "Loading weights" progress bar."""
    with _dtype_hook.apply(), _progress_bar_hook.apply(), ExitStack() as exit_stack:
        token = _current_load.set(_LoadState(exit_stack))
        exit_stack.callback(_current_load.reset, token)
        yield


@contextmanager
def _set_default_dtype(dtype: torch.dtype, *args: Any, **kwargs: Any) -> Iterator[None]:
    load = _current_load.get()
    with ExitStack() as exit_stack:
        if load and not load.holds_construction_lock:
            load.exit_stack.enter_context(acquire_pausable(_construction_lock))
            load.holds_construction_lock = True
        if load and not load.has_paused_compute and dtype != torch.get_default_dtype():
            exit_stack.enter_context(pause_compute_thread())
            load.has_paused_compute = True  # submodels enter this function again
            exit_stack.callback(setattr, load, "has_paused_compute", False)
        with _dtype_hook.original_value(dtype, *args, **kwargs):
            yield


def _create_progress_bar(create_bar: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return create_bar(*args, **kwargs | {"disable": True}) if _current_load.get() else create_bar(*args, **kwargs)


_dtype_hook = AttributeOverride(modeling_utils, "local_torch_dtype", _set_default_dtype)
_progress_bar_hook = AttributeOverride(transformers_logging, "_tqdm_hook", _create_progress_bar)
