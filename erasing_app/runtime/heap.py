"""Release of the freed memory that glibc's allocator retains."""

import ctypes
import platform
from functools import cache


def release_free_memory() -> None:
    """Return the heap's free pages to the operating system. Without glibc, do nothing."""
    if libc := _load_glibc():
        libc.malloc_trim(ctypes.c_size_t(0))


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
