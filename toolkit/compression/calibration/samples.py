"""The data that a user calibrates on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.checks.shapes import conform
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, count_arrays, holds_arrays, read_arrays
from toolkit.data.arrays import array_names, unread_arrays
from toolkit.errors import InputError
from toolkit.files import file_digest, value_digest
from toolkit.tasks import task_of
from toolkit.tasks.engine import fit_batch

# More would cost time and gain little. A text brings far fewer rows than an image.
MAX_SAMPLES, MAX_TEXTS = 1000, 6000
_MIN_TO_JOIN, _SHORT_TEXT = 200, 80


@dataclass(frozen=True)
class Calibration:
    """Calibration samples, which are read anew each time that they are needed."""

    path: Path
    count: int
    # None for ready-made arrays.
    examples: Examples | None = None
    # How many of the user's samples went into them.
    drawn: int = 0
    # Scales the work that pruning and fitting put in.
    effort: float = 1.0
    # The places of the samples in use, where that is not the first `count`.
    rows: tuple[int, ...] | None = None
    # The user's own samples, where `examples` were made by joining them.
    originals: Examples | None = None

    def __str__(self) -> str:
        return f"{self.drawn or self.count:,} samples of {self.path.name}"

    def first(self, count: int) -> "Calibration":
        return replace(self, count=count, drawn=0) if count < self.count else self

    def only(self, rows: Sequence[int]) -> "Calibration":
        """Return the samples at these ascending positions, still described as the whole set."""
        places = tuple(self.rows[row] if self.rows else row for row in rows)
        return replace(self, count=len(places), drawn=self.drawn or self.count, rows=places)

    def digest(self, bundle: Bundle) -> str:
        if (own := self.examples) is None:
            files = sorted(self.path.rglob("*.npz")) if self.path.is_dir() else [self.path]
            return value_digest([self.count, *map(file_digest, files)])
        if bundle.info.text:
            return value_digest([self.count, own.inputs, own.pairs, *sorted(own.options.items())])
        return value_digest([self.count, *task_of(bundle).digests(own)])

    def sample_digests(self, bundle: Bundle) -> list[str]:
        """Return the digests of the user's samples, as `tune` computes them for its data."""
        task, own = task_of(bundle), self.originals or self.examples
        if own is None and bundle.info.task:
            # Ready-made arrays cannot be matched with images or texts.
            return []
        return task.digests(own or task.read(self.path, Columns()))

    def inputs(self, bundle: Bundle) -> Iterator[Tensors]:
        """Yield one sample at a time, in shuffled order unless they are ready-made arrays."""
        if self.examples is None:
            rows: Iterable[Tensors] = read_arrays(self.path, bundle.info.inputs)
            if wanted := set(self.rows or ()):
                rows = (row for place, row in enumerate(rows) if place in wanted)
        else:
            examples = self.examples.shuffled()
            rows = task_of(bundle).singly(examples.take(self.rows) if self.rows else examples)
        return (
            conform(bundle.info, fit_batch(bundle.info, tensors))
            for tensors in islice(rows, self.count)
        )


def sample_limit(bundle: Bundle) -> int:
    return MAX_TEXTS if bundle.info.text else MAX_SAMPLES


def read_calibration(path: Path, bundle: Bundle, columns: Columns) -> Calibration:
    if holds_arrays(path):
        names, inputs = array_names(path), bundle.info.inputs
        if len(names) == len(inputs) == 1 and names[0] != inputs[0].name:
            raise InputError(
                f"The array in {path} is named {names[0]}, and the model takes {inputs[0]}.",
                "Save it under the input's name.",
            )
        if warning := unread_arrays(path, bundle.info.inputs):
            progress.warn(warning)
        return Calibration(path, min(count_arrays(path), MAX_SAMPLES))
    examples = task_of(bundle).read(path, columns)
    return calibration_of(examples, bundle)


def calibration_of(examples: Examples, bundle: Bundle) -> Calibration:
    drawn = examples.sample(sample_limit(bundle))
    used = _join_short_texts(drawn) if bundle.info.text else drawn
    originals = None if used is drawn else drawn
    return Calibration(examples.source, len(used), used, len(drawn), originals=originals)


def _join_short_texts(texts: Examples) -> Examples:
    """Join short texts in pairs. Alone, each gets a confident prediction, which hides errors."""
    inputs = texts.shuffled().inputs
    if texts.pairs or len(inputs) < _MIN_TO_JOIN or fmean(map(len, inputs)) > _SHORT_TEXT:
        return texts
    joined = tuple(" ".join(inputs[i : i + 2]) for i in range(0, len(inputs), 2))
    return Examples(texts.source, joined, options=texts.options)
