"""Size-limited LRU caches, in memory and on disk."""

import logging
import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from cachetools import LRUCache
from platformdirs import user_cache_path

from counterlens.runtime.files import write_atomically

logger = logging.getLogger(__name__)

MIB = 2**20


def get_cache_directory() -> Path:
    """Return the directory of the on-disk caches: `$COUNTERLENS_CACHE`, or the platform's user cache directory."""
    return Path(os.environ.get("COUNTERLENS_CACHE") or user_cache_path("counterlens")).absolute()


class MemoryCache[Value]:
    """A thread-safe LRU cache whose entries' sizes sum to at most `max_size`, usually in bytes."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self._entries: LRUCache[Hashable, tuple[Value, int]] = LRUCache(max_size, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        """The sum of the entries' sizes."""
        return int(self._entries.currsize)

    def get(self, key: Hashable) -> Value | None:
        """Return the value for `key` and mark it as recently used, or return None."""
        with self._lock:
            entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, value: Value, size: int) -> None:
        """Store `value` under `key`, unless `key` is present or `size` exceeds `max_size`."""
        with self._lock:
            if key not in self._entries and size <= self.max_size:
                self._entries[key] = value, size

    def clear(self) -> None:
        """Remove every entry."""
        with self._lock:
            self._entries.clear()


class DiskCache:
    """An LRU cache of at most `max_bytes` of files, in the private subdirectory `name` of the cache directory."""

    def __init__(self, name: str, max_bytes: int) -> None:
        self.name = name
        self.max_bytes = max_bytes
        self._bytes_since_eviction = max_bytes  # eviction lists the directory, so it runs rarely

    def get(self, key: str) -> Path | None:
        """Return the path of the file for `key` and mark it as recently used, or return None."""
        path = get_cache_directory() / self.name / key
        try:
            os.utime(path)
        except OSError:
            logger.debug("disk cache %s: miss for %s", self.name, key)
            return None
        logger.debug("disk cache %s: hit for %s", self.name, key)
        return path

    def put(self, key: str, data: bytes) -> Path:
        """Write `data` to the file for `key`, and return its path."""
        directory = get_cache_directory() / self.name
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._bytes_since_eviction += len(data)
        if self._bytes_since_eviction > self.max_bytes // 16:
            self._bytes_since_eviction = 0
            _evict_oldest_files(directory, self.max_bytes * 15 // 16 - len(data))
        write_atomically(directory / key, data)
        return directory / key


def _evict_oldest_files(directory: Path, max_bytes: int) -> None:
    with suppress(FileNotFoundError):  # another process is evicting too
        stats = {path: path.stat() for path in directory.iterdir()}
        total_bytes = 0
        for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
            total_bytes += stats[path].st_size
            if total_bytes > max_bytes:
                logger.debug("evicting %s", path)
                path.unlink()
