"""The accuracy gate: what a candidate lost against float, and whether that is allowed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.agreement.recording import Recorded, Recording
from toolkit.evaluation.scoring import loss
from toolkit.results.cascades import Guarantee
from toolkit.results.expected_drop import blended_drop, usual_drop
from toolkit.results.records import Score
from toolkit.results.statistics import Z, paired_drop, proportion
from toolkit.tasks import Answer, Task

# Where the data cannot confirm a candidate, it should use at most this share of the limit.
MARGIN = 0.8


def score(task: Task, ours: Recorded, floats: Recorded, labels: Sequence[Answer] | None) -> Score:
    """Compare a candidate with float. An output of uncertain kind counts as its worst kind."""
    lost = loss(task, ours, floats, labels, strictly=True)
    outputs = tuple(own.summary() for own in lost.outputs)
    value, baseline = lost.agreement, 100.0
    if labels is not None:
        value, baseline = (
            task.score(own.answers, labels)[task.metrics[0]].points for own in (ours, floats)
        )
    others = 100 - lost.agreement_scores.points if lost.agreement_scores else 0.0
    found = Score(len(ours.answers), value, baseline, lost.drop, lost.agreement, outputs, others)
    if not labels:
        return found
    if parts := task.changed_and_wrong(ours.answers, floats.answers, labels):
        found = replace(found, least_drop=_least_drop(found, *parts))
    share = task.predicted_loss(ours.answers, floats.answers, labels)
    return found if share is None else replace(found, predicted_drop=share * baseline)


def _least_drop(found: Score, changed: float, wrong: float) -> float:
    """A few photos can favour a model whose masks have all shifted, and others then will not."""
    usual = usual_drop(changed, wrong) * found.baseline / max(100 - wrong, 1)
    return max(blended_drop(found.drop.value, float(usual), changed * found.samples / 100), 0)


def pooled(searched: Score, confirmed: Score) -> Score:
    """Join both parts' figures. The interval stays that of the part that the search never saw."""
    samples = searched.samples + confirmed.samples

    def mean(name: str) -> float:
        total = sum(own.samples * attrgetter(name)(own) for own in (searched, confirmed))
        return float(total / samples)

    names = "value", "baseline", "agreement", "unlabelled_drop", "changed_early", "least_drop"
    figures: dict[str, Any] = {name: mean(name) for name in names}
    if confirmed.predicted_drop is not None:
        figures["predicted_drop"] = mean("predicted_drop")
    drop = replace(confirmed.drop, value=mean("drop.value"))
    return replace(confirmed, samples=samples, drop=drop, **figures)


def changed_answers(task: Task, ours: Recording, floats: Recording) -> NDArray[np.bool_]:
    """Return whether each sample's answer, or any class in it, differs from float's."""
    if task.decoded_outputs():
        pairs = zip(ours.answers, floats.answers, strict=True)
        return np.array([task.as_expected(a) != task.as_expected(b) for a, b in pairs])
    # A model with no task has its classes only in the summaries of its outputs.
    is_changed = np.zeros(len(ours.answers), bool)
    for kind, mine, theirs in zip(ours.kinds, ours.summaries, floats.summaries, strict=True):
        if kind.kind != "ignore":
            is_changed |= [
                kind.kind != "classes" or not np.array_equal(a.classes()[0], b.classes()[0])
                for a, b in zip(mine, theirs, strict=True)
            ]
    return is_changed


@dataclass(frozen=True)
class Gate:
    """Allows a drop of `max_drop` points. If `strict`, the drop's upper bound must be within it."""

    max_drop: float
    strict: bool
    # The number of samples in the part to confirm on.
    samples: int
    # The percentage of answers that may differ from float's, with 95% confidence.
    max_changed: float | None = None
    # The share of both limits that a prediction may use.
    aim: float = 1.0

    def scaled(self, aim: float) -> "Gate":
        return replace(self, aim=aim * self.aim)

    def gated_drop(self, confirmed: Score) -> float:
        """Return the figure that is compared with `max_drop`."""
        return confirmed.drop.high if self.strict else confirmed.drop.value

    def predicted_drop(self, lost: Any, changed: Any) -> Any:
        """Predict `gated_drop` for a candidate with this true drop and share of changed answers."""
        return lost + self.strict * Z * np.sqrt(100 * changed / self.samples)

    def allows(self, lost: Any, changed: Any) -> Any:
        """Predict whether such a candidate passes. The figures may be arrays."""
        is_within = self.predicted_drop(lost, changed) <= self.aim * self.max_drop
        return is_within & (changed <= self.aim * self.most_changed)

    def allows_cascade(self, floats: Score, early: Any, late: Any) -> Any:
        """The same, from the percentages of answers that its early and its last stages change."""
        changed = early + late
        return self.allows(usual_drop(changed, 100 - floats.baseline, early), changed)

    @cached_property
    def most_changed(self) -> float:
        """The largest percentage of changed answers on the unseen part that keeps the guarantee."""
        if (limit := self.max_changed) is None:
            return math.inf
        fails = (n for n in count() if not Guarantee.tested(limit, n, self.samples).holds)
        return 100 * (next(fails) - 1) / self.samples

    def is_promising(self, searched: Score) -> bool:
        return bool(self.allows(searched.expected_drop, searched.changed))

    def is_hopeless(self, screened: Score) -> bool:
        """Return whether it would fail even with as few changed answers as the interval allows."""
        if screened.predicted_drop is not None:
            return max(screened.predicted_drop / 3, screened.drop.low) > self.max_drop
        changed = proportion(round(screened.changed * screened.samples / 100), screened.samples).low
        least = max(usual_drop(changed, 100 - screened.baseline), screened.drop.low)
        return bool(least > self.max_drop) or changed > self.most_changed

    def has_margin(self, measured: Score) -> bool:
        """Return whether the data shows the drop to be within the limit, or it is well within."""
        is_shown = measured.drop.high <= self.max_drop
        return is_shown or measured.expected_drop <= MARGIN * self.max_drop

    def blames_last_stage(self, measured: Score) -> bool:
        """Return whether a cascade's last stage alone is expected to use most of the limit."""
        late = measured.changed - measured.changed_early
        return bool(usual_drop(late, 100 - measured.baseline) > self.max_drop / 2)

    @property
    def can_pass(self) -> bool:
        """Whether there are enough samples for a candidate that changes no answer to pass."""
        return not self.strict or paired_drop(0, 0, self.samples).high <= self.max_drop

    def samples_to_tell(self, changed: float) -> int | None:
        """Estimate the samples needed to show that a true drop of half the limit is within it."""
        if not self.max_drop:
            return None
        if_none_changed = 100 * Z**2 / self.max_drop
        needed = max(
            if_none_changed, 100 * changed * (2 * Z / self.max_drop) ** 2, 2 * self.samples
        )
        return int(float(f"{needed:.2g}"))
