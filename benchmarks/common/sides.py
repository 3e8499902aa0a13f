"""The sides of a comparison, each of which runs in a process of its own."""

import json
import random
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
from common.ratios import PROGRAMS, Samples, interleave

import toolkit
from toolkit.backends import BACKENDS, Tensors
from toolkit.execution.ready import ready_environment
from toolkit.hardware import default_threads
from toolkit.models.sources.hub import download_pinned
from toolkit.models.sources.manifests import entries

THREADS = default_threads(toolkit.detect())
# The build that each peer needs. The others run in this environment.
_BUILDS = {"torch": "torch", "export": "torch", "openvino": "openvino"}


class Side(Protocol):
    def command(self, inputs: Path) -> list[str]:
        """Return the command of a program that answers as `programs/timing.py` describes."""


@dataclass(frozen=True)
class ModelSide:
    """A model on a runtime: `onnxruntime`, `openvino`, `torch`, `toolkit` or `toolkit:BACKEND`.

    `zero-shot:BACKEND` is toolkit's pipeline, whose inputs are a `text` and its `labels`.
    """

    kind: str
    model: Path

    def command(self, inputs: Path, last_argument: object = THREADS) -> list[str]:
        """Every side has its runtime in its own process, as toolkit has in an image."""
        kind, _, backend = self.kind.partition(":")
        if backend:
            python = python_in_build(backend)
        elif kind in _BUILDS:
            python = [ready_environment(BACKENDS[_BUILDS[kind]]).python]
        else:
            python = [sys.executable]
        arguments = PROGRAMS / "run_model.py", kind, self.model, inputs, last_argument
        return list(map(str, (*python, *arguments)))

    def answers(self, inputs: Path) -> list[int]:
        """Return the best class for each batch."""
        done = subprocess.run(
            self.command(inputs), input=b"answers\n", stdout=subprocess.PIPE, check=True
        )
        return json.loads(done.stdout)

    def outputs(self, inputs: Path) -> list[np.ndarray]:
        """Return each output, with the batches joined."""
        with tempfile.TemporaryDirectory() as folder:
            line = f"save {folder}/outputs.npz\n"
            subprocess.run(self.command(inputs), input=line.encode(), check=True)
            with np.load(f"{folder}/outputs.npz") as saved:
                return list(saved.values())


def python_in_build(backend: str) -> list[str]:
    """Return the command that starts Python with a backend's packages and variables."""
    return [sys.executable, "-m", "toolkit", "exec", "--backend", backend, "--", "python"]


def python_with(folder: Path, *packages: str) -> Path:
    """Return the Python of a peer's own environment, which is made on first use."""
    python = folder / "bin" / "python"
    if not (folder / "done").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "done").touch()
    return python


def save_batches(path: Path, batches: Iterable[Tensors]) -> Path:
    np.savez(path, **{f"{i}/{k}": v for i, batch in enumerate(batches) for k, v in batch.items()})
    return path


def checkpoint_of(name: str) -> Path:
    """Return the Hugging Face checkpoint of a model in the zoo."""
    entry = entries()[name]
    return download_pinned(entry.source, entry.revision, entry.files)


def plain_export(name: str, inputs: Path, folder: Path) -> Path:
    """Return the ONNX file that torch's exporter writes with its defaults."""
    plain = folder / f"{name}.onnx"
    if not plain.exists():
        command = ModelSide("export", checkpoint_of(name)).command(inputs, plain)
        subprocess.run(command, check=True, capture_output=True)
    return plain


def time_sides(sides: Mapping[str, Side], inputs: Path, rounds: int, seconds: float) -> Samples:
    """Start every side, and give each a turn of `seconds` in every round."""

    def take_turn(process: "subprocess.Popen[str]") -> float:
        print(seconds, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with ExitStack() as stack:
        turns = {}
        for name, side in sides.items():
            process = subprocess.Popen(
                side.command(inputs), text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            turns[name] = partial(take_turn, stack.enter_context(process))
            # The first turn only warms up.
            turns[name]()
        return interleave(turns, rounds)


def time_in_slices(
    sides: Mapping[str, Side], inputs: Path, rounds: int
) -> tuple[dict[str, list[list[float]]], dict[str, list[int]]]:
    """Run every batch once on each side, a slice of them in each round.

    Return each side's seconds for each batch of each round, and its best classes.
    """
    times: dict[str, list[list[float]]] = {name: [] for name in sides}
    answers: dict[str, list[int]] = {name: [] for name in sides}
    with ExitStack() as stack:
        pipes = {"text": True, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started = (
            (name, subprocess.Popen(side.command(inputs), **pipes)) for name, side in sides.items()
        )
        processes = [(name, stack.enter_context(process)) for name, process in started]
        # The first round, which is not counted, loads and warms up every side.
        for number, index in enumerate([0, *range(rounds)]):
            random.Random(number).shuffle(processes)
            for name, process in processes:
                print("slice", index, rounds, file=process.stdin, flush=True)
                seconds, classes = json.loads(process.stdout.readline())
                if number:
                    times[name].append(seconds)
                    answers[name] += classes
    return times, answers
