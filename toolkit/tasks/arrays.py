"""A model with no known task: arrays in and out, scored by agreement with another form of it."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.batch_axes import batch_size, joined, sample_of
from toolkit.backends.checks.parity import read_cases
from toolkit.backends.checks.shapes import conform
from toolkit.bundle import Bundle
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples, Feed, holds_arrays
from toolkit.data.arrays import arrays_at, kept_arrays, list_arrays, unread_arrays
from toolkit.errors import InputError
from toolkit.tasks.base import Answer, LabelMap, Marks, Options, Prediction, Task
from toolkit.tasks.engine import Batch, Engine, fit_batch
from toolkit.tasks.raw_outputs import as_given

# A Result keeps so many of an output's positions, evenly spread.
_POSITIONS = 256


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
    compares_answers = False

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
        kept = tuple(kept_arrays(places, columns.keep)) if columns.keep else None
        return Feed.of(Examples(Path(arguments[0]), tuple(places), kept=kept))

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
        return ((at, self._fitted(arrays)) for at, arrays in self._as_saved(examples))

    def _as_saved(self, examples: Examples) -> Iterator[tuple[int, Tensors]]:
        order = sorted(range(len(examples)), key=lambda at: examples.inputs[at][0])
        samples = arrays_at((examples.inputs[at] for at in order), self.info.inputs)
        return zip(order, samples, strict=True)

    def _fitted(self, arrays: Tensors) -> Tensors:
        return conform(self.info, fit_batch(self.info, arrays))

    def posed(self, examples: Examples, label_map: LabelMap) -> Examples:
        self._warn_of_unread(examples, progress.warn)
        return examples

    def _warn_of_unread(self, examples: Examples, warn: Callable[[str], None]) -> None:
        kept = examples.kept[0] if examples.kept else ()
        for file, _ in examples.inputs[:1]:
            if warning := unread_arrays(Path(file), self.info.inputs, kept):
                warn(warning)

    def singly(self, examples: Examples) -> Iterator[Tensors]:
        return (tensors for _, tensors in self._by_file(examples))

    def together(self, examples: Examples) -> Tensors:
        samples = list(self.singly(examples))
        return joined(self.info, samples) if samples[1:] else samples[0]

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
        """`values` is the main output. A model that gives more has them all in `outputs`."""
        info, count, sizes = self.info, len(examples), {}
        self._warn_of_unread(examples, engine.warn_once)

        def batches() -> Iterator[Batch]:
            for at, arrays in self._as_saved(examples):
                sizes[at] = batch_size(info, arrays)
                yield [at], self._fitted(arrays)

        found: list[Prediction] = [{}] * count
        for (at,), outputs in engine.outputs(batches(), count, count):
            # A sample that fills a whole batch by itself owns all of each output.
            if sizes[at] == 1:
                size = info.fixed_batch or 1
                outputs = {k: sample_of(info, k, v, 0, size) for k, v in outputs.items()}
            found[at] = {"values": outputs[info.main_output.name]}
            if info.outputs[1:] or info.main_output.map_keys:
                found[at]["outputs"] = {s.name: as_given(s, outputs[s.name]) for s in info.outputs}
        return found

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        raise unknown_task(self.info.name)

    def decoded_outputs(self) -> dict[str, Kind]:
        return {}

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        """What the Result keeps of the main output: some positions' largest entries or values."""

        def answer(outputs: Tensors) -> Answer:
            values = _own_row(outputs[self.info.main_output.name])
            if values.dtype.kind == "U":
                values = np.array([zlib.crc32(text.encode()) for text in values.ravel()])
            if values.dtype.kind == "f" and values.ndim and values.shape[-1] > 1:
                values = np.where(np.isnan(values).any(-1), -1, values.argmax(-1))
            return values.ravel()[:: -(-values.size // _POSITIONS) or 1].tolist()

        return self._each(engine, examples, answer)

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        raise unknown_task()


def _own_row(output: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(output[0] if output.ndim and len(output) else output)
