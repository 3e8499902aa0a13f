"""The time of `toolkit apply` with nothing to do, which should be under 2 s.

python benchmarks/apply.py [--image]

The project has resnet50 and minilm in float and distilbert-sst2 in int8, for three targets, and a
folder of 20,000 photos as data. With --image it has an image too, which needs an engine.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from common.ratios import interleave, print_heading, print_medians, print_ratio
from PIL import Image
from programs.timing import seconds_of

TOOLKIT = str(Path(sys.executable).with_name("toolkit"))
LIMIT_SECONDS, FILES, TAG = 2.0, 20_000, "localhost/toolkit-benchmark:apply"
PROJECT = """
targets = ["zen3", "haswell", "broadwell"]

[models.photos]
source = "resnet50"
variant = "float"
data = "photos"

[models.sentiment]
source = "distilbert-sst2"
variant = "int8"
recipe = "plain"

[models.search]
source = "minilm"
"""


def write_project(folder: Path, has_image: bool) -> None:
    photo = BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(photo, "JPEG")
    (folder / "photos").mkdir()
    for number in range(FILES):
        (folder / "photos" / f"{number}.jpg").write_bytes(photo.getvalue())
    image = f'\n[image]\ntags = ["{TAG}"]\n' if has_image else ""
    (folder / "toolkit.toml").write_text(PROJECT + image)


def run(*arguments: object) -> str:
    command = [TOOLKIT, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def seconds_for_nothing(folder: Path, *flags: str) -> float:
    found = []
    seconds = seconds_of(lambda: found.append(run("apply", folder, "--json", *flags)))
    assert not json.loads(found[0])["changed"]
    return seconds


def main() -> bool:
    print_heading("apply with nothing to do")
    with tempfile.TemporaryDirectory() as name:
        write_project(folder := Path(name), "--image" in sys.argv)
        # A file's checksum is remembered only once the file is two seconds old.
        for _ in range(2):
            run("apply", folder)
            time.sleep(2)
        sides = {
            "apply": partial(seconds_for_nothing, folder),
            "copy": partial(seconds_for_nothing, folder),
            "apply --locked": partial(seconds_for_nothing, folder, "--locked"),
        }
        times = interleave(sides, rounds=10)
    print_medians(times)
    passed = []
    for side in ("apply", "apply --locked"):
        limit = [LIMIT_SECONDS] * len(times[side])
        passed.append(print_ratio(f"{side} against 2 s", times[side], limit, at_most=1))
    print_ratio("control: apply against its copy", times["copy"], times["apply"])
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
