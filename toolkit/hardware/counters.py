"""The system's CPU counters as a worker sees them, which holds inside a container too."""

import os
import re
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from toolkit.hardware.readers.cgroups import quota_folders, throttled_seconds
from toolkit.hardware.readers.trees import Folder

_ROOT = Folder(Path("/"))


@dataclass(frozen=True)
class CpuTime:
    """One logical CPU's seconds since the system started."""

    cpu: int
    busy: float
    # The time for which the hypervisor ran something else while this CPU had work.
    stolen: float


@dataclass(frozen=True)
class Counters:
    """Running totals in seconds. Only the difference between two readings has a meaning."""

    clock: float
    # The CPU time of the process that took the reading.
    own: float
    # The time for which a cgroup's CPU quota paused that process's group, summed over CPUs.
    throttled: float
    cpus: tuple[CpuTime, ...]


def read_counters(cpus: tuple[int, ...] | None) -> Counters:
    """Read the counters of `cpus`, or of all the CPUs that this process may use."""
    if cpus is None and hasattr(os, "sched_getaffinity"):
        cpus = tuple(os.sched_getaffinity(0))
    times = tuple(own for own in _cpu_times() if cpus is None or own.cpu in cpus)
    throttled = throttled_seconds(_ROOT, _quota_folders())
    return Counters(time.monotonic(), time.process_time(), throttled, times)


def parse_proc_stat(text: str, ticks_a_second: int) -> list[CpuTime]:
    """Read /proc/stat. psutil drops the CPUs' numbers, which have gaps when some are offline."""
    times = []
    for cpu, columns in re.findall(r"^cpu([0-9]+)((?: +[0-9]+){8})", text, re.MULTILINE):
        user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, columns.split())
        busy = user + nice + system + irq + softirq
        times.append(CpuTime(int(cpu), busy / ticks_a_second, steal / ticks_a_second))
    return times


def _cpu_times() -> list[CpuTime]:
    if text := _ROOT.read("proc/stat"):
        return parse_proc_stat(text, os.sysconf("SC_CLK_TCK"))
    try:
        times = psutil.cpu_times(percpu=True)
    except OSError:
        return []
    return [CpuTime(cpu, own.user + own.nice + own.system, 0.0) for cpu, own in enumerate(times)]


@cache
def _quota_folders() -> list[str]:
    return quota_folders(_ROOT)
