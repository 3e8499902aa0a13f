"""Measuring the time and memory of a command, together with the workers that it starts."""

import resource
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

_SAMPLE_SECONDS = 0.025
# Finding a process's descendants reads all of /proc, so it is done only once in so many samples.
_SAMPLES_PER_SEARCH = 10


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    # The largest sampled sum of resident memory over the process and its descendants.
    peak_bytes: int


def process_tree(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants, or nothing if it has ended."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def peak_bytes(pid: int) -> int:
    """Return the sum of the most memory that a process and each of its descendants has held."""
    statuses = (Path(f"/proc/{own.pid}/status").read_text() for own in process_tree(pid))
    return sum(1024 * int(own.split("VmHWM:")[1].split()[0]) for own in statuses)


def measure_command(
    command: Sequence[object],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    log: IO[str] | None = None,
) -> Usage:
    """Run a command to its end. Its messages go to `log`, or else into a CalledProcessError."""
    arguments, sizes, ended = list(map(str, command)), [], threading.Event()

    def sample_memory() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            if len(sizes) % _SAMPLES_PER_SEARCH == 0:
                tree = process_tree(process.pid)
            sizes.append(resident_bytes(tree))

    cpu_before, began = _cpu_seconds_of_children(), time.perf_counter()
    output, errors = log or subprocess.DEVNULL, log or subprocess.PIPE
    with subprocess.Popen(
        arguments, env=env, cwd=cwd, stdout=output, stderr=errors, text=True
    ) as process:
        threading.Thread(target=sample_memory).start()
        try:
            _, messages = process.communicate()
        finally:
            ended.set()
    seconds = time.perf_counter() - began
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments, stderr=messages)
    return Usage(seconds, _cpu_seconds_of_children() - cpu_before, max(sizes, default=0))


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
