"""Thread pools that are safe to create at import and to inherit through `fork`."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any


class ProcessLocalExecutor(Executor):
    """A pool of `max_workers` threads named `thread_name`, which each process starts at its first submission.

    A plain `ThreadPoolExecutor` that a child inherits through `fork` has no threads, so its futures never complete.
    """

    def __init__(self, max_workers: int, thread_name: str) -> None:
        self._max_workers = max_workers
        self._thread_name = thread_name
        self._pools_by_pid: dict[int, ThreadPoolExecutor] = {}
        self._thread_state = threading.local()

    @property
    def is_worker_thread(self) -> bool:
        """Whether the calling thread belongs to this pool."""
        return hasattr(self._thread_state, "is_worker")

    @property
    def was_started_before_fork(self) -> bool:
        """Whether an ancestor of this process used the pool before it forked."""
        return bool(self._pools_by_pid.keys() - {os.getpid()})

    def submit[Result](self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        """Queue `function` with `args` and `kwargs`, and return its future."""
        pid = os.getpid()
        if pid not in self._pools_by_pid:
            pool = ThreadPoolExecutor(self._max_workers, self._thread_name, initializer=self._mark_worker)
            self._pools_by_pid.setdefault(pid, pool)
        return self._pools_by_pid[pid].submit(function, *args, **kwargs)

    def _mark_worker(self) -> None:
        self._thread_state.is_worker = True


def run_on_temporary_thread[Result](function: Callable[[], Result]) -> Result:
    """Run `function`, such as a model load, on a thread that then exits, and return its result.

    The OpenMP workers that torch starts for a thread exit with it, so they never compete with the compute thread's.
    """
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # As a daemon thread, a download does not delay the exit after Ctrl-C.
    threading.Thread(target=run_function, name="counterlens-loader", daemon=True).start()
    return future.result()
