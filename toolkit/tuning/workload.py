"""A few batches that stand for the user's data, to time candidates on."""

from pathlib import Path

import numpy as np

from toolkit.backends import Tensors
from toolkit.backends.batch_axes import at_measured_size
from toolkit.backends.checks.parity import Case, write_cases
from toolkit.backends.checks.shapes import conform
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.processors.runner import fit_batch
from toolkit.tasks import task_of

_SAMPLED_BATCHES = 200
_MIN_BATCHES, _MAX_BATCHES = 3, 24
# The time that float may take to run all the batches once.
_CYCLE_SECONDS = 0.3


def write_workload(
    folder: Path, bundle: Bundle, examples: Examples, batch: int, sample_seconds: float
) -> None:
    """Write batches of rows in their own order, with padding, that span the sizes that occur.

    An axis for which `--shape` gave a size has that size instead.
    """
    task = task_of(bundle)
    drawn = 1 if task.processor.has_one_size else min(_SAMPLED_BATCHES, len(examples))

    def batch_at(index: int) -> Tensors:
        rows = [(index * batch + place) % len(examples) for place in range(batch)]
        tensors = at_measured_size(bundle.info, task.processor.batch(examples.take(rows)))
        return conform(bundle.info, fit_batch(bundle.info, tensors))

    batches = sorted(map(batch_at, range(drawn)), key=_size)
    count = min(
        max(round(_CYCLE_SECONDS / (sample_seconds * batch + 1e-9)), _MIN_BATCHES), _MAX_BATCHES
    )
    # The largest is the 99th percentile, so that a limit on that holds for long inputs too.
    shares = [*((np.arange(count - 1) + 0.5) / count), 0.99]
    shares = shares if _size(batches[0]) < _size(batches[-1]) else [0]
    folder.mkdir()
    write_cases(folder, [Case(batches[int(share * len(batches))], {}) for share in shares])


def _size(tensors: Tensors) -> int:
    return sum(value.size for value in tensors.values())
