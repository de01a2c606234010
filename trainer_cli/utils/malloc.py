"""Settings of glibc's memory allocator."""

import ctypes
import sys

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def load_glibc() -> ctypes.CDLL | None:
    """Return the process's C library if it is glibc, and otherwise None."""
    if sys.platform != "linux":
        return None
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "malloc_trim") else None


def set_malloc_thresholds(trim_bytes: int, mmap_bytes: int) -> None:
    """Make glibc release free heap memory beyond `trim_bytes`, and any freed block larger than `mmap_bytes`."""
    if libc := load_glibc():
        libc.mallopt(_M_TRIM_THRESHOLD, trim_bytes)
        libc.mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
        libc.malloc_trim(0)
