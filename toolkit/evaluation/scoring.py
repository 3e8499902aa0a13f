"""The figures, with their intervals, that come of how each example fared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.agreement.comparison import Compared, compare, nothing_to_compare, unlabelled, worst
from toolkit.agreement.recording import Recording
from toolkit.data import Examples
from toolkit.results.statistics import Estimate, paired_drop, proportion
from toolkit.tasks.base import Answer, LabelMap, Marks, Task

_RESAMPLES = 2000


@dataclass(frozen=True)
class Loss:
    """What a model lost against a baseline, in points."""

    outputs: list[Compared]
    # The outputs that no label judges, so that their agreement counts.
    gated: list[Compared]
    # The agreement of the worst of those, if there are any.
    agreement_marks: Marks | None
    agreement: float
    # The drop in the labelled metric, and the larger of that and 100 minus the worst agreement.
    labelled_drop: Estimate | None
    drop: Estimate

    def is_within(self, max_drop: float) -> bool | None:
        """None where the verdict depends on what an output is."""
        verdicts = [own.is_within(max_drop) for own in self.gated]
        verdicts += [self.labelled_drop.value <= max_drop] if self.labelled_drop else []
        return False if False in verdicts else None if None in verdicts else True


def loss(
    task: Task,
    ours: Recording,
    theirs: Recording,
    expected: Sequence[Answer] | None,
    *,
    strictly: bool = False,
) -> Loss:
    """`strictly` counts an output of uncertain kind as the kind that agrees least."""
    outputs = compare(ours, theirs, task)
    gated = outputs if expected is None else unlabelled(outputs, task)
    marks = worst(gated, strictly=strictly)
    drops, agreements = ([shortfall(marks)], [marks.points]) if marks else ([], [])
    labelled = None
    if expected is not None:
        metric = task.metrics[0]
        labelled = drop(*(task.marks(own.answers, expected)[metric] for own in (ours, theirs)))
        # An output that agrees in full takes nothing away from a gain.
        drops = [labelled, *(own for own in drops if own.value > 0)]
        agreements.append(task.agreement(ours.answers, theirs.answers).points)
    if not drops:
        raise nothing_to_compare()
    return Loss(outputs, gated, marks, min(agreements), labelled, max(drops, key=lambda d: d.value))


def labels_in(task: Task, examples: Examples, label_map: LabelMap) -> list[Answer] | None:
    """The right answers, if the data has labels and the model can be scored by them."""
    if task.takes_labels:
        return task.expected(examples, label_map)
    progress.warn(
        f"{task.info.name} gives one score and no classes, so the labels are not used. It is "
        "judged by its agreement with float."
    )
    return None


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


def _bootstrap(total: int, figure: Callable[[NDArray[np.int64]], float]) -> Estimate:
    random, value = np.random.default_rng(0), 100 * float(figure(np.arange(total)))
    figures = [figure(random.integers(total, size=total)) for _ in range(_RESAMPLES)]
    low, high = (100 * np.percentile(figures, [2.5, 97.5])).tolist()
    return Estimate(value, min(low, value), max(high, value))
