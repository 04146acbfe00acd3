"""Access to glibc's allocator. On other C libraries these functions do nothing."""

import ctypes
import os
import platform
from functools import cache
from typing import Any

_M_ARENA_MAX = -8
MAX_MALLOC_ARENAS = 2


@cache
def load_glibc() -> Any:
    """Return the C library if it is glibc, and otherwise None."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def limit_malloc_arenas() -> None:
    """Make threads that start from now on share `MAX_MALLOC_ARENAS` arenas, unless `$MALLOC_ARENA_MAX` is set.

    By default each thread gets an arena, up to eight for each core, and each arena keeps up to 64 MB of freed pixel
    buffers. Memory would then grow with the number of runs in flight, however few of them hold an image at once.
    """
    glibc = load_glibc()
    if glibc and "MALLOC_ARENA_MAX" not in os.environ:
        glibc.mallopt(_M_ARENA_MAX, MAX_MALLOC_ARENAS)
