"""The search for cascades: make early stages, measure them, and try the best combinations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from toolkit import progress
from toolkit.bundle import Bundle
from toolkit.bundle.cascade import StageKind
from toolkit.compression.cascade.thresholds import EarlyStage, LastStage, Plan, fastest_plan
from toolkit.compression.distillation.jobs import Family
from toolkit.errors import InputError, ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.execution.ready import run_job
from toolkit.hardware import default_threads, detect
from toolkit.models.recipes import apply_steps
from toolkit.models.steps.cascade import Cascade, MakeStage
from toolkit.models.steps.distill import stage_description
from toolkit.models.steps.prune import Prune
from toolkit.models.steps.step import StepContext
from toolkit.models.tuned import machine_kind
from toolkit.tasks import task_of
from toolkit.tuning.known_classes import KnownClasses
from toolkit.tuning.resuming import cached
from toolkit.tuning.stage_probes import Probe, probe_early, probe_last
from toolkit.tuning.trials import Scorer, Trial

# Thresholds that are chosen on fewer samples would be mostly chance.
MIN_SEARCH_SAMPLES = 50
# The shares of the compute that a vision stage saves. The first three that a model allows are used.
_REDUCTIONS, _MAX_REDUCTIONS = (0.74, 0.66, 0.48, 0.38), 3
# The shares of a model's operations that an early exit has, or a student of its first layers.
_EXIT_DEPTHS, _STUDENT_DEPTHS = (0.3, 0.55), (0.3, 0.2, 0.42)
# Fitting the head of each may take this share of the budget.
_HEAD_SHARE = 0.025
_MIN_SAMPLES_A_CLASS = 20
_MAX_LAST_STAGES = 6
# The shares of the accuracy limit that cascades aim at. The usual one leaves the gate's margin.
_USUAL_AIM, _CAREFUL_AIMS = 0.78, (0.5, 0.25)
_LAST_STAGES_TRIED, _UNPRUNED = 3, 1e-9
# Making and measuring stages leaves this share of the time for scoring the cascades.
_SCORING_SHARE = 0.35
_PROBE = TypeAdapter(Probe)


@dataclass
class CascadeSearch:
    trials: list[Trial]
    scorer: Scorer
    context: StepContext
    budget: float
    # The time that float takes for one sample.
    sample_seconds: float
    # The percentage of answers that a single model is taken to change.
    likely_changed: Callable[[Trial], float]
    notes: list[str] = field(default_factory=list)
    _early: dict[EarlyStage, Bundle] = field(default_factory=dict)

    def run(self, students: Mapping[Family, Bundle]) -> None:
        """Add the best cascades to the trials. A stage that cannot be made is left out."""
        lasts = {self._as_last(trial): trial for trial in self._single_models()}
        with suppress(OutOfTime), within((1 - _SCORING_SHARE) * seconds_left()):
            for family, student in students.items():
                self._add(f"{family}-student", student, MakeStage("student"))
            self._add_reduced(list(lasts.values()))
            self._add_first_layers(lasts)
        if not self._early:
            return
        plans = dict.fromkeys(filter(None, self._plans(lasts)))
        if not plans:
            self.notes.append("No cascade was faster than a single model within the limit.")
        for plan in plans:
            self._try(plan, lasts[plan.last])

    def _plans(self, lasts: Mapping[LastStage, Trial]) -> Iterator[Plan | None]:
        """Yield the fastest cascade, and ever safer ones in case that is not confirmed."""
        floats = self.trials[0].search
        assert floats

        def fastest(aim: float, pruned_below: float) -> Plan | None:
            able = [own for own, trial in lasts.items() if trial.unrecovered_ratio < pruned_below]
            limit = partial(self.scorer.gate.scaled(aim).allows_cascade, floats)
            return fastest_plan([*self._early], able, limit)

        yield fastest(1, 1)
        # A few hundred samples can flatter a pruned model, so each next plan has a larger one.
        ratio = 1.0
        for _ in range(_LAST_STAGES_TRIED):
            yield (plan := fastest(_USUAL_AIM, max(ratio, _UNPRUNED)))
            ratio = lasts[plan.last].unrecovered_ratio if plan else 0
        yield from (fastest(aim, _UNPRUNED) for aim in _CAREFUL_AIMS)

    def _single_models(self) -> list[Trial]:
        """Return the candidates for the last stage: those that no other beats in size and error."""
        passed = [t for t in self.trials[1:] if t.search and t.bundle and not t.refusal]
        passed = [t for t in passed if self._can_be_last(t)]

        def is_beaten(trial: Trial) -> bool:
            larger = (other for other in passed if (other.prune or 0) > (trial.prune or 0))
            return any(self.likely_changed(own) <= self.likely_changed(trial) for own in larger)

        kept = sorted((t for t in passed if not is_beaten(t)), key=lambda t: t.prune or 0)
        return [self.trials[0], *kept[:2], *kept[2:][3 - _MAX_LAST_STAGES :]]

    def _can_be_last(self, trial: Trial) -> bool:
        return trial.runs_on(self.scorer.backends[0]) and "distilled" not in trial.variant

    def _as_last(self, trial: Trial) -> LastStage:
        assert trial.bundle
        probe = self._probe("Timing a last stage", probe_last, trial.bundle)
        is_changed = self._is_changed(self._classes(trial.bundle))
        return LastStage(probe.seconds, is_changed, self.likely_changed(trial) - trial.changed)

    def _add_reduced(self, singles: Sequence[Trial]) -> None:
        """Add a vision model at fewer pixels or tokens. int8 comes before float."""
        if not task_of(self.context.original).processor.has_one_size:
            return
        source = min(
            singles, key=lambda t: (bool(t.prune), t.variant == "float", t.method == "plain")
        )
        assert source.bundle
        names = set[str]()
        for ratio in _REDUCTIONS:
            with suppress(InputError):
                reduced = apply_steps(source.bundle, [Prune(ratio, "positions")], self.context)
                assert reduced.info.pruning
                if (name := str(reduced.info.pruning.positions).replace(" ", "-")) not in names:
                    names.add(name)
                    self._add(name, reduced, MakeStage("reduced"))
            if len(names) == _MAX_REDUCTIONS:
                return

    def _add_first_layers(self, lasts: Mapping[LastStage, Trial]) -> None:
        """Add early exits from the fastest single model, or students of its first layers."""
        base, training = self.context.original, self.context.training
        if training is None or training.refusal() or base.info.convolutional:
            return
        classes = stage_description(base, self.context).main_output.fixed(1) or 2
        if len(training.examples) < _MIN_SAMPLES_A_CLASS * classes:
            return
        is_alone = bool(task_of(base).cascade_options(self.context.training_options))
        # A student of the first layers does better without the errors of pruning.
        able = [
            own
            for own, trial in lasts.items()
            if not (trial.prune if is_alone else trial.positions)
        ]
        last = min(able, key=lambda own: own.seconds)
        kind: StageKind = "layers" if is_alone else "exit"
        for depth in _STUDENT_DEPTHS if is_alone else _EXIT_DEPTHS:
            step, source = MakeStage(kind, depth, _HEAD_SHARE * self.budget), lasts[last].bundle
            assert source
            self._add(f"{kind}-{100 * depth:.0f}", source, step, None if is_alone else last)

    def _add(
        self, name: str, source: Bundle, step: MakeStage, part_of: LastStage | None = None
    ) -> None:
        try:
            stage = apply_steps(source, [step], self.context)
            threads = 1 if step.kind == "student" else None
            title = f"Measuring the early stage {name}"
            probe = self._probe(title, probe_early, stage, self.context.original, threads=threads)
            known = self._known.in_any_data if step.kind == "reduced" else self._known.in_training
        except ToolkitError as error:
            progress.note(f"The early stage {name} is left out. {error.message}")
            return
        classes = np.array(probe.classes)
        leads, odds, novelty = map(np.array, (probe.leads, probe.log_odds, probe.novelty))
        is_changed = self._is_changed(self._in_order_of_answers[classes])
        early = EarlyStage(
            name, step.kind, probe.seconds, is_changed, classes, leads, odds, novelty
        )
        self._early[replace(early, known_classes=known, part_of=part_of)] = stage
        progress.note(
            f"The early stage {name} alone changes {is_changed.mean():.1%} of the answers."
        )

    def _probe(
        self, title: str, job: Callable[..., Probe], *bundles: Bundle, threads: int | None = None
    ) -> Probe:
        backend, part, here = self.scorer.backends[0], self.scorer.parts.search, detect()
        arguments = *bundles, backend.name, threads or default_threads(here), part.examples
        key = [
            "probe",
            bundles[0].checksum,
            backend.name,
            self.scorer.key_of(part),
            machine_kind(here),
        ]
        (found,), _ = cached(
            key, lambda: [_PROBE.dump_python(run_job(title, backend, job, *arguments), mode="json")]
        )
        return _PROBE.validate_python(found)

    def _classes(self, bundle: Bundle) -> list[int]:
        return [answer[0] for answer in self.scorer.searched(bundle).answers]

    def _is_changed(self, classes: Any) -> Any:
        return np.array(classes) != self._source_classes

    @cached_property
    def _source_classes(self) -> Any:
        return np.array(self._classes(self.context.original))

    @cached_property
    def _in_order_of_answers(self) -> Any:
        """The index that answers use for each of a stage's classes. A stage sorts its labels."""
        base, options = self.context.original, self.context.training_options
        if labels := task_of(base).cascade_options(options).get("candidate_labels"):
            return np.array(list(map(list(options["candidate_labels"]).index, labels)))
        return np.arange(self._known.count)

    @cached_property
    def _known(self) -> KnownClasses:
        return KnownClasses(self.scorer, self.context, self.sample_seconds, self.notes)

    def _try(self, plan: Plan, last: Trial) -> None:
        scores = np.array(self.scorer.searched(self.context.original).scores).clip(1e-12, 1 - 1e-12)
        stages = plan.stages(np.log(scores / (1 - scores)))
        bundles = (self._early[stage] for stage, _ in plan.early)
        step = Cascade(tuple(zip(stages, bundles, strict=True)))
        assert last.bundle
        bundle = apply_steps(last.bundle, [step], self.context)
        trial = replace(last, variant=bundle.info.variant, search=None, confirmed=None)
        trial.cascade = 1 + sum(bool(other.cascade) for other in self.trials)
        self.trials.append(trial)
        self.scorer.evaluate(trial, lambda: bundle)
