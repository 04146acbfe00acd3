"""Memory tuning through glibc and Linux. On other platforms these functions do nothing."""

import ctypes

from counterlens.runtime.caches import MIB
from counterlens.runtime.glibc import load_glibc

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MALLOC_OPTIONS = {_M_TRIM_THRESHOLD: 256 * MIB, _M_TOP_PAD: 64 * MIB, _M_MMAP_THRESHOLD: 32 * MIB}
_MADV_COLLAPSE = 25
_HUGE_PAGE_SIZE = 2 * MIB


def retain_freed_memory() -> None:
    """Raise malloc's thresholds. By default it unmaps each large activation, and the page faults are slow."""
    if glibc := load_glibc():
        for option, size in _MALLOC_OPTIONS.items():
            glibc.mallopt(option, size)


def trim_heap() -> None:
    """Return free heap pages to the system, which bounds the fragmentation that `retain_freed_memory` causes."""
    if glibc := load_glibc():
        glibc.malloc_trim(0)


def use_huge_pages(address: int, size: int) -> None:
    """Back `size` bytes at `address` with huge pages. TLB misses on weights otherwise take a tenth of a step."""
    start = address // _HUGE_PAGE_SIZE * _HUGE_PAGE_SIZE
    end = (address + size + _HUGE_PAGE_SIZE - 1) // _HUGE_PAGE_SIZE * _HUGE_PAGE_SIZE
    if glibc := load_glibc():
        glibc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
