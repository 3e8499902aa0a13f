"""Tuned estimators against scikit-learn's `predict`, as a caller sees both in one process.

python benchmarks/estimators.py
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from contender import median_seconds
from harness import heading, interleave, report
from sides import THREADS

import toolkit
from toolkit.backends.formats.estimators import load_estimator

ROUNDS, SECONDS, FEATURES = 12, 0.2, 50
# For each number of rows, the least speed-up.
TARGETS = {"linear-regression": {1: 5, 10_000: 2}, "random-forest": {1: 20, 100_000: 1}}


def timed(call: Callable[[Any], object], batches: list[Any]) -> Callable[[], float]:
    turns = cycle(batches)
    return partial(median_seconds, lambda: call(next(turns)), SECONDS)


def compare(name: str, rows: int, least: float, folder: Path) -> bool:
    """One Bundle, tuned with the defaults, serves both sizes."""
    theirs = load_estimator(toolkit.get(name, format="sklearn", features=FEATURES).model_file)
    tuned = folder / name
    if not tuned.exists():
        toolkit.tune(name, features=FEATURES, budget=120, output=tuned)
    # None of these rows was fitted on or tuned to.
    batches = list(np.random.default_rng(1).normal(size=(max(2000 // rows, 2), rows, FEATURES)))
    with toolkit.load(tuned, trust_pickle=True) as model:
        heading(f"{name}, {rows:,} x {FEATURES}, tuned: {model.backend} on {model.threads} threads")
        peers = {"scikit-learn": theirs.predict, "copy": deepcopy(theirs).predict}
        if hasattr(theirs, "estimators_"):
            peers["all cores"] = deepcopy(theirs).set_params(n_jobs=THREADS).predict
        calls = {"toolkit": lambda own: model.infer({"X": own}), **peers}
        times = interleave({side: timed(call, batches) for side, call in calls.items()}, ROUNDS)
        found = model.infer({"X": (every := np.concatenate(batches))})
    print(
        "  "
        + ", ".join(f"{side} {1000 * statistics.median(t):.3g} ms" for side, t in times.items())
    )
    report("control: scikit-learn's copy", times["copy"], times["scikit-learn"])
    met = report(
        "speed against scikit-learn", times["scikit-learn"], times["toolkit"], at_least=least
    )
    if "all cores" in times:
        report(f"speed against it with n_jobs={THREADS}", times["all cores"], times["toolkit"])
    if "label" in found:
        wrong = int((found["label"] != theirs.predict(every)).sum())
        print(f"  {wrong} of {len(every):,} labels differ")
        met &= not wrong
    return met


if __name__ == "__main__":
    cases = [(name, *own) for name, sizes in TARGETS.items() for own in sizes.items()]
    with tempfile.TemporaryDirectory() as scratch:
        met = [compare(*case, Path(scratch)) for case in cases]
    sys.exit(not all(met))
