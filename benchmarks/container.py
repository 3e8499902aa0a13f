"""The size and overhead of a container, and the gain from fitting threads to its CPU limits.

    python benchmarks/container.py DATA

It needs a container engine. DATA holds imagenet/val.
"""

import statistics
import subprocess
import sys
from pathlib import Path

from common.ratios import PROGRAMS, print_heading, print_medians, print_ratio, verdict

import toolkit
from toolkit.backends import BACKENDS
from toolkit.benchmark.rounds import Candidate, measure
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.execution.engine import connect
from toolkit.hardware import plan_layout

MAX_ADDED_BYTES = 300e6


def compare_latency() -> bool:
    print_heading("resnet50 int8, in a container against outside")
    bundle, backend = toolkit.get("resnet50", variant="int8").bundle, BACKENDS["onnxruntime"]
    with (
        open_executor(RuntimeSpec()) as local,
        open_executor(RuntimeSpec(container=True)) as contained,
    ):
        sides = {"outside": local, "copy": local, "inside": contained}
        layout = plan_layout(local.machine)
        candidates = [
            Candidate(name, bundle, backend, executor.launcher(backend), layout, 1, None)
            for name, executor in sides.items()
        ]
        # Memory layout makes one process a few percent faster than another for as long as it
        # runs, so each run starts new ones.
        runs = [measure(candidates, seconds=2, timeout=120) for _ in range(10)]
    times = {
        name: [statistics.median(run[index].latencies) for run in runs]
        for index, name in enumerate(sides)
    }
    print_medians(times)
    passed = print_ratio(
        "latency inside against outside", times["inside"], times["outside"], at_most=1.05
    )
    print_ratio("control: outside against its copy", times["copy"], times["outside"])
    return passed


def compare_answers(data: Path) -> bool:
    model = toolkit.get("resnet50", variant="int8")
    outside, inside = (
        toolkit.evaluate(model, data / "imagenet/val", container=flag).rows[0]
        for flag in (False, True)
    )
    differing = sum(a != b for a, b in zip(outside.predicted, inside.predicted, strict=True))
    print(f"  top1 {inside.value} inside, {outside.value} outside; {differing} answers differ")
    return differing == 0


def compare_under_limit(*limit: str) -> bool:
    """Run `limited_cpu.py` in a container whose CPUs these options limit."""
    print(f"\nWith {' '.join(limit)}", end="", flush=True)
    options = ["--container", *limit, "--model", "resnet50", "--variant", "int8"]
    inside = ["python", "-B", "-m", "programs.limited_cpu"]
    command = [sys.executable, "-m", "toolkit", "exec", *options, "--", *inside]
    done = subprocess.run(command, cwd=PROGRAMS.parent, stdin=subprocess.DEVNULL)
    return done.returncode == 0


def measure_image() -> bool:
    print_heading("The ONNX Runtime image")
    built = toolkit.build("resnet50", variant="int8")
    model = toolkit.get("resnet50", variant="int8").size_bytes
    with connect() as engine:
        base = engine.client.images.get(built.base_image).attrs["Size"]
    added = built.size_bytes - base - model
    passed = added <= MAX_ADDED_BYTES
    print(
        f"  adds {added / 1e6:.0f} MB to a base of {base / 1e6:.0f} MB and a model of "
        f"{model / 1e6:.0f} MB  at most 300: {verdict(passed)}"
    )
    return passed


def main(data: Path) -> bool:
    passed = [measure_image(), compare_latency(), compare_answers(data)]
    passed += [compare_under_limit("--cpus", "1"), compare_under_limit("--cpuset", "0")]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
