"""Turning each example's score into metrics and drops, with their 95% intervals."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.agreement.comparison import Compared, compare, worst
from toolkit.agreement.recording import Recorded
from toolkit.data import Examples
from toolkit.data.spool import Spool
from toolkit.errors import InputError
from toolkit.evaluation.dataset import warning_once
from toolkit.results.statistics import Estimate, paired_drop, proportion
from toolkit.tasks import Answer, LabelMap, SampleScores, Task

_RESAMPLES = 2000


@dataclass(frozen=True)
class Loss:
    """What a model lost against a baseline, in points."""

    outputs: list[Compared]
    # The outputs that no label judges, so that their agreement counts.
    gated: list[Compared]
    # The agreement of the worst of those, if there are any.
    agreement_scores: SampleScores | None
    agreement: float
    # The drop in the labelled metric, and the larger of that and 100 minus the worst agreement.
    labelled_drop: Estimate | None
    drop: Estimate

    def is_within(self, max_drop: float) -> bool | None:
        """Whether the drop is small enough, or None if that depends on an output's kind."""
        verdicts = [own.is_within(max_drop) for own in self.gated]
        verdicts += [self.labelled_drop.value <= max_drop] if self.labelled_drop else []
        return False if False in verdicts else None if None in verdicts else True


def loss(
    task: Task,
    ours: Recorded,
    theirs: Recorded,
    expected: Sequence[Answer] | None,
    *,
    strictly: bool = False,
) -> Loss:
    """Measure what a model lost against a baseline, by the labels and by every output.

    `strictly` counts an output of uncertain kind as the kind that agrees least.
    """
    if expected is None:
        task.check_baseline(theirs.answers)
    outputs = compare(ours, theirs, task)
    judged = task.decoded_outputs() if expected is not None and task.labels_judge_outputs else {}
    # A model with several masks has labels for only some. Naming a kind asks for a gate on another.
    is_asked = task.infers_output_kinds
    gated = [o for o in outputs if o.kind.output not in judged or (is_asked and o.kind.is_given)]
    sample_scores = worst(gated, strictly=strictly)
    drops, agreements = (
        ([shortfall(sample_scores)], [sample_scores.points]) if sample_scores else ([], [])
    )
    labelled = None
    if expected is not None:
        metric = task.metrics[0]
        labelled = drop(*(task.score(own.answers, expected)[metric] for own in (ours, theirs)))
        # An output that agrees in full takes nothing away from a gain.
        drops = [labelled, *(own for own in drops if own.value > 0)]
        agreements.append(task.agreement(ours.answers, theirs.answers).points)
    if not drops:
        raise InputError(
            "Every output is ignored and the data has no labels, so there is nothing to compare.",
            "Give one output another kind with --output-kind NAME=KIND.",
        )
    return Loss(
        outputs, gated, sample_scores, min(agreements), labelled, max(drops, key=lambda d: d.value)
    )


def all_within(losses: Sequence[Loss], max_drop: float) -> bool:
    """Whether no model lost more than `max_drop`. It is an error if that cannot be told."""
    verdicts = [lost.is_within(max_drop) for lost in losses]
    if None in verdicts and False not in verdicts:
        outputs = (output for lost in losses for output in lost.gated)
        unsure = next(output for output in outputs if output.is_within(max_drop) is None)
        raise no_verdict(max_drop, unsure.undecided())
    return all(verdicts)


def no_verdict(max_drop: float, hint: str) -> InputError:
    return InputError(f"It cannot be told whether the drop is within {max_drop:g}.", hint)


def labels_in(task: Task, examples: Examples, label_map: LabelMap) -> list[Answer] | None:
    """Return the right answers, if the data has labels and the model can be scored by them."""
    expected = labels_in_chunks(task, [examples], label_map)
    return None if expected is None else list(expected)


def labels_in_chunks(
    task: Task, chunks: Iterable[Examples], label_map: LabelMap
) -> Sequence[Answer] | None:
    if task.takes_labels:
        with warning_once():
            expected = Spool(own for chunk in chunks for own in task.expected(chunk, label_map))
        task.check_expected(expected)
        return expected
    progress.warn(
        f"{task.info.name} gives one score and no classes, so the labels are not used. It is "
        "judged by its agreement with float."
    )
    return None


def estimate(sample_scores: SampleScores) -> Estimate:
    if sample_scores.rows.dtype == bool:
        return proportion(int(sample_scores.rows.sum()), len(sample_scores.rows))
    return _bootstrap(
        len(sample_scores.rows), lambda draw: sample_scores.overall(sample_scores.rows[draw])
    )


def drop(ours: SampleScores, theirs: SampleScores) -> Estimate:
    """Estimate the points lost against a baseline, on the same examples."""
    a, b = ours.rows, theirs.rows
    if a.dtype == bool:
        return paired_drop(int((b & ~a).sum()), int((a & ~b).sum()), len(a))

    def lost(draw: NDArray[np.int64]) -> float:
        own, baseline = float(ours.overall(a[draw])), float(theirs.overall(b[draw]))
        if ours.worse == "percent higher":
            return own / baseline - 1
        return own - baseline if ours.worse == "higher" else baseline - own

    found = _bootstrap(len(a), lost)
    if not np.array_equal(a, b):
        return found
    # Resampling would call this certain, though a rare change may just not have come up.
    return paired_drop(0, 0, len(a))


def shortfall(sample_scores: SampleScores) -> Estimate:
    """Estimate 100 minus a metric."""
    if sample_scores.rows.dtype == bool:
        return proportion(int((~sample_scores.rows).sum()), len(sample_scores.rows))
    found = estimate(sample_scores)
    high = 100 - found.low or proportion(0, len(sample_scores.rows)).high
    return Estimate(100 - found.value, 100 - found.high, high)


def _bootstrap(total: int, figure: Callable[[NDArray[np.int64]], float]) -> Estimate:
    random, value = np.random.default_rng(0), 100 * float(figure(np.arange(total)))
    figures = [figure(random.integers(total, size=total)) for _ in range(_RESAMPLES)]
    low, high = (100 * np.percentile(figures, [2.5, 97.5])).tolist()
    return Estimate(value, min(low, value), max(high, value))
