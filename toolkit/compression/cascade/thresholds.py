"""Choosing a cascade's stages and thresholds: the least mean time within a limit on changes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.early_answers import Floats, confidence, is_familiar
from toolkit.bundle.cascade import Stage, StageKind

# Given the percentages of answers that the early stages and the last change: which are allowed.
Limit = Callable[[Floats, Floats], NDArray[np.bool_]]

_MAX_EARLY_STAGES = 2
_THRESHOLDS = 40
# A stage answers none of the inputs that are more novel than this share of the tuning data.
_FAMILIAR_SHARE = 0.98
# An early stage must save this share of the time that the cascade would take without it.
_MIN_SAVING = 0.05
_CALIBRATION_POINTS = 9
# Beyond this lead, a confidence is 1 in float64.
_MAX_LEAD = 30.0


@dataclass(frozen=True, eq=False)
class LastStage:
    """A single model: its mean time, and which of the source's answers it changes."""

    seconds: float
    is_changed: NDArray[np.bool_]
    # The further percentage of answers that it is predicted to change on new samples.
    unobserved: float = 0.0


@dataclass(frozen=True, eq=False)
class EarlyStage:
    """What a stage gave on each sample, and its mean time."""

    name: str
    kind: StageKind
    seconds: float
    is_changed: NDArray[np.bool_]
    classes: NDArray[Any]
    leads: Floats
    log_odds: Floats
    novelty: Floats
    # The classes that the data has, unless it has them all.
    known_classes: tuple[int, ...] | None = None
    # For an early exit, the model whose first layers it runs.
    part_of: LastStage | None = None

    @cached_property
    def max_novelty(self) -> float:
        """The limit leaves out the outliers, and the texts that have an unknown token."""
        usual = self.novelty[self.novelty < 1e3]
        return float(np.quantile(usual, _FAMILIAR_SHARE, method="higher")) if len(usual) else -1e3

    @cached_property
    def thresholds(self) -> Floats:
        leads = np.quantile(self.leads, np.linspace(0, 0.9, _THRESHOLDS), method="lower")
        return confidence(np.unique(leads.clip(max=_MAX_LEAD)))

    @cached_property
    def is_answered(self) -> NDArray[np.bool_]:
        """For each of the thresholds, the samples that the stage would answer."""
        found: NDArray[np.bool_] = confidence(self.leads) >= self.thresholds[:, None]
        return found & is_familiar(self.novelty, self.classes, self.max_novelty, self.known_classes)

    @cached_property
    def risks(self) -> Floats:
        """Each answer's chance of differing from the source's, by logistic regression on the lead.

        A threshold that was chosen on the few observed changes alone would sit just above one.
        """
        features = np.column_stack(
            [np.ones_like(self.leads), self.leads / (self.leads.std() + 1e-9)]
        )
        # A tie is taken to change half of the time, unless the samples say otherwise.
        weights, prior = np.zeros(2), np.diag([1.0, 0.01])
        for _ in range(30):
            chances = confidence((features @ weights).clip(-_MAX_LEAD, _MAX_LEAD))
            slope = features.T @ (chances - self.is_changed) + prior @ weights
            curvature = (features.T * chances * (1 - chances)) @ features + prior
            weights -= np.linalg.solve(curvature, slope)
        return chances


@dataclass(frozen=True)
class Plan:
    """A cascade, as the index of a threshold for each early stage, and its mean time."""

    early: tuple[tuple[EarlyStage, int], ...]
    last: LastStage
    seconds: float

    def stages(self, source_log_odds: Floats) -> Iterator[Stage]:
        """Describe the early stages, each calibrated on the samples that it would answer."""
        is_open, points = (
            np.ones(len(source_log_odds), bool),
            np.linspace(0, 1, _CALIBRATION_POINTS),
        )
        for stage, index in self.early:
            rows = is_open & stage.is_answered[index]
            is_open &= ~rows
            ours, theirs = (np.quantile(x[rows], points) for x in (stage.log_odds, source_log_odds))
            yield Stage(
                name=stage.name,
                kind=stage.kind,
                threshold=stage.thresholds[index],
                max_novelty=stage.max_novelty,
                classes=stage.known_classes,
                calibration=tuple(dict(zip(ours.round(4), theirs.round(4), strict=True)).items()),
            )


def fastest_plan(
    early: Sequence[EarlyStage], lasts: Sequence[LastStage], is_allowed: Limit
) -> Plan | None:
    """Return the fastest cascade within the limit, unless a single model is about as fast."""
    best: Plan | None = None
    in_order = sorted(early, key=lambda stage: (stage.part_of is not None, stage.seconds))
    for count in range(_MAX_EARLY_STAGES + 1):
        plans = [
            plan
            for stages, last in product(combinations(in_order, count), lasts)
            if all(stage.part_of is None for stage in stages[:-1])
            if not stages or stages[-1].part_of in (None, last)
            if (plan := _fastest_thresholds(stages, last, is_allowed))
        ]
        found = min(plans, key=lambda plan: plan.seconds, default=None)
        if found and (best is None or found.seconds < (1 - _MIN_SAVING) * best.seconds):
            best = found
    return best if best and best.early else None


def _fastest_thresholds(
    stages: Sequence[EarlyStage], last: LastStage, is_allowed: Limit
) -> Plan | None:
    """Try every combination. Each array has an axis for each stage, and then one of samples."""
    is_open = np.ones(len(last.is_changed), bool)
    seconds = observed = modelled = np.zeros(())
    is_useful = np.ones((), bool)
    for stage in stages:
        seconds = (seconds + stage.seconds * is_open.mean(axis=-1))[..., None]
        answered = is_open[..., None, :] & stage.is_answered
        is_open = is_open[..., None, :] & ~stage.is_answered
        observed = observed[..., None] + (answered & stage.is_changed).mean(axis=-1)
        modelled = modelled[..., None] + (answered * stage.risks.astype(np.float32)).mean(axis=-1)
        is_useful = is_useful[..., None] & answered.any(axis=-1)
    shared = stages[-1].seconds if stages and stages[-1].part_of else 0
    seconds = seconds + max(last.seconds - shared, 0) * is_open.mean(axis=-1)
    # What was observed counts only where it is worse, so that no threshold is picked for its luck.
    early = 100 * np.maximum(modelled, (modelled + observed) / 2)
    # The fewer the samples, the more new data can differ, so one standard error is added.
    early = early + np.sqrt(100 * early / len(last.is_changed))
    late = 100 * (is_open & last.is_changed).mean(axis=-1) + last.unobserved
    seconds = np.where(is_allowed(early, late) & is_useful, seconds, np.inf)
    if not np.isfinite(seconds.min()):
        return None
    indices = map(int, np.unravel_index(seconds.argmin(), seconds.shape))
    return Plan(tuple(zip(stages, indices, strict=True)), last, float(seconds.min()))
