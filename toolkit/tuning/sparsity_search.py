"""Choosing the next pruning ratio. A trial is slow, so the ratio is predicted, not bisected."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from toolkit.results.expected_drop import usual_drop
from toolkit.tuning.gate import Gate

RATIO_STEP = 0.05
# The percentage of answers that pruning changes is about a slope times the square root of its
# estimated error. These are the slopes to assume before any trial. With many classes, more of the
# answers are near a tie.
FEW_CLASSES_SLOPE, MANY_CLASSES_SLOPE = 13.0, 30.0
# The assumed slope has as much weight as this many changed answers that were observed.
_PRIOR_CHANGES = 8
# Ratios this many steps below the best are tried too, in case the best is not confirmed.
_FALLBACK_STEPS = (1, 3)
# Beside cascades, no ratio aims at more than this share of the accuracy budget.
_CASCADE_AIM = 0.55


@dataclass(frozen=True)
class Outcome:
    """The percentage of answers that one ratio changed, and whether it passed the gate."""

    changed: float
    passed: bool


Outcomes = Mapping[float, Outcome]


@dataclass(frozen=True)
class SparsitySearch:
    """Predicts which of `ratios` is the highest to pass the gate, from the trials so far."""

    gate: Gate
    ratios: Sequence[float]
    # The error in the model's outputs at a ratio, from the sensitivity analysis.
    estimated_error: Callable[[float], float]
    # The percentages of answers that int8 alone changes, and that float gets wrong.
    int8_changed: float
    float_wrong: float
    prior_slope: float = FEW_CLASSES_SLOPE
    # Whether to end with the step above the best ratio, although that is not likely to pass.
    tries_unlikely: bool = True

    def next_ratio(self, tried: Outcomes) -> float | None:
        """Return the ratio to try next, where 0 is the unpruned model, or None to stop."""
        best = max((ratio for ratio, outcome in tried.items() if outcome.passed), default=-1.0)
        ceiling = min((ratio for ratio in tried if ratio > best), default=1.0)
        if between := [ratio for ratio in self.ratios if best < ratio < ceiling]:
            likely = [ratio for ratio in between if self._is_likely_to_pass(ratio, tried)]
            if likely or best < 0:
                return max(likely, default=between[0])
        fallbacks = [round(best - RATIO_STEP * steps, 2) for steps in _FALLBACK_STEPS]
        if fallbacks[0] in tried and not tried[fallbacks[0]].passed:
            fallbacks.append(round(fallbacks[0] - RATIO_STEP, 2))
        untried = [ratio for ratio in fallbacks if ratio in self.ratios and ratio not in tried]
        unlikely = between[:1] if self.tries_unlikely else []
        return next(iter(untried + unlikely), None)

    def beside_cascades(self) -> "SparsitySearch":
        """Leave out the ratios that gain less from their share of the limit than a cascade does."""
        ratios = [ratio for ratio in self.ratios if ratio != RATIO_STEP]
        return replace(self.aimed_at(_CASCADE_AIM), ratios=ratios, tries_unlikely=False)

    def aimed_at(self, share: float) -> "SparsitySearch":
        """Return a search that aims to use only this share of the accuracy budget."""
        return replace(self, gate=self.gate.scaled(share))

    def last_ratio(self, tried: Outcomes) -> float | None:
        """Return the ratio for a last trial. If none has passed, it aims at half the budget."""
        if any(outcome.passed for outcome in tried.values()):
            return self.next_ratio(tried)
        return self.aimed_at(0.5).next_ratio(tried)

    def highest_likely(self, tried: Outcomes) -> float:
        """Return the highest ratio that is predicted to pass, whether or not it was tried."""
        return max((own for own in self.ratios if self._is_likely_to_pass(own, tried)), default=0)

    def predicted_changed(self, ratio: float, tried: Outcomes) -> float:
        """Predict the percentage of answers that a ratio changes, from all the trials together."""
        by_pruning = self._slope(tried) * math.sqrt(self.estimated_error(ratio))
        return math.hypot(self.int8_changed, by_pruning)

    def _is_likely_to_pass(self, ratio: float, tried: Outcomes) -> bool:
        changed = self.predicted_changed(ratio, tried)
        drop = usual_drop(changed, self.float_wrong)
        return bool(self.gate.allows(drop, changed))

    def _slope(self, tried: Outcomes) -> float:
        """Correct the assumed slope by the ratio of observed to predicted changes."""
        predicted = sum(self.prior_slope * math.sqrt(self.estimated_error(r)) for r in tried)
        observed = sum(
            math.sqrt(max(outcome.changed**2 - self.int8_changed**2, 0))
            for ratio, outcome in tried.items()
            if ratio
        )
        prior = 100 * _PRIOR_CHANGES / self.gate.samples
        return self.prior_slope * (observed + prior) / (predicted + prior)


def ratios_up_to(limit: float) -> list[float]:
    """Return the ratios from 0 to below `limit`, in steps of RATIO_STEP."""
    ratios = (RATIO_STEP * steps for steps in range(round(1 / RATIO_STEP)))
    return [round(ratio, 2) for ratio in ratios if ratio < limit - 1e-6]
