"""`toolkit.load` against a default InferenceSession. container.py runs this in a container."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from common.ratios import interleave, print_heading, print_medians, print_ratio
from programs.timing import repeat, wait_until_idle

import toolkit


def mean_seconds(call: Callable[[], object]) -> float:
    """Return the mean time of a call. A median would hide the few calls that a quota delays."""
    time.sleep(0.1)
    call()
    times = repeat(call, 0.6, at_least=1)
    wait_until_idle()
    return statistics.fmean(times)


def main() -> bool:
    print_heading("resnet50 int8, default threads on both sides")
    inputs = {"pixel_values": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    ours, copy = (toolkit.load(os.environ["TOOLKIT_MODEL"]) for _ in range(2))
    default = onnxruntime.InferenceSession(os.environ["TOOLKIT_MODEL_FILE"])
    calls = {
        "toolkit": partial(ours.infer, inputs),
        "copy": partial(copy.infer, inputs),
        "default": partial(default.run, None, inputs),
    }
    times = interleave({name: partial(mean_seconds, call) for name, call in calls.items()}, 16)
    print_medians(times)
    passed = print_ratio(
        "speed against a default session", times["default"], times["toolkit"], at_least=1.25
    )
    print_ratio("control: against its own copy", times["copy"], times["toolkit"])
    return passed


if __name__ == "__main__":
    sys.exit(not main())
