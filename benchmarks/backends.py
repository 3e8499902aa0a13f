"""Each backend against a bare script on the same build, and the TensorFlow graph against Keras.

python benchmarks/backends.py [BACKEND...]
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import heading, report
from sides import THREADS, print_medians, race

import toolkit
from toolkit.backends import BACKENDS
from toolkit.benchmark.timing import changing_inputs

BARE = Path(__file__).with_name("bare.py")
ROUNDS, SECONDS = 24, 0.25


@dataclass(frozen=True)
class InBuild:
    """`toolkit exec` gives both sides the same packages and variables."""

    backend: str
    kind: str
    model: Path

    def command(self, inputs: Path) -> list[str]:
        start = sys.executable, "-m", "toolkit", "exec", "--backend", self.backend, "--", "python"
        return list(map(str, (*start, BARE, self.kind, self.model, inputs, THREADS)))


def compare(name: str, folder: Path) -> bool:
    is_table = name in ("sklearn", "numpy")
    model, options = ("linear-regression", {"features": 50}) if is_table else ("resnet50", {})
    bundle = toolkit.get(model, variant="float", format=BACKENDS[name].format, **options).bundle
    np.savez(
        inputs := folder / "inputs.npz",
        **changing_inputs(bundle, 10_000 if is_table else 1, None)[0],
    )
    source = (
        toolkit.get(model, format="sklearn", **options).model_file
        if is_table
        else bundle.model_path
    )
    bare = InBuild("sklearn" if is_table else name, name, source)
    sides = {
        "toolkit": InBuild(name, f"toolkit:{name}", bundle.model_path),
        "bare": bare,
        "copy": bare,
    }
    sides |= {"keras": InBuild(name, "keras", source)} if name == "tensorflow" else {}
    heading(f"{name}, {model}" + ", 10,000 rows of 50" * is_table)
    times = race(sides, inputs, ROUNDS, SECONDS)
    print_medians(times)
    report("control: the bare script's copy", times["copy"], times["bare"])
    peer = "X @ w + b" if name == "numpy" else "a bare script"
    met = report(f"time against {peer}", times["toolkit"], times["bare"], at_most=1.05)
    if "keras" in times:
        met &= report("time against Keras, frozen", times["toolkit"], times["keras"], at_most=1.1)
    return met


if __name__ == "__main__":
    usable = [name for name, own in BACKENDS.items() if not own.build.unsuited(toolkit.detect())]
    with tempfile.TemporaryDirectory() as scratch:
        met = [compare(name, Path(scratch)) for name in sys.argv[1:] or usable]
    sys.exit(not all(met))
