"""Tuning the C allocator. That is process-wide, so it is for the command line and workers only."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands each freed activation back to the kernel, and every step faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Enough for a batch's logits with a hundred classes. Older versions allow only 32 MB.
        if not libc.mallopt(_M_MMAP_THRESHOLD, 128 * 2**20):
            libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
