"""Racing contenders, each in a process of its own."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from harness import interleave

import toolkit
from toolkit.backends import BACKENDS, Tensors
from toolkit.execution.ready import ready_environment
from toolkit.hardware import default_threads
from toolkit.models.sources.hub import download_pinned
from toolkit.models.sources.manifests import entries

CONTENDER = Path(__file__).with_name("contender.py")
THREADS = default_threads(toolkit.detect())


class Startable(Protocol):
    def command(self, inputs: Path) -> list[str]: ...


@dataclass(frozen=True)
class Side:
    kind: str
    model: Path

    def command(self, inputs: Path, last: object = THREADS) -> list[str]:
        """Every side has its runtime in its own process, as toolkit has in an image."""
        kind, _, backend = self.kind.partition(":")
        build = {"torch": "torch", "export": "torch", "openvino": "openvino"}.get(kind)
        python = [ready_environment(BACKENDS[build]).python if build else sys.executable]
        python += ["-m", "toolkit", "exec", "--backend", backend, "--", "python"] if backend else []
        return [str(part) for part in (*python, CONTENDER, kind, self.model, inputs, last)]

    def answers(self, inputs: Path) -> list[int]:
        done = subprocess.run(
            self.command(inputs), input=b"answers\n", stdout=subprocess.PIPE, check=True
        )
        return json.loads(done.stdout)

    def outputs(self, inputs: Path) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            line = f"save {folder}/outputs.npz\n"
            subprocess.run(self.command(inputs), input=line.encode(), check=True)
            with np.load(f"{folder}/outputs.npz") as saved:
                return list(saved.values())


def save_batches(path: Path, batches: Iterable[Tensors]) -> Path:
    np.savez(path, **{f"{i}/{k}": v for i, batch in enumerate(batches) for k, v in batch.items()})
    return path


def checkpoint_of(name: str) -> Path:
    entry = entries()[name]
    return download_pinned(entry.source, entry.revision, entry.files)


def plain_export(name: str, inputs: Path, folder: Path) -> Path:
    plain = folder / f"{name}.onnx"
    if not plain.exists():
        command = Side("export", checkpoint_of(name)).command(inputs, plain)
        subprocess.run(command, check=True, capture_output=True)
    return plain


def race(
    sides: Mapping[str, Startable], inputs: Path, rounds: int, seconds: float
) -> dict[str, list[float]]:
    def turn(process: "subprocess.Popen[str]") -> float:
        assert process.stdin and process.stdout
        print(seconds, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with ExitStack() as stack:
        turns = {}
        for name, side in sides.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(side.command(inputs), text=True, **pipes)
            turns[name] = partial(turn, stack.enter_context(process))
            turns[name]()
        return interleave(turns, rounds)


def print_medians(times: Mapping[str, list[float]]) -> None:
    medians = (f"{name} {1000 * statistics.median(t):.3g} ms" for name, t in times.items())
    print(f"  {', '.join(medians)}")
