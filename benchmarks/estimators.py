"""Tuned estimators against scikit-learn's `predict`, as a caller sees both in one process.

python benchmarks/estimators.py
"""

import sys
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from common.ratios import interleave, print_heading, print_medians, print_ratio
from common.sides import (
    THREADS,
)
from programs.timing import median_seconds

import toolkit
from toolkit.backends.formats.estimators import load_estimator

ROUNDS, SECONDS, FEATURES = 12, 0.2, 50
# The lowest speed-up that is within bounds, for each model and number of rows.
MIN_SPEEDUPS = {"linear-regression": {1: 5, 10_000: 2}, "random-forest": {1: 20, 100_000: 1}}


def timer(call: Callable[[Any], object], batches: list[Any]) -> Callable[[], float]:
    turns = cycle(batches)
    return partial(median_seconds, lambda: call(next(turns)), SECONDS)


def compare(name: str, rows: int, min_speedup: float, folder: Path) -> bool:
    """Time a model on batches of `rows`. One Bundle, tuned with the defaults, serves all sizes."""
    estimator = load_estimator(toolkit.get(name, format="sklearn", features=FEATURES).model_file)
    tuned = folder / name
    if not tuned.exists():
        toolkit.tune(name, features=FEATURES, budget=120, output=tuned)
    # None of these rows was fitted on or tuned to.
    batches = list(np.random.default_rng(1).normal(size=(max(2000 // rows, 2), rows, FEATURES)))
    with toolkit.load(tuned, trust_pickle=True) as model:
        print_heading(
            f"{name}, {rows:,} x {FEATURES}, tuned: {model.backend} on {model.threads} threads"
        )
        peers = {"scikit-learn": estimator.predict, "copy": deepcopy(estimator).predict}
        if hasattr(estimator, "estimators_"):
            peers["all cores"] = deepcopy(estimator).set_params(n_jobs=THREADS).predict
        calls = {"toolkit": lambda batch: model.infer({"X": batch}), **peers}
        times = interleave({side: timer(call, batches) for side, call in calls.items()}, ROUNDS)
        all_rows = np.concatenate(batches)
        found = model.infer({"X": all_rows})
    print_medians(times)
    print_ratio("control: scikit-learn's copy", times["copy"], times["scikit-learn"])
    passed = print_ratio(
        "speed against scikit-learn", times["scikit-learn"], times["toolkit"], at_least=min_speedup
    )
    if "all cores" in times:
        print_ratio(f"speed against it with n_jobs={THREADS}", times["all cores"], times["toolkit"])
    if "label" in found:
        wrong = int((found["label"] != estimator.predict(all_rows)).sum())
        print(f"  {wrong} of {len(all_rows):,} labels differ")
        passed &= not wrong
    return passed


if __name__ == "__main__":
    cases = [(name, *size) for name, sizes in MIN_SPEEDUPS.items() for size in sizes.items()]
    with tempfile.TemporaryDirectory() as scratch:
        passed = [compare(*case, Path(scratch)) for case in cases]
    sys.exit(not all(passed))
