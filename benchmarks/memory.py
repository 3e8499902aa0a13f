"""The peak memory of `eval` and of calibration, with ten times as many images.

    python benchmarks/memory.py DATA

DATA holds imagenet/val and imagenet/calib. The figure is the sum over toolkit and its workers.
"""

import random
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from common.processes import measure_command
from common.ratios import interleave, print_heading, print_medians, print_ratio

import toolkit
from toolkit.data import read_images

FEW, MANY = 25, 250


def peak_bytes(*arguments: object) -> float:
    return measure_command([sys.executable, "-m", "toolkit", *arguments]).peak_bytes


def evaluate(data: Path, images: int) -> float:
    options = ["--variant", "float,int8", "--data", data / "imagenet/val", "--limit", images]
    return peak_bytes("eval", "resnet50", *options)


def calibrate(data: Path, images: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # The sample is new each time, or the store would already hold the result.
        for image in random.sample(read_images(data / "imagenet/calib").inputs, images):
            shutil.copy(image, folder)
        peak = peak_bytes("get", "resnet50", "--variant", "int8", "--calibration", folder)
        shutil.rmtree(toolkit.get("resnet50", variant="int8", calibration=folder).path)
    return peak


def main(data: Path) -> bool:
    toolkit.get("resnet50", variant="int8")
    passed = []
    for job in (evaluate, calibrate):
        print_heading(f"Peak memory to {job.__name__} resnet50")
        sizes = {"few": FEW, "copy": FEW, "many": MANY}
        peaks = interleave({name: partial(job, data, n) for name, n in sizes.items()}, rounds=3)
        print_medians(peaks, "MB", 1e-6)
        label = f"{MANY} images against {FEW}"
        passed.append(print_ratio(label, peaks["many"], peaks["few"], at_most=1.3))
        print_ratio(f"control: {FEW} against {FEW}", peaks["copy"], peaks["few"])
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
