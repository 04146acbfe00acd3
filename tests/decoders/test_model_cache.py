import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

from counterlens.decoders.backends.native import load_native_backend
from counterlens.decoders.messages import create_user_prompt
from counterlens.decoders.model_cache import ModelCache
from counterlens.decoders.types import SamplingParams
from tests.tiny_models import save_smolvlm


class FakeModel:
    pass


def wait_until_freed(reference, timeout=30):
    deadline = time.monotonic() + timeout
    while reference() is not None and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    return reference() is None


def test_only_the_most_recent_unreferenced_models_are_kept_alive():
    cache = ModelCache(max_idle_models=2)
    references = [weakref.ref(cache.get_or_load(key, FakeModel)) for key in "abc"]
    assert [reference() is not None for reference in references] == [False, True, True]


def test_a_released_model_is_shared_until_its_last_reference_is_dropped():
    cache = ModelCache()
    model = cache.get_or_load("a", FakeModel)
    cache.release(model)
    assert cache.get_or_load("a", FakeModel) is model
    cache.release(model)
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_an_unreferenced_model_is_freed_after_the_keep_alive_time():
    cache = ModelCache(keep_alive_seconds=0.01)
    reference = weakref.ref(cache.get_or_load("a", FakeModel))
    assert wait_until_freed(reference)


def test_a_slow_load_does_not_block_another_key():
    cache = ModelCache()
    load_started, load_may_finish = threading.Event(), threading.Event()

    def load_slowly():
        load_started.set()
        load_may_finish.wait(30)
        return FakeModel()

    with ThreadPoolExecutor(1) as executor:
        slow_load = executor.submit(cache.get_or_load, "slow", load_slowly)
        load_started.wait(30)
        cache.get_or_load("fast", FakeModel)
        assert not slow_load.done()
        load_may_finish.set()


def test_a_closed_backend_frees_its_weights(tmp_path):
    backend = load_native_backend(save_smolvlm(tmp_path), "exact", "cpu")
    backend.generate(create_user_prompt("Why?"), SamplingParams(max_tokens=2))
    reference = weakref.ref(backend.engine.adapter.model)
    backend.close()
    del backend
    assert wait_until_freed(reference)
