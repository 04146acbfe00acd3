"""The single thread that runs torch.

Each thread that calls torch starts its own OpenMP worker pool. With more workers than cores they sleep between
operations, and waking them costs more than a small matrix product. So every model runs on this thread, which starts
at the first submission.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from counterlens.errors import SetupError
from counterlens.runtime.executors import ProcessLocalExecutor

_executor = ProcessLocalExecutor(1, "counterlens-compute")
_pause_requests: deque[tuple[threading.Event, threading.Event]] = deque()  # (paused, resumed)


def is_compute_thread() -> bool:
    """Return whether the caller runs on the compute thread."""
    return _executor.is_worker_thread


def check_not_forked() -> None:
    """Raise `SetupError` in a process that was forked after a model ran. OpenMP and CUDA do not survive `fork`."""
    if _executor.was_started_before_fork:
        raise SetupError(
            "this process was forked after a model was loaded, and its threads did not survive; ask the first "
            "question after the fork (in gunicorn's post_fork or Celery's worker_process_init), or use spawn"
        )


def submit_to_compute_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Queue `function` on the compute thread, and return its future."""
    check_not_forked()
    return _executor.submit(function)


def run_on_compute_thread[Result](function: Callable[[], Result]) -> Result:
    """Run `function` on the compute thread, and return its result."""
    return function() if is_compute_thread() else submit_to_compute_thread(function).result()


@contextmanager
def pause_compute_thread() -> Iterator[None]:
    """Keep the compute thread idle while the caller changes process-wide torch state. It is not reentrant."""
    if is_compute_thread():
        yield
        return
    paused = threading.Event()
    resumed = threading.Event()
    _pause_requests.append((paused, resumed))
    try:
        submit_to_compute_thread(_serve_pause_requests)
        paused.wait()
        yield
    finally:
        resumed.set()


@contextmanager
def acquire_pausable(lock: threading.Lock) -> Iterator[None]:
    """Hold `lock`. While the compute thread waits for it, its holder can still call `pause_compute_thread`."""
    while not lock.acquire(timeout=0.05):
        if is_compute_thread():
            _serve_pause_requests()
    try:
        yield
    finally:
        lock.release()


def _serve_pause_requests() -> None:
    while _pause_requests:
        paused, resumed = _pause_requests.popleft()
        paused.set()
        resumed.wait()


class DynamicBatcher[Item, Result]:
    """Makes `process_batch` callable on one item. Concurrent calls run as one batch on the compute thread."""

    def __init__(self, process_batch: Callable[[list[Item]], Sequence[Result]]) -> None:
        self._process_batch = process_batch
        self._queue: deque[tuple[Item, Future[Result]]] = deque()

    def __call__(self, item: Item) -> Result:
        future: Future[Result] = Future()
        self._queue.append((item, future))
        if is_compute_thread():
            self._drain_queue()
        else:
            # The caller waits for `future`, not for this drain, so the callers of one batch all return together.
            submit_to_compute_thread(self._drain_queue)
        return future.result()

    def _drain_queue(self) -> None:
        calls = [self._queue.popleft() for _ in range(len(self._queue))]
        if not calls:
            return
        try:
            results = self._process_batch([item for item, _ in calls])
        except Exception as error:
            for _, future in calls:
                future.set_exception(error)
        else:
            for (_, future), result in zip(calls, results, strict=True):
                future.set_result(result)
