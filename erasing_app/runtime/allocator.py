"""Process-wide configuration of glibc's memory allocator."""

import ctypes
import mmap
import platform

M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4
MADV_HUGEPAGE = 14
HUGE_PAGE_HEAP_BYTES = 3 * 2**29


def configure_allocator() -> None:
    """Make glibc retain freed memory and use huge pages.

    By default it returns each large activation to the operating system, and the next step incurs a page fault for every
    4 KiB.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(M_TOP_PAD, 2**26)
    # The madvise flag persists after free(), and untouched pages use no physical memory.
    libc.malloc.restype = ctypes.c_void_p
    if block_address := libc.malloc(ctypes.c_size_t(HUGE_PAGE_HEAP_BYTES)):
        libc.madvise(
            ctypes.c_void_p(block_address - block_address % mmap.PAGESIZE),
            ctypes.c_size_t(HUGE_PAGE_HEAP_BYTES),
            MADV_HUGEPAGE,
        )
        libc.free(ctypes.c_void_p(block_address))
