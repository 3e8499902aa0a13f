"""What a candidate lost against float, and whether that is within the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.agreement.recording import Recording
from toolkit.evaluation.scoring import loss
from toolkit.results.records import Score, usual_drop
from toolkit.results.statistics import Z, paired_drop, proportion
from toolkit.tasks import Answer, Task


def score(task: Task, ours: Recording, floats: Recording, labels: Sequence[Answer] | None) -> Score:
    """An output of uncertain kind must hold as every kind that it could be."""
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
    max_drop: float
    strict: bool
    # The size of the part that confirms.
    samples: int

    def gated(self, confirmed: Score) -> float:
        return confirmed.drop.high if self.strict else confirmed.drop.value

    def outlook(self, lost: float, changed: float) -> float:
        """What `gated` is likely to be for a candidate that truly has these figures."""
        return lost + self.strict * Z * math.sqrt(100 * changed / self.samples)

    def is_promising(self, searched: Score) -> bool:
        return self.outlook(searched.expected_drop, searched.changed) <= self.max_drop

    def is_hopeless(self, glimpse: Score) -> bool:
        """Even if the changed answers are as few as their interval allows."""
        changed = proportion(round(glimpse.changed * glimpse.samples / 100), glimpse.samples).low
        least = max(usual_drop(changed, 100 - glimpse.baseline), glimpse.drop.low)
        return least > self.max_drop

    @property
    def can_pass(self) -> bool:
        """Whether even a candidate that changes no answer could."""
        return not self.strict or paired_drop(0, 0, self.samples).high <= self.max_drop

    def samples_to_tell(self, changed: float) -> int | None:
        """How many must confirm, for a true drop of half the budget to be shown within it."""
        if not self.max_drop:
            return None
        for_none = 100 * Z**2 / self.max_drop
        needed = max(for_none, 100 * changed * (2 * Z / self.max_drop) ** 2, 2 * self.samples)
        return int(float(f"{needed:.2g}"))
