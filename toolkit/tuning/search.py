"""The search over Recipes: the cheap ones first, and then pruning at several ratios."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile

from toolkit import progress
from toolkit.bundle import Bundle
from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left
from toolkit.models.recipes import apply_steps, step_type, variant_of
from toolkit.models.sources.manifests import shipped_ranges
from toolkit.models.steps.distill import Distill, Recover
from toolkit.models.steps.prune import Prune, sensitivity_analysis
from toolkit.models.steps.quantize import Method, Quantize
from toolkit.models.steps.step import Step, StepContext
from toolkit.tasks import task_of
from toolkit.techniques import TECHNIQUES
from toolkit.tuning.sparsity_search import (
    FEW_CLASSES_SLOPE,
    MANY_CLASSES_SLOPE,
    Outcome,
    SparsitySearch,
    ratios_up_to,
)
from toolkit.tuning.trials import Scorer, Trial

# So many samples are enough to measure the activation ranges for round-to-nearest int8.
_RANGE_SAMPLES = 128
# The shares of the compute to save by positions. The first is tried only if the second fails.
_POSITION_RATIOS = (0.1, 0.2, 0.3, 0.4, 0.5)
# Beside fewer positions or a cascade, the weights get this share of the accuracy budget.
_WEIGHTS_SHARE = 0.25
_MANY_CLASSES = 50


def context_for_ranges(context: StepContext) -> StepContext:
    """Return the context for round-to-nearest int8, which needs few samples or none."""
    samples = None if shipped_ranges(context.original) else context.samples
    return replace(context, calibration=samples and samples.first(_RANGE_SAMPLES))


class Search:
    """Tries Recipes, and adds each to `trials` at once, so that a timeout loses none of them."""

    def __init__(self, trials: list[Trial], scorer: Scorer, context: StepContext) -> None:
        """`trials` starts with the float model, which is the `original` of `context`."""
        self._trials, self._scorer, self._context = trials, scorer, context
        self._base = context.original
        # How long the last refit took, which is the estimate for the next.
        self._fit_seconds = 0.0
        # The time to leave for recovery, once there is a result for it to start from.
        self.spare_seconds = 0.0
        self._passed: dict[float, Method | None] = {}
        # The search over ratios once the model has been analysed, and its outcomes so far.
        self._sparsity: SparsitySearch | None = None
        self._outcomes: dict[float, Outcome] = {}

    def try_cheap_recipes(self) -> Trial:
        """Try what needs no search, and return the trial of round-to-nearest int8."""
        plain = self.try_steps([Quantize("plain")], context_for_ranges(self._context))
        # Scoring by whole calls takes too long to spend on what is slower than an int8 that passes.
        examples = self._scorer.parts.search.examples
        if plain.refusal or not task_of(self._base).for_data(examples).timed_calls(examples):
            self._try_other_techniques()
        return plain

    def ratio_within(self, share: float) -> tuple[float | None, Method | None]:
        """Return the ratio predicted to use this share of the limit, with a method that passed."""
        if not (self._passed and self._sparsity):
            return None, None
        highest, method = max(self._passed.items())
        return min(self._sparsity.aimed_at(share).highest_likely(self._outcomes), highest), method

    def likely_changed(self, trial: Trial) -> float:
        """Return a trial's percentage of changed answers, or the predicted one if that is higher.

        On a few hundred samples, one ratio may by luck change no more than a far lower one.
        """
        if not (self._sparsity and trial.prune) or trial.positions:
            return trial.changed
        predicted = self._sparsity.predicted_changed(trial.unrecovered_ratio, self._outcomes)
        return max(trial.changed, predicted)

    def try_pruning(self, plain: Trial, *, has_cascades: bool = False) -> None:
        """With cascades to come, it first tries a ratio that leaves them most of the limit."""
        method: Method = "fitted" if self._base.info.convolutional else "static"
        unpruned, outcomes = plain, self._outcomes
        if plain.search and task_of(self._base).processor.has_one_size:
            unpruned = self._try_ratio(0.0, method, outcomes)
            best = next(t for t in (unpruned, plain, self._trials[0]) if t.search and not t.refusal)
            if self.search_positions(best):
                self._search_weights_and_positions(method, unpruned, outcomes)
                return
        sparsity = self._sparsity_search(unpruned)
        if plain.search and has_cascades:
            light = sparsity.aimed_at(_WEIGHTS_SHARE).next_ratio(outcomes)
            sparsity = sparsity.beside_cascades()
            if light is not None and light in sparsity.ratios:
                self._try_ratio(light, method, outcomes)
        if plain.search and self._search_weights(sparsity, method, outcomes):
            return
        # Scales for each row cost time, but no outlier can spoil them. Float is safer still.
        if plain.search and method == "static" and self._search_weights(sparsity, "fitted", {}):
            return
        in_float = replace(sparsity, int8_changed=0, ratios=sparsity.ratios[1:])
        self._search_weights(in_float, None, {})

    def try_steps(self, steps: Sequence[Step], context: StepContext) -> Trial:
        """Apply the Steps to the float model, and score the result."""
        trial = Trial(variant_of(steps))
        for step in steps:
            if isinstance(step, Quantize):
                trial.method = step.method
            elif isinstance(step, Prune):
                trial.prune = step.ratio
            elif isinstance(step, Distill):
                trial.method = step.family
            trial.is_recovered |= isinstance(step, Recover)
        self._trials.append(trial)
        self._scorer.evaluate(trial, partial(apply_steps, self._base, steps, context))
        return trial

    def try_reduced(self, source: Trial, bundle: Bundle, title: str) -> Trial:
        """Score a Bundle that has the weights of `source`, and does less with them."""
        trial = Trial(bundle.info.variant, source.method, source.prune, title)
        trial.is_recovered = source.is_recovered
        self._trials.append(trial)
        self._scorer.evaluate(trial, lambda: bundle)
        return trial

    def _try_other_techniques(self) -> None:
        """Try each technique that has no search of its own once, with its default settings."""
        backends = [backend for backend in self._scorer.backends if backend.format == "onnx"]
        for technique in TECHNIQUES:
            step = step_type(technique)()
            if (
                not isinstance(step, Quantize | Prune | Distill)
                and any(technique in backend.variants for backend in backends)
                and step.applies_to(self._base, self._context)
            ):
                self.try_steps([step], self._context)

    def _sparsity_search(self, unpruned: Trial) -> SparsitySearch:
        """Analyse the model's sensitivity. If that fails, the only ratio to try is 0."""
        float_score, output = self._trials[0].search, self._base.info.main_output
        assert float_score
        has_many_classes = len(output.shape) == 2 and (output.fixed(1) or 0) >= _MANY_CLASSES
        search = SparsitySearch(
            self._scorer.gate,
            ratios=[0.0],
            estimated_error=lambda _: 0,
            int8_changed=unpruned.search.changed if unpruned.search else 0,
            float_wrong=100 - float_score.baseline,
            prior_slope=MANY_CLASSES_SLOPE if has_many_classes else FEW_CLASSES_SLOPE,
        )
        began = time.monotonic()
        try:
            analysis = sensitivity_analysis(self._base, self._context)
        except ToolkitError as error:
            self._trials.append(Trial("pruned", refusal=error.message))
            progress.warn(f"{error.message} Tuning goes on without pruning its weights.")
            return search
        # Until a refit has been timed, the analysis is the best guess at how long one takes.
        self._fit_seconds = self._fit_seconds or time.monotonic() - began
        ratios = ratios_up_to(analysis.max_ratio)
        estimate = cache(analysis.estimated_error)
        self._sparsity = replace(search, ratios=ratios, estimated_error=estimate)
        return self._sparsity

    def _search_weights(
        self, sparsity: SparsitySearch, method: Method | None, outcomes: dict[float, Outcome]
    ) -> bool:
        """Try pruning ratios, and return whether any passed. With no `method`, they stay float."""
        while (ratio := sparsity.next_ratio(outcomes)) is not None:
            can_stop = self.spare_seconds and self._passed and len(outcomes) > 1
            if can_stop and 0 < seconds_left() - self.spare_seconds < self._fit_seconds:
                break
            if seconds_left() < 2.2 * self._fit_seconds:
                ratio = sparsity.last_ratio(outcomes) or sparsity.ratios[0]
            if ratio in outcomes or self._try_ratio(ratio, method, outcomes).search is None:
                break
        return any(outcome.passed for outcome in outcomes.values())

    def _try_ratio(
        self, ratio: float, method: Method | None, outcomes: dict[float, Outcome]
    ) -> Trial:
        if seconds_left() < 0.8 * self._fit_seconds:
            raise OutOfTime
        steps: list[Step] = [Prune(ratio)] if ratio else []
        if method:
            steps.append(Quantize(method))
        began = time.monotonic()
        trial = self.try_steps(steps, self._context)
        self._fit_seconds = time.monotonic() - began
        if trial.search:
            outcomes[ratio] = Outcome(trial.search.changed, trial.refusal is None)
        if ratio and not trial.refusal:
            self._passed[ratio] = method
        return trial

    def _search_weights_and_positions(
        self, method: Method, unpruned: Trial, outcomes: dict[float, Outcome]
    ) -> None:
        """Prune a few weights, which costs little accuracy, and then the positions again."""
        if seconds_left() < 1.6 * self._fit_seconds:
            raise OutOfTime
        if ratio := self._sparsity_search(unpruned).aimed_at(_WEIGHTS_SHARE).next_ratio(outcomes):
            pruned = self._try_ratio(ratio, method, outcomes)
            if not pruned.refusal:
                self.search_positions(pruned)

    def search_positions(self, source: Trial) -> bool:
        """Try each ratio in turn, as they need no refit, and return whether any passed."""
        try_ratio = partial(self._try_positions, source, set[str | None]())
        smallest, *others = _POSITION_RATIOS
        return bool(list(takewhile(try_ratio, others))) or try_ratio(smallest)

    def _try_positions(self, source: Trial, sizes: set[str | None], ratio: float) -> bool:
        """Return whether a ratio passed. Two ratios may give one size, which is scored once."""
        assert source.bundle
        try:
            bundle = apply_steps(source.bundle, [Prune(ratio, "positions")], self._context)
        except ToolkitError:
            return False
        pruning = bundle.info.pruning
        assert pruning
        if pruning.positions not in sizes:
            sizes.add(pruning.positions)
            ratio = round(pruning.ratio, 2)
            self._trials.append(Trial(bundle.info.variant, source.method, ratio, pruning.positions))
            self._scorer.evaluate(self._trials[-1], lambda: bundle)
        return self._trials[-1].refusal is None
