"""The time of `toolkit --help` and `toolkit detect` against `python -m cpuinfo`.

python benchmarks/startup.py
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

from common.ratios import interleave, print_heading, print_medians, print_ratio
from programs.timing import seconds_of

TOOLKIT = str(Path(sys.executable).with_name("toolkit"))
PEER = [sys.executable, "-m", "cpuinfo"]
COMMANDS = {"toolkit --help": [TOOLKIT, "--help"], "toolkit detect": [TOOLKIT, "detect"]}


def seconds(command: list[str]) -> float:
    return seconds_of(lambda: subprocess.run(command, check=True, capture_output=True))


def main() -> bool:
    print_heading("Start-up time against python -m cpuinfo")
    commands = {**COMMANDS, "cpuinfo": PEER, "copy": PEER}
    times = interleave({name: partial(seconds, c) for name, c in commands.items()}, rounds=12)
    print_medians(times)
    passed = [print_ratio(name, times[name], times["cpuinfo"], at_most=1 / 3) for name in COMMANDS]
    print_ratio("control: cpuinfo against its copy", times["copy"], times["cpuinfo"])
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
