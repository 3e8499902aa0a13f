"""A few batches that stand for the user's data, to time candidates on."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from toolkit.backends import Session, Tensors
from toolkit.backends.batch_axes import at_measured_size
from toolkit.backends.checks.parity import Case, write_cases
from toolkit.backends.checks.shapes import conform
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.processors.base import Processor
from toolkit.processors.runner import BatchRunner, fit_batch
from toolkit.tasks import task_of

_SAMPLED_BATCHES = 200
_MIN_BATCHES, _MAX_BATCHES = 3, 24
# A cascade's workload has at least this many rows, so that its stages get their true shares.
_CASCADE_ROWS = 40
# A model that takes longer than this for one gets half as many.
_SLOW_SECONDS = 0.04
# The time that float may take to run all the batches once.
_CYCLE_SECONDS = 0.3
_EXAMPLES_FILE, _EXAMPLES = "examples.json", TypeAdapter(list[Examples])
_MAX_FOLDERS = 16
_SINGLE_CALLS = 6


@dataclass(frozen=True)
class Workload:
    """Examples to time a model on."""

    examples: Examples
    # About how long the model takes for one, which limits how many are used.
    sample_seconds: float = 0.0
    # For a cascade, the index of the stage that answers each.
    stages: Sequence[int] = ()
    # The calls of the task to time instead, if it has any. `sample_seconds` is then for one call.
    calls: Sequence[Examples] = ()

    @classmethod
    def of_calls(cls, examples: Examples, batch: int) -> "Workload":
        """Return a few whole calls of a task that writes text, each with `batch` examples."""
        count = _MIN_BATCHES if batch > 1 else _SINGLE_CALLS
        rows = (np.arange(count * batch) % len(examples)).reshape(count, batch).tolist()
        bare = replace(examples, labels=None, label_places={}, kept=None)
        return cls(examples, _CYCLE_SECONDS / count, calls=list(map(bare.take, rows)))

    @property
    def is_one_call(self) -> bool:
        """Whether a call is so slow that a single typical one is timed."""
        return bool(self.calls) and self.sample_seconds > _CYCLE_SECONDS

    def write(self, folder: Path, bundle: Bundle, batch: int) -> Path:
        """Write batches of rows in their own order, with padding, that span the work that occurs.

        They are drawn at even quantiles of the stages that they need, and then of their sizes. An
        axis for which `--shape` gave a size has that size instead.
        """
        task, examples, info = task_of(bundle), self.examples, bundle.info
        if self.calls:
            return self._write_calls(folder)

        def tensors_of(rows: list[int]) -> Tensors:
            tensors = at_measured_size(info, task.processor.batch(examples.take(rows)))
            return conform(info, fit_batch(info, tensors))

        def work(rows: list[int]) -> tuple[int, int]:
            depth = sum(self.stages[row] for row in rows) if self.stages else 0
            sizes = () if task.processor.has_one_size else tensors_of(rows).values()
            return depth, sum(value.size for value in sizes)

        drawn = len(examples) if self.stages else min(_SAMPLED_BATCHES, len(examples))
        runs = (np.arange(drawn * batch) % len(examples)).reshape(drawn, batch).tolist()
        ranked = sorted((work(rows), index) for index, rows in enumerate(runs))
        count = round(_CYCLE_SECONDS / (self.sample_seconds * batch + 1e-9))
        needed = _CASCADE_ROWS // 2 if self.sample_seconds > _SLOW_SECONDS else _CASCADE_ROWS
        fewest = max(math.ceil(needed / batch) if self.stages else 0, _MIN_BATCHES)
        count = max(min(count, _MAX_BATCHES), fewest)
        # The largest is the 99th percentile, so that a limit on that holds for long inputs too.
        shares = [*((np.arange(count - 1) + 0.5) / count), 0.99]
        shares = shares if ranked[0][0] < ranked[-1][0] else [0]
        chosen = [runs[ranked[int(share * len(ranked))][1]] for share in shares]
        folder.mkdir()
        write_cases(folder, [Case(tensors_of(rows), {}) for rows in chosen])
        if task.cascade_options(examples.options):
            bare = replace(examples, label_places={})
            (folder / _EXAMPLES_FILE).write_bytes(_EXAMPLES.dump_json(list(map(bare.take, chosen))))
        return folder

    def _write_calls(self, folder: Path) -> Path:
        """Write calls at even quantiles of their texts' lengths."""
        ranked = sorted(self.calls, key=lambda call: sum(map(len, call.inputs)))
        count = min(max(round(_CYCLE_SECONDS / self.sample_seconds), _MIN_BATCHES), _MAX_BATCHES)
        count = 1 if self.is_one_call else count
        chosen = [ranked[int((at + 0.5) / count * len(ranked))] for at in range(count)]
        return write_calls(folder, chosen)


def write_calls(folder: Path, calls: list[Examples]) -> Path:
    folder.mkdir()
    rewrite_calls(folder, calls)
    return folder


def rewrite_calls(folder: Path, calls: list[Examples]) -> None:
    (folder / _EXAMPLES_FILE).write_bytes(_EXAMPLES.dump_json(calls))


def read_calls(folder: Path) -> list[Examples]:
    file = folder / _EXAMPLES_FILE
    return _EXAMPLES.validate_json(file.read_bytes()) if file.exists() else []


def count_calls(folder: Path) -> int:
    return len(read_calls(folder))


def predicting_calls(folder: Path, bundle: Bundle, session: Session) -> list[Callable[[], object]]:
    """Return a call that predicts each batch, if the whole task is to be timed."""
    if not (batches := read_calls(folder)):
        return []
    task, runner = task_of(bundle), BatchRunner(bundle.info, session)
    return [partial(task.predict, runner, examples) for examples in batches]


def enclosing_folders(processor: Processor, chunks: Iterable[Examples]) -> list[Path]:
    """Find a few folders that hold all the examples' files, as a thousand mounts are too many."""
    folders = set()

    def collect(path: Path) -> Path:
        folders.add(path.resolve().parent)
        return path

    for chunk in chunks:
        processor.with_paths(chunk, collect)
        if not folders:
            break
    while len(folders) > _MAX_FOLDERS:
        depth = max(len(folder.parts) for folder in folders)
        folders = {folder.parent if len(folder.parts) == depth else folder for folder in folders}
    return sorted(folders)
