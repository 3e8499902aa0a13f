"""The data that a user calibrates on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.checks.shapes import conform
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, count_arrays, holds_arrays, read_arrays
from toolkit.data.arrays import array_names, unread_arrays
from toolkit.errors import InputError
from toolkit.files import file_digest, value_digest
from toolkit.processors.arrays import ArraysProcessor
from toolkit.processors.runner import fit_batch
from toolkit.tasks import task_of, task_type_of

# An input of more values than the first figure is large. Ranges need only the second in all.
_LARGE_VALUES, _RANGE_VALUES, _MIN_RANGE_SAMPLES = 10**6, 5 * 10**7, 16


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

    def for_ranges(self, bundle: Bundle) -> "Calibration":
        """Return the samples to measure ranges on. A few large images give values enough."""
        values = sum(own.size for own in next(self.inputs(bundle)).values())
        if values <= _LARGE_VALUES:
            return self
        return self.first(max(_RANGE_VALUES // values, _MIN_RANGE_SAMPLES))

    def only(self, rows: Sequence[int]) -> "Calibration":
        """Return the samples at these ascending positions, still described as the whole set."""
        places = tuple(self.rows[row] if self.rows else row for row in rows)
        return replace(self, count=len(places), drawn=self.drawn or self.count, rows=places)

    def digest(self, bundle: Bundle) -> str:
        if (own := self.examples) is None:
            files = sorted(self.path.rglob("*.npz")) if self.path.is_dir() else [self.path]
            return value_digest([self.count, *map(file_digest, files)])
        processor = task_of(bundle).processor
        content = processor.exact_content(own) or processor.digests(own)
        return value_digest([self.count, *content])

    def sample_digests(self, bundle: Bundle) -> list[str]:
        """Return the digests of the user's samples, as `tune` computes them for its data."""
        task, own = task_of(bundle), self.originals or self.examples
        if own is None and bundle.info.task:
            # Ready-made arrays cannot be matched with images or texts.
            return []
        return task.processor.digests(own or task.read(self.path, Columns()))

    def inputs(self, bundle: Bundle) -> Iterator[Tensors]:
        """Yield one sample at a time, in shuffled order unless they are ready-made arrays."""
        if self.examples is None:
            rows: Iterable[Tensors] = read_arrays(self.path, bundle.info.inputs)
            if wanted := set(self.rows or ()):
                rows = (row for place, row in enumerate(rows) if place in wanted)
        else:
            examples = self.examples.shuffled()
            rows = task_of(bundle).processor.single_rows(
                examples.take(self.rows) if self.rows else examples
            )
        return (
            conform(bundle.info, fit_batch(bundle.info, tensors))
            for tensors in islice(rows, self.count)
        )


def sample_limit(bundle: Bundle) -> int:
    return task_type_of(bundle.info).processor_type.max_calibration_samples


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
        return Calibration(path, min(count_arrays(path), ArraysProcessor.max_calibration_samples))
    examples = task_of(bundle).read(path, columns)
    return calibration_of(examples, bundle)


def calibration_of(examples: Examples, bundle: Bundle) -> Calibration:
    drawn = examples.sample(sample_limit(bundle))
    used = task_of(bundle).processor.for_calibration(drawn)
    originals = None if used is drawn else drawn
    return Calibration(examples.source, len(used), used, len(drawn), originals=originals)
