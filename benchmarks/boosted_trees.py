"""Tuned boosted trees against their library's fastest `predict`, and against TL2cgen alone.

    python benchmarks/boosted_trees.py --work FOLDER [--prepare] [LIBRARY ...]

The models are fitted, tuned and compiled once, and kept in FOLDER. `--prepare` stops after that.
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from common.ratios import PROGRAMS, interleave, print_heading, print_medians, print_ratio
from common.sides import THREADS

import toolkit
from toolkit.backends import BACKENDS
from toolkit.execution.ready import ready_environment

FILES = {"xgboost": "xgboost.json", "lightgbm": "lightgbm.txt", "catboost": "catboost.cbm"}
# For each number of rows: the lowest speed-up that is within bounds, and the number of rounds.
SIZES = {1: (5, 12), 100_000: (2, 5)}
SECONDS = 0.15


def command(build: str | None, *arguments: object) -> list[str]:
    python = ready_environment(BACKENDS[build]).python if build else sys.executable
    return list(map(str, (python, PROGRAMS / "run_trees.py", *arguments)))


def prepared_sides(library: str, work: Path) -> dict[str, list[str]]:
    """Return each side's command. One Bundle, tuned with the defaults, serves both sizes."""
    model, tuned = work / FILES[library], work / f"{library}-tuned"
    if not model.exists():
        subprocess.run(command(library, "fit", library, model), check=True)
    if not tuned.exists():
        toolkit.tune(model, output=tuned)
    own = command(library, "library", library, model, THREADS)
    sides = {
        "toolkit": command(None, "toolkit", library, tuned, THREADS),
        library: own,
        "copy": own,
    }
    if library == "catboost":
        # TL2cgen cannot read CatBoost's models. CatBoost is fastest on rows stored by column.
        sides["by columns"] = command(library, "by-columns", library, model, THREADS)
    elif not BACKENDS["tl2cgen"].build.unsuited(toolkit.detect()):
        sides["TL2cgen"] = command("tl2cgen", "tl2cgen", library, model, THREADS)
        subprocess.run(sides["TL2cgen"], input=b"", check=True)
    return sides


def ask(process: "subprocess.Popen[str]", request: str) -> float:
    print(request, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(library: str, sides: dict[str, list[str]], work: Path) -> bool:
    backend, passed = toolkit.get(work / f"{library}-tuned").bundle.info.tuning.backend, True
    with ExitStack() as stack:
        pipes = {"text": True, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = {
            side: stack.enter_context(subprocess.Popen(own, **pipes)) for side, own in sides.items()
        }
        # This also warms every side up.
        labels = {}
        for side, process in processes.items():
            ask(process, f"save {work}/labels.npy")
            labels[side] = np.load(work / "labels.npy")
        for rows, (min_speedup, rounds) in SIZES.items():
            print_heading(f"{library}, {rows:,} x 50, tuned: {backend}, {THREADS} threads")
            turns = {
                side: partial(ask, own, f"{rows} {SECONDS}") for side, own in processes.items()
            }
            times = interleave(turns, rounds)
            print_medians(times)
            print_ratio(f"control: {library}'s copy", times["copy"], times[library])
            bounds = {library: min_speedup, "by columns": min_speedup, "TL2cgen": 1}
            for side in filter(times.__contains__, bounds):
                passed &= print_ratio(
                    f"speed against {side}", times[side], times["toolkit"], at_least=bounds[side]
                )
    wrong = int((labels["toolkit"] != labels[library]).sum())
    print(f"  {wrong} of {len(labels[library]):,} labels differ")
    return passed and not wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("libraries", nargs="*", default=list(FILES), metavar="LIBRARY")
    parser.add_argument("--work", type=Path, required=True, help="the folder for the models")
    parser.add_argument("--prepare", action="store_true", help="make the models, and time nothing")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    prepared = {library: prepared_sides(library, options.work) for library in options.libraries}
    if not options.prepare:
        passed = [compare(library, sides, options.work) for library, sides in prepared.items()]
        sys.exit(not all(passed))
