"""A model with no known task: arrays in and out, scored by agreement with another form of it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.reference import read_cases
from toolkit.backends.shapes import conform
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, Feed, holds_arrays
from toolkit.data.arrays import arrays_at, list_arrays
from toolkit.errors import InputError
from toolkit.tasks.base import Answer, LabelMap, Marks, Options, Prediction, Task
from toolkit.tasks.engine import Engine, fit_batch

# So many of an output's positions are compared, evenly spread.
_POSITIONS = 256
# Lone values agree within this share of their spread over the data.
_NEAR = 0.05


def unknown_task(name: str = "this model") -> InputError:
    return InputError(
        f"It is not known how to prepare data for {name}.",
        "Give --task and --preprocess (and --labels for the names of its classes), or ready-made "
        "inputs in an .npz file.",
    )


class Arrays(Task):
    name = "arrays"
    metrics = ("agreement",)
    options: ClassVar[type[Options]] = Options
    needs_labels = False

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.can_batch = bundle.info.fixed_batch is None

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        if not holds_arrays(path):
            raise unknown_task()
        return Examples(path, tuple(list_arrays(path)))

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        places = [own for path in arguments for own in cls.read(Path(path), columns).inputs]
        return Feed.of(Examples(Path(arguments[0]), tuple(places)))

    def check(self) -> None:
        pass

    def shown(self, examples: Examples) -> Sequence[Any]:
        return [f"{file}[{row}]" for file, row in examples.inputs]

    def digests(self, examples: Examples) -> list[str]:
        found = {
            at: hashlib.sha256(b"".join(map(np.ndarray.tobytes, own.values()))).hexdigest()
            for at, own in self._by_file(examples)
        }
        return [found[at] for at in range(len(examples))]

    def moved(self, examples: Examples, move: Callable[[Path], Path]) -> Examples:
        files = {file: str(move(Path(file))) for file in {file for file, _ in examples.inputs}}
        return replace(examples, inputs=tuple((files[file], row) for file, row in examples.inputs))

    def _by_file(self, examples: Examples) -> Iterator[tuple[int, Tensors]]:
        """Each sample with its position, in an order that reads each file once."""
        order = sorted(range(len(examples)), key=lambda at: examples.inputs[at][0])
        for at, arrays in zip(order, arrays_at(examples.inputs[at] for at in order), strict=True):
            # A lone array is a lone input, whatever its name.
            if len(arrays) == len(self.info.inputs) == 1:
                arrays = {self.info.inputs[0].name: next(iter(arrays.values()))}
            yield at, conform(self.info, fit_batch(self.info, arrays))

    def singly(self, examples: Examples) -> Iterator[Tensors]:
        return (tensors for _, tensors in self._by_file(examples))

    def together(self, examples: Examples) -> Tensors:
        rows = list(self.singly(examples))
        return {name: np.concatenate([row[name][:1] for row in rows]) for name in rows[0]}

    def reference_inputs(self) -> list[Tensors]:
        return [case.inputs for case in read_cases(self.bundle.path)]

    def write_sample(
        self, folder: Path, count: int, length: int | None
    ) -> tuple[Path, dict[str, Any]]:
        raise unknown_task(self.info.name)

    def _each(
        self, engine: Engine, examples: Examples, keep: Callable[[Tensors], Any]
    ) -> list[Any]:
        batches, count = (([at], own) for at, own in self._by_file(examples)), len(examples)
        found = {rows[0]: keep(outputs) for rows, outputs in engine.outputs(batches, count, count)}
        return [found[at] for at in range(count)]

    def predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        name = self.info.main_output.name
        return self._each(engine, examples, lambda outputs: {"values": _own_row(outputs[name])})

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        raise unknown_task(self.info.name)

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        """At each position, which entry of the last axis is largest; or else the value itself."""

        def answer(outputs: Tensors) -> Answer:
            values = _own_row(outputs[self.info.main_output.name])
            if values.dtype.kind == "f" and values.ndim and values.shape[-1] > 1:
                values = np.where(np.isnan(values).any(-1), -1, values.argmax(-1))
            return values.ravel()[:: -(-values.size // _POSITIONS) or 1].tolist()

        return self._each(engine, examples, answer)

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        wanted = np.concatenate(expected)
        margin = _NEAR * np.nanstd(wanted) if wanted.dtype.kind == "f" else 0
        shares = np.array(
            [
                np.isclose(ours, theirs, 0, margin).mean() if len(ours) == len(theirs) else 0
                for ours, theirs in zip(answers, expected, strict=True)
            ]
        )
        return {"agreement": Marks(shares > 0 if len(wanted) == len(expected) else shares)}


def _own_row(output: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(output[0] if output.ndim else output)
