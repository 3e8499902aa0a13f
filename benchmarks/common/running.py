"""A side that stays loaded in a process of its own, and takes requests as lines of JSON."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Running:
    process: "subprocess.Popen[str]"

    def seconds(self, calls: Sequence[Sequence[str]]) -> float:
        return self._ask({"calls": calls})

    def save_answers(self, inputs: Sequence[str], file: Path) -> float:
        """Write the answers to `file`, and return the seconds that they took."""
        return self._ask({"inputs": inputs, "save": str(file)})

    def _ask(self, request: object) -> float:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


@contextmanager
def running(command: Sequence[object], log: Path) -> Iterator[Running]:
    pipes = {"text": True, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        log.open("a") as errors,
        subprocess.Popen([*map(str, command)], stderr=errors, **pipes) as process,
    ):
        yield Running(process)
