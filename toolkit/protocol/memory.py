"""Allocator settings for a process that handles one large message after another."""

import ctypes
from contextlib import suppress

# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_SETTINGS = {-1: 64 << 20, -3: 8 << 20}


def keep_freed_memory() -> None:
    """Stop glibc from returning each large buffer to the system, only to fault it in again.

    In a virtual machine, those page faults take longer than the rest of a request's handling. The
    setting affects the whole process, so only the commands call this.
    """
    with suppress(OSError, AttributeError):
        for option, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(option, value)
