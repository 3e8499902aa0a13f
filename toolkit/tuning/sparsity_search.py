"""Which pruning ratio to try next. Each try is dear, so it is aimed rather than halved towards."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from toolkit.results.records import usual_drop
from toolkit.tuning.gate import Gate

STEP = 0.05
# Before any is measured: the points of answers that change, for each unit of the root of the harm.
# Among many classes, more of the calls are close.
FEW_CLASSES_SLOPE, MANY_CLASSES_SLOPE = 13.0, 30.0
# That guess counts as much as this many changed answers.
_PRIOR_CHANGES = 8
# Below the best, as places to fall back to if that fails to be confirmed.
_SPARE_STEPS = (1, 3)


@dataclass(frozen=True)
class Rung:
    changed: float
    passed: bool


@dataclass(frozen=True)
class Ladder:
    gate: Gate
    ratios: Sequence[float]
    # The survey's error in the answers at a ratio.
    harm: Callable[[float], float]
    # In points: the answers that int8 alone changes, and those that float gets wrong.
    floor: float
    wrong: float
    usual_slope: float = FEW_CLASSES_SLOPE

    def next_ratio(self, tried: Mapping[float, Rung]) -> float | None:
        """0 is the model unpruned. None ends the climb."""
        best = max((ratio for ratio, rung in tried.items() if rung.passed), default=-1.0)
        ceiling = min((ratio for ratio in tried if ratio > best), default=1.0)
        if between := [ratio for ratio in self.ratios if best < ratio < ceiling]:
            likely = [ratio for ratio in between if self._is_likely(ratio, tried)]
            if likely or best < 0:
                return max(likely, default=between[0])
        spares = [round(best - STEP * steps, 2) for steps in _SPARE_STEPS]
        untried = [ratio for ratio in spares if ratio in self.ratios and ratio not in tried]
        return next(iter(untried + between[:1]), None)

    def aimed_at(self, share: float) -> "Ladder":
        """At this share of what may be lost."""
        return replace(self, gate=replace(self.gate, max_drop=share * self.gate.max_drop))

    def last_ratio(self, tried: Mapping[float, Rung]) -> float | None:
        """For a last try. With nothing to fall back to, it aims at half of what may be lost."""
        if any(rung.passed for rung in tried.values()):
            return self.next_ratio(tried)
        return self.aimed_at(0.5).next_ratio(tried)

    def _is_likely(self, ratio: float, tried: Mapping[float, Rung]) -> bool:
        changed = math.hypot(self.floor, self._slope(tried) * math.sqrt(self.harm(ratio)))
        return self.gate.outlook(usual_drop(changed, self.wrong), changed) <= self.gate.max_drop

    def _slope(self, tried: Mapping[float, Rung]) -> float:
        """The usual one, corrected as far as the changed answers counted so far can bear."""
        usual = sum(self.usual_slope * math.sqrt(self.harm(ratio)) for ratio in tried)
        added = (max(rung.changed**2 - self.floor**2, 0) for ratio, rung in tried.items() if ratio)
        prior = 100 * _PRIOR_CHANGES / self.gate.samples
        return self.usual_slope * (sum(map(math.sqrt, added)) + prior) / (usual + prior)


def ratios_up_to(limit: float) -> list[float]:
    return [round(STEP * steps, 2) for steps in range(20) if STEP * steps < limit - 1e-6]
