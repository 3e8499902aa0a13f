"""Peak memory of eval and of calibration at ten times the photos.

    python benchmarks/memory.py DATA

DATA holds imagenet/val and imagenet/calib. The figure is the sum over toolkit and its workers.
"""

import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from harness import heading, interleave, report

import toolkit
from toolkit.data import read_images

FEW, MANY = 25, 250


def peak_bytes(*arguments: object, **options: Any) -> float:
    return peak_of([sys.executable, "-m", "toolkit", *map(str, arguments)], **options)


def peak_of(
    command: list, every: float = 0.02, log: Any = subprocess.DEVNULL, cwd: Any = None
) -> float:
    peak = 0
    with psutil.Popen(command, stdout=log, stderr=log, cwd=cwd) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(every)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def evaluate(data: Path, photos: int) -> float:
    options = ["--variant", "float,int8", "--data", data / "imagenet/val", "--limit", photos]
    return peak_bytes("eval", "resnet50", *options)


def calibrate(data: Path, photos: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # A new sample each time, or the store would answer from the last run.
        for photo in random.sample(read_images(data / "imagenet/calib").inputs, photos):
            shutil.copy(photo, folder)
        peak = peak_bytes("get", "resnet50", "--variant", "int8", "--calibration", folder)
        shutil.rmtree(toolkit.get("resnet50", variant="int8", calibration=folder).path)
    return peak


def main(data: Path) -> bool:
    toolkit.get("resnet50", variant="int8")
    met = []
    for job in (evaluate, calibrate):
        heading(f"Peak memory to {job.__name__} resnet50")
        sizes = {"few": FEW, "copy": FEW, "many": MANY}
        peaks = interleave({name: partial(job, data, n) for name, n in sizes.items()}, rounds=3)
        print(
            "  " + ", ".join(f"{n} {statistics.median(p) / 1e6:.0f} MB" for n, p in peaks.items())
        )
        met.append(report(f"{MANY} photos against {FEW}", peaks["many"], peaks["few"], at_most=1.3))
        report(f"control: {FEW} against {FEW}", peaks["copy"], peaks["few"])
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1])) else 1)
