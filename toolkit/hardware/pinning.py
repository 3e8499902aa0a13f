"""Bind this process to CPUs."""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from toolkit.errors import InputError
from toolkit.hardware.cpulist import MAX_CPUS, format_list


def pin(cpus: Sequence[int]) -> None:
    """Bind every thread of this process to `cpus`; do nothing where the system cannot.

    Call it before loading weights: Linux puts a page on the NUMA node that first touches it.
    """
    if not cpus or not all(0 <= cpu < MAX_CPUS for cpu in cpus):
        raise InputError(f"Cannot pin to the CPUs {list(cpus)}.", "Give one CPU number or more.")
    if not hasattr(os, "sched_setaffinity"):
        return
    try:
        os.sched_setaffinity(0, cpus)
    except OSError as error:
        if error.errno != errno.EINVAL:  # A sandbox forbids the call.
            return
        raise InputError(
            f"Cannot pin to the CPUs {format_list(cpus)}: this process may use none of them.",
            "`toolkit detect` shows the allowed CPUs.",
        ) from None
    # The call binds one thread, and one that is still unbound can start another meanwhile.
    done: set[int] = set()
    while waiting := _thread_ids() - done:
        moved = False
        for thread in waiting:
            with suppress(OSError):
                before = os.sched_getaffinity(thread)
                os.sched_setaffinity(thread, cpus)
                moved |= os.sched_getaffinity(thread) != before
        if not moved:
            break
        done |= waiting


def _thread_ids() -> set[int]:
    try:
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}
    except OSError:
        return set()
