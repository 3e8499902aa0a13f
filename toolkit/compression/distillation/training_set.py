"""A training set: the user's unlabelled inputs, and the outputs that a teacher gave for them.

It is a list of cases, each with all the rows of one shape, so no batch needs padding.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import BACKENDS, Settings, Tensors
from toolkit.backends.checks.loading import blaming_the_model, open_checked
from toolkit.backends.checks.parity import Case, write_cases
from toolkit.backends.checks.shapes import conform
from toolkit.backends.early_answers import gives_probabilities, to_logits
from toolkit.bundle import Bundle, BundleInfo
from toolkit.compression.distillation.augmentation import TextAugmenter
from toolkit.data import Examples
from toolkit.data.examples import concatenate
from toolkit.errors import InputError
from toolkit.hardware import default_threads, detect
from toolkit.processors.runner import BatchRunner
from toolkit.tasks import Task, task_of

# The output that marks the user's own rows among the augmented ones.
IS_ORIGINAL = "toolkit.is_original"

# Labelling stops at so many rows for each of the user's, or at so many rows or bytes in all.
_MAX_ROWS_EACH, _MAX_ROWS, _MAX_BYTES = 12, 200_000, 500_000_000
# While the user's texts last, they are this share of the rows.
_ORIGINAL_SHARE = 0.7
_FIRST_CHUNK, _MAX_CHUNK, _CHUNK_SECONDS = 16, 4096, 10.0
# The values in one call's first input, which for texts are tokens.
_CALL_VALUES = 512
_MIN_CLASS_ROWS, _MIN_BATCH = 5, 4


def write_training_set(teacher: Bundle, examples: Examples, seconds: float, folder: Path) -> None:
    """Label examples, and variations of texts, for at most `seconds`. This is a job."""
    task, cores = task_of(teacher), default_threads(detect())
    # One core for each call wastes least, since no thread waits for another.
    session = open_checked(teacher, BACKENDS["onnxruntime"], Settings(1))
    runner = BatchRunner(teacher.info, session, parallel_calls=cores)
    supply, cases = _Supply(examples, task.processor.tokenizes), list[Case]()
    began, size, used_bytes = time.monotonic(), _FIRST_CHUNK, 0
    with (
        blaming_the_model(f"run {teacher.info.name} on {examples.source.name}"),
        progress.step("Running the model on the samples", seconds) as advance,
    ):
        while size and used_bytes < _MAX_BYTES and (chunk := supply.take(size)):
            chunk_began = time.monotonic()
            found = list(_label(task, runner, *chunk))
            cases += found
            chunk_bytes = sum(a.nbytes for c in found for a in {**c.inputs, **c.outputs}.values())
            used_bytes, spent = used_bytes + chunk_bytes, time.monotonic() - chunk_began
            advance(spent)
            left = min(seconds - (time.monotonic() - began), _CHUNK_SECONDS)
            growth = min(left / spent, _MAX_BYTES / 8 / chunk_bytes)
            size = min(max(int(len(chunk[0]) * growth), 0), _MAX_CHUNK)
    write_cases(folder, by_shape(cases))


class _Supply:
    """Hands out the user's examples in a random order, mixed with variations if they are texts."""

    def __init__(self, examples: Examples, are_texts: bool) -> None:
        self._examples = replace(examples, labels=None, kept=None, lines=None).shuffled()
        self._augmenter = TextAugmenter(self._examples.inputs) if are_texts else None
        self._limit = min(len(examples) * (_MAX_ROWS_EACH if are_texts else 1), _MAX_ROWS)
        self._originals = self._variations = 0

    def take(self, size: int) -> tuple[Examples, int] | None:
        """Return the next examples, and how many at their start are the user's own."""
        examples, size = self._examples, min(size, self._limit - self._originals - self._variations)
        if size <= 0:
            return None
        share = _ORIGINAL_SHARE if self._augmenter else 1
        rows = range(len(examples))[self._originals : self._originals + round(share * size)]
        self._originals += len(rows)
        parts = [examples.take(rows)] if rows else []
        if self._augmenter and size > len(rows):
            places = range(self._variations, self._variations + size - len(rows))
            self._variations += len(places)
            # From the far end, so that a short run sees parts of the texts that it did not reach.
            varied = examples.take([-1 - place % len(examples) for place in places])
            parts.append(replace(varied, inputs=tuple(map(self._augmenter.vary, varied.inputs))))
        return concatenate(parts), len(rows)


