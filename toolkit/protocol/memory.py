"""Keeping the memory of large messages, for a process that handles one after another."""

import ctypes
from contextlib import suppress

# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_SETTINGS = {-1: 64 << 20, -3: 8 << 20}


def keep_freed_memory() -> None:
    """glibc would give each photo's buffers back to the system, and fault them in anew.

    In a virtual machine, that takes longer than all else that is done with them. It changes the
    whole process, so only the commands call it.
    """
    with suppress(OSError, AttributeError):
        for option, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(option, value)
