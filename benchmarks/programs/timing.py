"""The timing loop that the programs in this folder share. It uses none of toolkit's code.

A benchmark starts one program for each side. For each line of seconds that a program reads, it
repeats its call for that long and prints the median seconds of a call.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Call = Callable[[], object]
Batches = list[dict[str, Any]]


def read_batches(path: str) -> Batches:
    """Read a file whose arrays are named `BATCH_NUMBER/INPUT_NAME`."""
    batches: dict[str, dict[str, Any]] = {}
    for key, value in np.load(path).items():
        index, name = key.split("/", 1)
        batches.setdefault(index, {})[name] = value
    return list(batches.values())


def seconds_of(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def repeat(call: Call, seconds: float, at_least: int) -> list[float]:
    """Repeat a call for `seconds`, and return the time of each repetition."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times) < at_least:
        times.append(seconds_of(call))
    return times


def wait_until_idle() -> None:
    """Wait for this process's thread pools to stop spinning, which would slow the next side."""
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def median_seconds(call: Call, seconds: float) -> float:
    """Warm the caches with one call, then return the median of the calls in `seconds`."""
    call()
    times = repeat(call, seconds, at_least=3)
    wait_until_idle()
    return statistics.median(times)


def time_on_request(call: Call) -> None:
    """Answer each line of seconds on standard input with the median seconds of a call."""
    for line in sys.stdin:
        print(median_seconds(call, float(line)), flush=True)
