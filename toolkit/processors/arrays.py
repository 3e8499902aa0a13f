"""The processor for ready-made arrays in .npz and .npy files."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.backends import Tensors
from toolkit.backends.batch_axes import joined
from toolkit.backends.checks.shapes import conform
from toolkit.data import Columns, Examples, Feed, holds_arrays
from toolkit.data.arrays import arrays_at, kept_arrays, list_arrays, unread_arrays
from toolkit.processors.base import Processor, unknown_task
from toolkit.processors.runner import fit_batch


class ArraysProcessor(Processor):
    """Each example is a file's path and the index of a sample in that file."""

    calibration_hint = (
        "an .npz file of typical inputs, or images or texts together with --preprocess"
    )

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        if not holds_arrays(path):
            raise unknown_task()
        return Examples(path, tuple(list_arrays(path)))

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        samples = [sample for path in arguments for sample in cls.read(Path(path), columns).inputs]
        kept = tuple(kept_arrays(samples, columns.keep)) if columns.keep else None
        return Feed.of(Examples(Path(arguments[0]), tuple(samples), kept=kept))

    def display_inputs(self, examples: Examples) -> Sequence[Any]:
        return [f"{file}[{row}]" for file, row in examples.inputs]

    def digests(self, examples: Examples) -> list[str]:
        digests = [""] * len(examples)
        for index, arrays in self.load(examples):
            content = b"".join(map(np.ndarray.tobytes, self.fit(arrays).values()))
            digests[index] = hashlib.sha256(content).hexdigest()
        return digests

    def with_paths(self, examples: Examples, convert: Callable[[Path], Path]) -> Examples:
        files = {file: str(convert(Path(file))) for file in {file for file, _ in examples.inputs}}
        return replace(examples, inputs=tuple((files[file], row) for file, row in examples.inputs))

    def load(self, examples: Examples) -> Iterator[tuple[int, Tensors]]:
        """Yield each sample as it was saved, with its index. Each file is read only once."""
        order = sorted(range(len(examples)), key=lambda index: examples.inputs[index][0])
        samples = arrays_at((examples.inputs[index] for index in order), self.info.inputs)
        return zip(order, samples, strict=True)

    def fit(self, arrays: Tensors) -> Tensors:
        """Give a sample the batch size and the types that the model takes."""
        return conform(self.info, fit_batch(self.info, arrays))

    def warn_of_unread(self, examples: Examples, warn: Callable[[str], None]) -> None:
        kept = examples.kept[0] if examples.kept else ()
        for file, _ in examples.inputs[:1]:
            if warning := unread_arrays(Path(file), self.info.inputs, kept):
                warn(warning)

    def single_rows(self, examples: Examples) -> Iterator[Tensors]:
        return (self.fit(arrays) for _, arrays in self.load(examples))

    def batch(self, examples: Examples) -> Tensors:
        samples = list(self.single_rows(examples))
        return joined(self.info, samples) if len(samples) > 1 else samples[0]
