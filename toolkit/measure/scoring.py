"""One model's answers to examples, and the figures that come of them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import BACKENDS, Settings
from toolkit.backends.loading import blaming_the_model, open_checked
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.measure.statistics import Estimate, paired_drop, proportion
from toolkit.tasks import task_of
from toolkit.tasks.base import Answer, Marks
from toolkit.tasks.engine import Engine

_RESAMPLES = 2000


def answers_of(bundle: Bundle, backend_name: str, threads: int, examples: Examples) -> list[Answer]:
    """The far end of an eval."""
    info, session = bundle.info, open_checked(bundle, BACKENDS[backend_name], Settings(threads))
    with (
        blaming_the_model(f"run {info.name} on {backend_name}"),
        progress.step(
            f"Running {info.name} ({info.variant}) on {backend_name}", len(examples)
        ) as advance,
        Engine(info, session, advance) as engine,
    ):
        return task_of(bundle).answers(engine, examples)


def estimate(marks: Marks) -> Estimate:
    if marks.rows.dtype == bool:
        return proportion(int(marks.rows.sum()), len(marks.rows))
    return _bootstrap(len(marks.rows), lambda draw: marks.overall(marks.rows[draw]))


def drop(ours: Marks, theirs: Marks) -> Estimate:
    """The points lost against a baseline, on the same examples."""
    a, b = ours.rows, theirs.rows
    if a.dtype == bool:
        return paired_drop(int((b & ~a).sum()), int((a & ~b).sum()), len(a))
    found = _bootstrap(len(a), lambda draw: theirs.overall(b[draw]) - ours.overall(a[draw]))
    if not np.array_equal(a, b):
        return found
    # Resampling would call this certain, though a rare change may just not have come up.
    return paired_drop(0, 0, len(a))


def shortfall(marks: Marks) -> Estimate:
    """The points by which a figure is under 100."""
    if marks.rows.dtype == bool:
        return proportion(int((~marks.rows).sum()), len(marks.rows))
    found = estimate(marks)
    high = 100 - found.low or proportion(0, len(marks.rows)).high
    return Estimate(100 - found.value, 100 - found.high, high)


def points(marks: Marks) -> float:
    if marks.rows.dtype == bool:
        return 100 * int(marks.rows.sum()) / len(marks.rows)
    return 100 * float(marks.overall(marks.rows))


def _bootstrap(total: int, figure: Callable[[NDArray[np.int64]], float]) -> Estimate:
    random, value = np.random.default_rng(0), 100 * float(figure(np.arange(total)))
    figures = [figure(random.integers(total, size=total)) for _ in range(_RESAMPLES)]
    low, high = (100 * np.percentile(figures, [2.5, 97.5])).tolist()
    return Estimate(value, min(low, value), max(high, value))