def _label(task: Task, runner: BatchRunner, examples: Examples, originals: int) -> Iterator[Case]:
    is_original = np.arange(len(examples)) < originals
    rows = [conform(task.info, row) for row in task.stage_rows(examples)]
    if len(rows) != len(examples):
        # A long text became several windows.
        is_original = np.ones(len(rows), bool)
    groups = list(_calls(rows, runner.max_rows))
    batches = [(indices, joined(rows[index] for index in indices)) for indices in groups]
    if (logits := task.example_logits(runner, examples)) is not None:
        name = task.info.main_output.name
        outputs: Iterable[Tensors] = ({name: logits[own].astype(np.float32)} for own in groups)
    else:
        outputs = (found for _, found in runner.run(batches, len(rows), len(examples)))
    for (indices, inputs), found in zip(batches, outputs, strict=True):
        floats = {name: value for name, value in found.items() if value.dtype.kind == "f"}
        yield Case(inputs, floats | {IS_ORIGINAL: is_original[indices]})


def _calls(rows: Sequence[Tensors], max_rows: int | None) -> Iterator[list[int]]:
    """Group the indices of rows of one shape into batches."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[_shapes(row)].append(index)
    for indices in groups.values():
        size = max_rows or rows_in(rows[indices[0]], _CALL_VALUES)
        yield from (indices[start : start + size] for start in range(0, len(indices), size))


def rows_in(inputs: Tensors, values: int) -> int:
    """Return how many rows like these hold about so many values of the first input."""
    return max(values // next(iter(inputs.values()))[0].size, 1)


def _shapes(tensors: Tensors) -> tuple[tuple[int, ...], ...]:
    return tuple(value.shape[1:] for value in tensors.values())


def joined(batches: Iterable[Tensors]) -> Tensors:
    first, *_ = every = list(batches)
    return {name: np.concatenate([own[name] for own in every]) for name in first}


def by_shape(cases: Iterable[Case]) -> list[Case]:
    groups = defaultdict(list)
    for case in cases:
        groups[_shapes(case.inputs)].append(case)
    return [
        Case(joined(case.inputs for case in own), joined(case.outputs for case in own))
        for own in groups.values()
    ]


def teacher_logits(info: BundleInfo, case: Case) -> NDArray[Any]:
    return to_logits(case.outputs[info.main_output.name], gives_probabilities(info))


def unseen_classes(info: BundleInfo, cases: Sequence[Case]) -> tuple[int, ...]:
    """Return the classes that the teacher gave to too few of the user's samples to be learnt."""
    logits = np.concatenate([teacher_logits(info, c)[c.outputs[IS_ORIGINAL]] for c in cases])
    counts = np.bincount(logits.argmax(axis=1), minlength=logits.shape[1])
    if np.count_nonzero(counts >= _MIN_CLASS_ROWS) < 2:
        raise InputError(
            f"{info.name} gives nearly all the calibration samples one class, so they cannot teach "
            "another model to tell classes apart.",
            "Give --calibration samples of every class.",
        )
    return tuple(np.flatnonzero(counts < _MIN_CLASS_ROWS).tolist())


@dataclass(frozen=True)
class Schedule:
    """Training ends after `epochs` passes over the set, or after `seconds` if that comes first."""

    seconds: float
    epochs: int
    # The values of the first input in a batch, unless the model takes only so many rows.
    batch_values: int
    rows: int | None = None


def shuffled_batches(cases: Sequence[Case], schedule: Schedule) -> Iterator[tuple[float, Case]]:
    """Yield each batch with the share of the training that is done, by steps or by time."""
    random, began = np.random.default_rng(0), time.monotonic()
    for epoch in range(schedule.epochs):
        batches = []
        for case in cases:
            order = random.permutation(len(case.outputs[IS_ORIGINAL]))
            size = schedule.rows or max(rows_in(case.inputs, schedule.batch_values), _MIN_BATCH)
            batches += [(case, rows) for rows in np.array_split(order, -(-len(order) // size))]
        for step, index in enumerate(random.permutation(len(batches))):
            by_steps = (epoch + step / len(batches)) / schedule.epochs
            if (done := max(by_steps, (time.monotonic() - began) / schedule.seconds)) >= 1:
                return
            case, rows = batches[index]
            sides = ({k: v[rows] for k, v in own.items()} for own in (case.inputs, case.outputs))
            yield done, Case(*sides)
