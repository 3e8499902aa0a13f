"""Each backend against a bare script on the same build, and the TensorFlow graph against Keras.

python benchmarks/backends.py [BACKEND...]
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from common.ratios import PROGRAMS, print_heading, print_medians, print_ratio
from common.sides import (
    THREADS,
    python_in_build,
    time_sides,
)

import toolkit
from toolkit.backends import BACKENDS
from toolkit.benchmark.timing import changing_inputs

ROUNDS, SECONDS = 24, 0.25


@dataclass(frozen=True)
class BackendSide:
    """A side that runs through `toolkit exec`, so that all have the same packages and variables."""

    backend: str
    kind: str
    model: Path

    def command(self, inputs: Path) -> list[str]:
        arguments = PROGRAMS / "run_backend.py", self.kind, self.model, inputs, THREADS
        return [*python_in_build(self.backend), *map(str, arguments)]


def compare(name: str, folder: Path) -> bool:
    is_table = name in ("sklearn", "numpy")
    model, options = ("linear-regression", {"features": 50}) if is_table else ("resnet50", {})
    bundle = toolkit.get(model, variant="float", format=BACKENDS[name].format, **options).bundle
    inputs = folder / "inputs.npz"
    np.savez(inputs, **changing_inputs(bundle, 10_000 if is_table else 1, None)[0])
    source = (
        toolkit.get(model, format="sklearn", **options).model_file
        if is_table
        else bundle.model_path
    )
    bare = BackendSide("sklearn" if is_table else name, name, source)
    sides = {
        "toolkit": BackendSide(name, f"toolkit:{name}", bundle.model_path),
        "bare": bare,
        "copy": bare,
    }
    if name == "tensorflow":
        sides["keras"] = BackendSide(name, "keras", source)
    print_heading(f"{name}, {model}, 10,000 rows of 50" if is_table else f"{name}, {model}")
    times = time_sides(sides, inputs, ROUNDS, SECONDS)
    print_medians(times)
    print_ratio("control: the bare script's copy", times["copy"], times["bare"])
    peer = "X @ w + b" if name == "numpy" else "a bare script"
    passed = print_ratio(f"time against {peer}", times["toolkit"], times["bare"], at_most=1.05)
    if "keras" in times:
        passed &= print_ratio(
            "time against Keras, frozen", times["toolkit"], times["keras"], at_most=1.1
        )
    return passed


if __name__ == "__main__":
    usable = [name for name in BACKENDS if not BACKENDS[name].build.unsuited(toolkit.detect())]
    # No model of the zoo comes as a .tflite file.
    usable = [name for name in usable if BACKENDS[name].format != "tflite"]
    with tempfile.TemporaryDirectory() as scratch:
        passed = [compare(name, Path(scratch)) for name in sys.argv[1:] or usable]
    sys.exit(not all(passed))
