from hypothesis import given
from hypothesis import strategies as st

from counterlens.runtime.caches import DiskCache, MemoryCache, get_cache_directory


@given(st.lists(st.integers(1, 60), min_size=1))
def test_memory_cache_respects_max_size_and_keeps_the_newest_entry(sizes):
    cache = MemoryCache(100)
    for key, size in enumerate(sizes):
        cache.put(key, size, size)
    assert cache.get(len(sizes) - 1) == sizes[-1]
    assert sum(cache.get(key) or 0 for key in range(len(sizes))) == cache.size <= 100


def test_disk_cache_respects_max_bytes():
    cache = DiskCache("limited", 1000)
    for key in range(100):
        cache.put(str(key), b"x" * 50)
        assert sum(path.stat().st_size for path in (get_cache_directory() / "limited").iterdir()) <= 1000
    assert cache.get("99").read_bytes() == b"x" * 50
