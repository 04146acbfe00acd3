import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from counterlens.runtime.compute_thread import run_on_compute_thread
from counterlens.runtime.lazy import LazyModel


def test_model_loads_once_while_the_compute_thread_stays_free():
    load_threads = []

    def load_model():
        load_threads.append(threading.current_thread())
        return run_on_compute_thread(threading.current_thread)

    get_model = LazyModel(load_model)
    with ThreadPoolExecutor(4) as pool:
        (compute_thread,) = set(pool.map(lambda _: get_model(), range(8)))
    assert len(load_threads) == 1
    assert load_threads[0] is not compute_thread


def test_failed_load_is_retried():
    divisors = iter([0, 2])
    get_model = LazyModel(lambda: 8 / next(divisors))
    with pytest.raises(ZeroDivisionError):
        get_model()
    assert get_model() == 4
