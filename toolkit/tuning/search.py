"""Trying variants, recipes and pruning ratios: the cheap ones first."""

import time
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile

from toolkit import progress
from toolkit.bundle import Bundle, Target, variant_that_is
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.techniques import target_for
from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left
from toolkit.hardware import Machine
from toolkit.models import building
from toolkit.tasks import task_of
from toolkit.tuning.sparsity_search import (
    FEW_CLASSES_SLOPE,
    MANY_CLASSES_SLOPE,
    Ladder,
    Rung,
    ratios_up_to,
)
from toolkit.tuning.trials import Judge, Trial

# Enough for the plain recipe's ranges.
_RANGE_SAMPLES = 128
# The shares of the compute to save by positions. The first is tried only if the second fails.
_POSITION_RATIOS = (0.1, 0.2, 0.3, 0.4, 0.5)
# Where positions can be pruned, the weights get this share of what may be lost.
_WEIGHTS_SHARE = 0.25
_MANY_CLASSES = 50


def int8_target(here: Machine, target: Machine) -> Target:
    """8 bits only if both CPUs can sum them, so that what is measured here is what runs there."""
    wanted = target_for(target)
    return wanted if target_for(here).any_features else Target(name=wanted.name)


class Search:
    """Adds to `trials` as it goes, so that they outlast the end of its time."""

    def __init__(
        self,
        trials: list[Trial],
        judge: Judge,
        calibration: Calibration,
        cpus: tuple[Machine, Machine],
    ) -> None:
        """`trials` holds float. `cpus` are this machine and the target."""
        assert trials[0].bundle
        self._base: Bundle = trials[0].bundle
        self._trials, self._judge, self._calibration = trials, judge, calibration
        self._cpus, self._target = cpus, int8_target(*cpus)
        self._fit_seconds = 0.0

    def run(self) -> None:
        plain = self._add(Trial("int8", "plain"))
        self._judge.attempt(plain, self._plain)
        runs_bf16 = any(b.format == "onnx" and "bf16" in b.variants for b in self._judge.backends)
        if runs_bf16 and all(map(building.has_bf16, self._cpus)):
            bf16 = partial(building.as_bf16, self._base, self._cpus[1])
            self._judge.attempt(self._add(Trial("bf16")), bf16)

        recipe: str | None = "fitted" if self._base.info.convolutional else "static"
        whole = plain
        tried: dict[float, Rung] = {}
        if plain.search and task_of(self._base).processor.has_one_size:
            whole = self._fit(0.0, recipe, tried)
            best = next(t for t in (whole, plain, self._trials[0]) if t.search and not t.refusal)
            if self._thin(best):
                self._prune_both(recipe, whole, tried)
                return
        ladder = self._ladder(whole)
        if plain.search and self._climb(ladder, recipe, tried):
            return
        # Scales for each row cost time, but no outlier can spoil them. Float is safer still.
        if plain.search and recipe == "static" and self._climb(ladder, "fitted", {}):
            return
        self._climb(replace(ladder, floor=0, ratios=ladder.ratios[1:]), None, {})

    def _add(self, trial: Trial) -> Trial:
        self._trials.append(trial)
        return trial

    def _plain(self) -> Bundle:
        few = self._calibration.first(_RANGE_SAMPLES)
        is_shipped = building.shipped_ranges(self._base) is not None
        return building.plain_int8(self._base, self._target, None if is_shipped else few)

    def _ladder(self, unpruned: Trial) -> Ladder:
        floats = self._trials[0].search
        assert floats
        floor = unpruned.search.changed if unpruned.search else 0
        output = self._base.info.main_output
        is_many = len(output.shape) == 2 and (output.fixed(1) or 0) >= _MANY_CLASSES
        slope = MANY_CLASSES_SLOPE if is_many else FEW_CLASSES_SLOPE
        ladder = Ladder(self._judge.gate, [0.0], lambda _: 0, floor, 100 - floats.baseline, slope)
        began = time.monotonic()
        try:
            survey = building.surveyed(self._base, self._calibration)
        except ToolkitError as error:
            self._add(Trial("pruned", refusal=error.message))
            progress.warn(f"{error.message} Tuning goes on without pruning its weights.")
            return ladder
        # Until one has been timed, this is the best guess at what a fit takes.
        self._fit_seconds = self._fit_seconds or time.monotonic() - began
        return replace(
            ladder, ratios=ratios_up_to(survey.max_ratio), harm=cache(survey.estimated_error)
        )

    def _climb(self, ladder: Ladder, recipe: str | None, tried: dict[float, Rung]) -> bool:
        """Returns whether any ratio passed. With no `recipe`, the model stays in float."""
        while (ratio := ladder.next_ratio(tried)) is not None:
            if seconds_left() < 2.2 * self._fit_seconds:
                ratio = ladder.last_ratio(tried) or ladder.ratios[0]
            if ratio in tried or self._fit(ratio, recipe, tried).search is None:
                break
        return any(rung.passed for rung in tried.values())

    def _fit(self, ratio: float, recipe: str | None, tried: dict[float, Rung]) -> Trial:
        if seconds_left() < 0.8 * self._fit_seconds:
            raise OutOfTime
        variant = variant_that_is(pruned=ratio, int8=recipe)
        trial, began = self._add(Trial(variant, recipe, ratio or None)), time.monotonic()
        target = self._target if recipe else None
        change = self._base, self._calibration, ratio, target, recipe == "static"
        self._judge.attempt(trial, partial(building.fitted, *change))
        self._fit_seconds = time.monotonic() - began
        if trial.search:
            tried[ratio] = Rung(trial.search.changed, trial.refusal is None)
        return trial

    def _prune_both(self, recipe: str | None, whole: Trial, tried: dict[float, Rung]) -> None:
        """A few weights cost next to nothing, and leave the positions less to save."""
        if seconds_left() < 1.6 * self._fit_seconds:
            raise OutOfTime
        if ratio := self._ladder(whole).aimed_at(_WEIGHTS_SHARE).next_ratio(tried):
            pruned = self._fit(ratio, recipe, tried)
            if not pruned.refusal:
                self._thin(pruned)

    def _thin(self, whole: Trial) -> bool:
        """Returns whether any passed. These take no fit, so they are simply tried in turn."""
        seen: set[str | None] = set()
        smallest, *others = _POSITION_RATIOS
        passed = list(takewhile(partial(self._passes_thinned, whole, seen), others))
        return bool(passed) or self._passes_thinned(whole, seen, smallest)

    def _passes_thinned(self, whole: Trial, seen: set[str | None], ratio: float) -> bool:
        """Two ratios may come to one size, which is scored once and noted in `seen`."""
        assert whole.bundle
        try:
            bundle = building.thinned(whole.bundle, self._base, ratio)
        except ToolkitError:
            return False
        pruning = bundle.info.pruning
        assert pruning
        if pruning.positions not in seen:
            seen.add(pruning.positions)
            trial = Trial(
                bundle.info.variant, whole.recipe, round(pruning.ratio, 2), pruning.positions
            )
            self._judge.attempt(self._add(trial), lambda: bundle)
        return self._trials[-1].refusal is None
