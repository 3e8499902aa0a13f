"""What a container costs, and what fitting threads to its limits gains.

    python benchmarks/container.py DATA

It needs a container engine. DATA holds imagenet/val.
"""

import statistics
import subprocess
import sys
from pathlib import Path

from harness import heading, report

import toolkit
from toolkit.backends import BACKENDS
from toolkit.benchmark.rounds import Candidate, measure
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.execution.engine import connect
from toolkit.hardware import plan_layout

MAX_ADDED_BYTES = 300e6


def latency() -> bool:
    heading("resnet50 int8, in a container against outside")
    bundle, backend = toolkit.get("resnet50", variant="int8").bundle, BACKENDS["onnxruntime"]
    with (
        open_executor(RuntimeSpec()) as local,
        open_executor(RuntimeSpec(container=True)) as contained,
    ):
        sides = {"outside": local, "copy": local, "inside": contained}
        layout = plan_layout(local.machine)
        candidates = [
            Candidate(name, bundle, backend, runner.launcher(backend), layout, 1, None)
            for name, runner in sides.items()
        ]
        # New processes for each heat, as a process keeps its luck for life.
        heats = [measure(candidates, seconds=2, timeout=120) for _ in range(10)]
    times = {
        name: [statistics.median(heat[index].latencies) for heat in heats]
        for index, name in enumerate(sides)
    }
    print("  " + ", ".join(f"{n} {1000 * statistics.median(t):.1f} ms" for n, t in times.items()))
    met = report("latency inside against outside", times["inside"], times["outside"], at_most=1.05)
    report("control: outside against its copy", times["copy"], times["outside"])
    return met


def accuracy(data: Path) -> bool:
    model = toolkit.get("resnet50", variant="int8")
    outside, inside = (
        toolkit.evaluate(model, data / "imagenet/val", container=flag).rows[0]
        for flag in (False, True)
    )
    differing = sum(a != b for a, b in zip(outside.predicted, inside.predicted, strict=True))
    print(f"  top1 {inside.value} inside, {outside.value} outside; {differing} answers differ")
    return differing == 0


def one_cpu(*limit: str) -> bool:
    print(f"\nWith {' '.join(limit)}", end="", flush=True)
    options = ["--container", *limit, "--model", "resnet50", "--variant", "int8"]
    command = [
        sys.executable,
        "-m",
        "toolkit",
        "exec",
        *options,
        "--",
        "python",
        "-B",
        "one_cpu.py",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parent, stdin=subprocess.DEVNULL)
    return done.returncode == 0


def size() -> bool:
    heading("The ONNX Runtime image")
    built = toolkit.build("resnet50", variant="int8")
    model = toolkit.get("resnet50", variant="int8").size_bytes
    with connect() as engine:
        base = engine.client.images.get(built.base_image).attrs["Size"]
    added = built.size_bytes - base - model
    met = added <= MAX_ADDED_BYTES
    print(
        f"  adds {added / 1e6:.0f} MB to a base of {base / 1e6:.0f} MB and a model of "
        f"{model / 1e6:.0f} MB  at most 300: {'met' if met else 'MISSED'}"
    )
    return met


def main(data: Path) -> bool:
    return all(
        [size(), latency(), accuracy(data), one_cpu("--cpus", "1"), one_cpu("--cpuset", "0")]
    )


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1])) else 1)
