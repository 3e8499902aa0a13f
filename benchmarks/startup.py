"""The time of `toolkit --help` and `toolkit detect` against `python -m cpuinfo`.

python benchmarks/startup.py
"""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from harness import heading, interleave, report

TOOLKIT = str(Path(sys.executable).with_name("toolkit"))
PEER = [sys.executable, "-m", "cpuinfo"]
COMMANDS = {"toolkit --help": [TOOLKIT, "--help"], "toolkit detect": [TOOLKIT, "detect"]}


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> bool:
    heading("Start-up time against python -m cpuinfo")
    commands = {**COMMANDS, "cpuinfo": PEER, "copy": PEER}
    times = interleave({name: partial(seconds, c) for name, c in commands.items()}, rounds=12)
    print("  " + ", ".join(f"{name} {statistics.median(t):.2f} s" for name, t in times.items()))
    met = [report(name, times[name], times["cpuinfo"], at_most=1 / 3) for name in COMMANDS]
    report("control: cpuinfo against its copy", times["copy"], times["cpuinfo"])
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
