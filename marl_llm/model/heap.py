"""Tunes glibc's allocator for training on a CPU."""

import ctypes
import mmap
import platform

import psutil

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_reserved = 0


def prepare_heap(size: int) -> None:
    """Sets aside `size` bytes of addresses, in huge pages, which freed memory stays in.

    By default large blocks go back to the kernel at once, and each step faults them in again. Blocks that
    find no room in the reserve still do, since a heap that grew for them would fragment.
    """
    global _reserved
    size = min(size, psutil.virtual_memory().total // 2)
    if platform.libc_ver()[0] != "glibc" or size <= _reserved:
        return
    _reserved, libc = size, ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_ARENA_MAX, 1)  # weights are loaded by other threads
    libc.mallopt(_MMAP_MAX, 0)
    if start := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
    libc.mallopt(_MMAP_MAX, 65536)
    libc.mallopt(_MMAP_THRESHOLD, 2**24)
