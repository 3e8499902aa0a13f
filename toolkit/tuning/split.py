"""Splitting the user's data, so that no candidate is confirmed on data that made or chose it."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit import progress
from toolkit.bundle import Bundle
from toolkit.compression.calibration.samples import (
    Calibration,
    calibration_of,
    read_calibration,
    sample_limit,
)
from toolkit.data import Columns, DatasetSpec, Examples, holds_arrays
from toolkit.data.examples import concatenate
from toolkit.errors import InputError
from toolkit.files import value_digest
from toolkit.models.origin import Origin
from toolkit.models.steps.training_data import MAX_TRAINING_SAMPLES
from toolkit.tasks import task_of

MAX_SAMPLES = 12_000
MIN_SAMPLES = 6

_MADE_UP_ROWS = 3000


@dataclass(frozen=True)
class Part:
    examples: Examples
    # The examples' row numbers in the data, counting from 0.
    rows: tuple[int, ...]
    digests: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: slice) -> "Part":
        return self.take(range(len(self))[indices])

    def take(self, indices: Sequence[int]) -> "Part":
        rows, digests = [self.rows[at] for at in indices], [self.digests[at] for at in indices]
        return Part(self.examples.take(indices), tuple(rows), tuple(digests))

    def __add__(self, later: "Part") -> "Part":
        examples = concatenate([self.examples, later.examples])
        return Part(examples, self.rows + later.rows, self.digests + later.digests)

    @property
    def digest(self) -> str:
        return value_digest(self.digests)


@dataclass(frozen=True)
class Parts:
    """The data to search on, to confirm on and to calibrate on. No sample is in two parts."""

    search: Part
    confirm: Part
    calibration: Calibration
    # The rows of the data that calibrate, if any do.
    calibration_rows: tuple[int, ...]
    # How many calibration samples were left out, as the data has them too.
    overlap: int
    # All the samples that may train a student. Ready-made arrays for a task give none.
    training: Examples | None = None
    # Queries that did not fit the budget in full, on which a reranker's first stage is checked.
    spare: Part | None = None


def read_examples(origin: Origin, data: DatasetSpec) -> Examples:
    """Read the user's data. For an estimator that is given none, make up rows."""
    task = origin.task_type()
    asked = {**task.tune_options, **data.task_options}
    if data.source is not None:
        return task.read_for_tuning(data.path, data.columns, asked)
    if task.has_variants:
        raise InputError(
            f"Tuning {origin.name} needs --data.", "Give it typical inputs, best with labels."
        )
    with tempfile.TemporaryDirectory() as folder:
        path = task_of(origin.bundle(origin.native)).processor.write_sample(
            Path(folder), _MADE_UP_ROWS, None
        )
        return replace(task.read(path, Columns(), asked), source=Path("made-up rows"))


def split(bundle: Bundle, data: Examples, calibration: DatasetSpec | None, seed: int) -> Parts:
    """Split `data` at random. Each part is shuffled, so its first rows are a fair sample too."""
    order = data.random_order(seed)
    rows, spare = order[:MAX_SAMPLES], order[MAX_SAMPLES : MAX_SAMPLES + MAX_TRAINING_SAMPLES]
    digests = dict(zip(rows, task_of(bundle).processor.digests(data.take(rows)), strict=True))
    # Copies of one input stay together, or the search would have seen what confirms it.
    copies = defaultdict(list)
    for row in rows:
        copies[digests[row]].append(row)
    if len(copies) < MIN_SAMPLES:
        raise InputError(
            f"Tuning needs at least {MIN_SAMPLES} different samples, and {data.source} has "
            f"{len(copies)}.",
            "Give --data some hundreds, or better some thousands.",
        )
    given, training, overlap = None, None, 0
    if calibration is not None:
        given, training, overlap = _without_overlap(bundle, calibration, data, set(copies))
    groups, count = list(copies.values()), 2 if given else 3
    if keys := task_of(bundle).groups_to_keep(data):
        together = defaultdict[Hashable, list[int]](list)
        for group in groups:
            together[keys[group[0]]] += group
        groups = list(together.values()) if len(together) >= MIN_SAMPLES else groups

    def part(index: int) -> Part:
        own = [row for group in groups[index::count] for row in group]
        return Part(data.take(own), tuple(own), tuple(digests[row] for row in own))

    if given:
        return Parts(part(1), part(0), given, (), overlap, training)
    third, task = part(2), task_of(bundle).for_data(data)
    spare_digests = task.processor.digests(data.take(spare))
    unscored = (row for row, own in zip(spare, spare_digests, strict=True) if own not in copies)
    training = task.model_inputs(data.take([*third.rows, *unscored]))
    samples = calibration_of(task.model_inputs(third.examples), bundle)
    return Parts(part(1), part(0), samples, third.rows, overlap, training)


def _without_overlap(
    bundle: Bundle, data: DatasetSpec, like: Examples, scored: set[str]
) -> tuple[Calibration | None, Examples | None, int]:
    """Return samples to calibrate and to train on that are not scored, and how many others were."""
    path, columns, task = data.path, data.columns, task_of(bundle)
    if holds_arrays(path) and bundle.info.task:
        return read_calibration(path, bundle, columns), None, 0
    limit = MAX_TRAINING_SAMPLES if task.processor.tokenizes else sample_limit(bundle)
    examples = task.read(path, columns, like.options).sample(limit)
    # Where queries are scored, a pair overlaps with them if it has one of those queries.
    digests = task.processor.digests(replace(examples, pairs=None) if like.corpus else examples)
    own = examples.take([row for row, digest in enumerate(digests) if digest not in scored])
    is_enough = len(own) >= min(len(examples), sample_limit(bundle), len(scored) // 3)
    if overlap := len(examples) - len(own):
        progress.warn(
            f"--calibration and --data overlap: {overlap:,} of {len(examples):,} calibration "
            "samples are in both. "
            + ("They do not calibrate." if is_enough else "A third of --data calibrates instead.")
        )
    return (calibration_of(own, bundle), own, overlap) if is_enough else (None, None, overlap)
