"""Trying variants, recipes and pruning ratios: the cheap ones first."""

import time
from dataclasses import replace
from functools import cache, partial

from toolkit import progress
from toolkit.bundle import Bundle, Target, variant_that_is
from toolkit.errors import ToolkitError
from toolkit.hardware import Machine
from toolkit.optimize.calibration import Calibration
from toolkit.optimize.quantize import target_for
from toolkit.runners.deadline import OutOfTime, seconds_left
from toolkit.tuning.ladder import Ladder, Rung, ratios_up_to
from toolkit.tuning.trials import Judge, Trial
from toolkit.zoo import making

# Enough for the plain recipe's ranges.
_RANGE_SAMPLES = 128
# Below this, pruning gains about as much as fixed scales do, so with few tries those come first.
_MODEST_RATIO = 0.3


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
        runs_bf16 = any("bf16" in backend.variants for backend in self._judge.backends)
        if runs_bf16 and all(map(making.has_bf16, self._cpus)):
            bf16 = partial(making.as_bf16, self._base, self._cpus[1])
            self._judge.attempt(self._add(Trial("bf16")), bf16)

        recipe: str | None = "fitted" if self._base.info.convolutional else "static"
        ladder = self._ladder(plain)
        if plain.search and self._climb(ladder, recipe):
            return
        # Scales for each row cost time, but no outlier can spoil them. Float is safer still.
        if plain.search and recipe == "static" and self._climb(ladder, "fitted"):
            return
        self._climb(replace(ladder, floor=0, ratios=ladder.ratios[1:]), None)

    def _add(self, trial: Trial) -> Trial:
        self._trials.append(trial)
        return trial

    def _plain(self) -> Bundle:
        few = self._calibration.first(_RANGE_SAMPLES)
        is_shipped = making.shipped_ranges(self._base) is not None
        return making.plain_int8(self._base, self._target, None if is_shipped else few)

    def _ladder(self, plain: Trial) -> Ladder:
        floats = self._trials[0].search
        assert floats
        floor = plain.search.changed if plain.search else 0
        ladder = Ladder(self._judge.gate, [0.0], lambda _: 0, floor, 100 - floats.baseline)
        began = time.monotonic()
        try:
            survey = making.surveyed(self._base, self._calibration)
        except ToolkitError as error:
            self._add(Trial("pruned", refusal=error.message))
            progress.warn(f"{error.message} Tuning goes on without pruning.")
            return ladder
        # Until one has been timed, this is the best guess at what a fit takes.
        self._fit_seconds = time.monotonic() - began
        return replace(ladder, ratios=ratios_up_to(survey.max_ratio), harm=cache(survey.harm))

    def _climb(self, ladder: Ladder, recipe: str | None) -> bool:
        """Returns whether any ratio passed. With no `recipe`, the model stays in float."""
        tried: dict[float, Rung] = {}
        while (ratio := ladder.next_ratio(tried)) is not None:
            if seconds_left() < 0.8 * self._fit_seconds:
                raise OutOfTime
            fits_left = seconds_left() / max(self._fit_seconds, 1e-9)
            if fits_left < 4 and recipe == "static" and not tried and ratio < _MODEST_RATIO:
                ratio = 0.0
            elif fits_left < 2.2 and not any(rung.passed for rung in tried.values()):
                ratio = ladder.cautious().next_ratio(tried) or ladder.ratios[0]
            variant = variant_that_is(pruned=ratio, int8=recipe)
            trial, began = self._add(Trial(variant, recipe, ratio or None)), time.monotonic()
            target = self._target if recipe else None
            change = self._base, self._calibration, ratio, target, recipe == "static"
            self._judge.attempt(trial, partial(making.fitted, *change))
            self._fit_seconds = time.monotonic() - began
            if trial.search is None:
                break
            tried[ratio] = Rung(trial.search.changed, trial.refusal is None)
        return any(rung.passed for rung in tried.values())
