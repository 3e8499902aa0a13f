"""Compare this checkout's speed, memory and accuracy with those of another commit.

    python benchmarks/against_commit.py BASE DATA WORK --prepare
    python benchmarks/against_commit.py BASE DATA WORK --json figures.json

BASE is a git revision or the folder of another checkout. DATA holds the data sets. WORK keeps each
side's builds and models between runs. The first command does all that is not timed, and the second
needs an idle machine. It exits with 1 if a figure is surely worse or could not be measured.
"""

import argparse
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from commits.checkouts import REPOSITORY, open_checkout
from commits.figures import HEADER
from commits.groups import DEFAULT_GROUPS, GROUPS
from commits.inputs import Inputs

import toolkit
from toolkit.files import strict_json, write_atomically
from toolkit.protocol.memory import keep_freed_memory


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("base", metavar="BASE")
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--prepare", action="store_true", help="do only what is not timed")
    optional = ", ".join(name for name in GROUPS if name not in DEFAULT_GROUPS)
    parser.add_argument(
        "--groups",
        nargs="+",
        choices=GROUPS,
        default=list(DEFAULT_GROUPS),
        metavar="GROUP",
        help=f"by default {', '.join(DEFAULT_GROUPS)}; there are also {optional}",
    )
    parser.add_argument(
        "--match", default="", metavar="TEXT", help="run only benchmarks with this in their name"
    )
    parser.add_argument(
        "--scale", type=float, default=1, help="multiply the time that each benchmark may take"
    )
    parser.add_argument(
        "--tolerance", type=float, default=3, help="the percent by which a figure may be worse"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if not (options.data / "sst2").is_dir():
        parser.error(f"{options.data} does not hold the data sets; see docs/benchmarks.md")
    return options


def main(options: argparse.Namespace) -> bool:
    """Prepare or measure the chosen benchmarks, and return whether none failed or got worse."""
    work, began = options.work.resolve(), time.monotonic()
    base, new = open_checkout(options.base, work), open_checkout(REPOSITORY, work)
    inputs = Inputs(options.data.resolve(), work / "inputs")
    benchmarks = [
        (group, benchmark)
        for group in options.groups
        for benchmark in GROUPS[group](inputs)
        if options.match in benchmark.name
    ]
    if not benchmarks:
        sys.exit(f"No benchmark in these groups has {options.match!r} in its name.")
    machine = toolkit.detect().summary()
    print(f"base: {options.base} in {base.source}\nnew: {REPOSITORY} in {new.source}\n{machine}")
    if not options.prepare:
        print(f"\n{HEADER}", flush=True)

    figures, failures = [], {}
    for group, benchmark in benchmarks:
        try:
            benchmark.prepare(base, new)
            if options.prepare:
                continue
            for figure in benchmark.measure(base, new, options.scale):
                print(figure.line(options.tolerance), flush=True)
                verdict = figure.verdict(options.tolerance)
                figures.append({"group": group, **asdict(figure), "verdict": verdict})
        except (subprocess.CalledProcessError, toolkit.ToolkitError) as error:
            failures[benchmark.name] = f"{error}\n{getattr(error, 'stderr', '')[-1000:]}"
            print(f"{benchmark.name} FAILED: {failures[benchmark.name]}", flush=True)
        if options.json:
            sides = {"base": options.base, "machine": machine, "tolerance": options.tolerance}
            result = {**sides, "figures": figures, "failures": failures}
            write_atomically(options.json, strict_json(result, indent=2))

    verdicts = [figure["verdict"] for figure in figures]
    counts = [f"{verdicts.count(name)} {name}" for name in dict.fromkeys(verdicts)]
    minutes = (time.monotonic() - began) / 60
    print(f"\n{', '.join([*counts, f'{len(failures)} failed'])}, in {minutes:.1f} minutes")
    return not failures and "WORSE" not in verdicts


if __name__ == "__main__":
    # This process is the client of the servers, and should be as quick as `toolkit bench --url`.
    keep_freed_memory()
    sys.exit(not main(parse_arguments()))
