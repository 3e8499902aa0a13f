"""The accuracy gate: what a candidate lost against float, and whether that is allowed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.agreement.recording import Recording
from toolkit.evaluation.scoring import loss
from toolkit.results.records import Score, usual_drop
from toolkit.results.statistics import Z, paired_drop, proportion
from toolkit.tasks import Answer, Task


def score(task: Task, ours: Recording, floats: Recording, labels: Sequence[Answer] | None) -> Score:
    """Compare a candidate with float. An output of uncertain kind counts as its worst kind."""
    lost = loss(task, ours, floats, labels, strictly=True)
    outputs = tuple(own.summary() for own in lost.outputs)
    value, baseline = lost.agreement, 100.0
    if labels is not None:
        value, baseline = (
            task.score(own.answers, labels)[task.metrics[0]].points for own in (ours, floats)
        )
    others = 100 - lost.agreement_scores.points if lost.agreement_scores else 0.0
    return Score(len(ours.answers), value, baseline, lost.drop, lost.agreement, outputs, others)


@dataclass(frozen=True)
class Gate:
    """Allows a drop of `max_drop` points. If `strict`, the drop's upper bound must be within it."""

    max_drop: float
    strict: bool
    # The number of samples in the part to confirm on.
    samples: int

    def gated_drop(self, confirmed: Score) -> float:
        """Return the figure that is compared with `max_drop`."""
        return confirmed.drop.high if self.strict else confirmed.drop.value

    def predicted_drop(self, lost: float, changed: float) -> float:
        """Predict `gated_drop` for a candidate with this true drop and share of changed answers."""
        return lost + self.strict * Z * math.sqrt(100 * changed / self.samples)

    def is_promising(self, searched: Score) -> bool:
        return self.predicted_drop(searched.expected_drop, searched.changed) <= self.max_drop

    def is_hopeless(self, screened: Score) -> bool:
        """Return whether it would fail even with as few changed answers as the interval allows."""
        changed = proportion(round(screened.changed * screened.samples / 100), screened.samples).low
        least = max(usual_drop(changed, 100 - screened.baseline), screened.drop.low)
        return least > self.max_drop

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
