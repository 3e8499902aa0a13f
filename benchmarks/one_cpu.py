"""`toolkit.load` against a default InferenceSession. container.py runs this in a container."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from harness import heading, interleave, report

import toolkit
from toolkit.benchmark.timing import timed_turn


def mean_seconds(call: Callable[[], object]) -> float:
    """The mean, as a quota makes some calls wait and leaves the others alone."""
    time.sleep(0.1)
    latencies, elapsed = timed_turn(call, 0.6)
    return elapsed / len(latencies)


def main() -> bool:
    heading("resnet50 int8, default threads on both sides")
    inputs = {"pixel_values": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    ours, copy = (toolkit.load(os.environ["TOOLKIT_MODEL"]) for _ in range(2))
    default = onnxruntime.InferenceSession(os.environ["TOOLKIT_MODEL_FILE"])
    calls = {
        "toolkit": partial(ours.infer, inputs),
        "copy": partial(copy.infer, inputs),
        "default": partial(default.run, None, inputs),
    }
    times = interleave({name: partial(mean_seconds, call) for name, call in calls.items()}, 16)
    print("  " + ", ".join(f"{n} {1000 * statistics.median(t):.1f} ms" for n, t in times.items()))
    met = report(
        "speed against a default session", times["default"], times["toolkit"], at_least=1.25
    )
    report("control: against its own copy", times["copy"], times["toolkit"])
    return met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
