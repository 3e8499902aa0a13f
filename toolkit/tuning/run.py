"""One run of `tune`: sharing the time budget among the search, the timing and the confirmation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean

from toolkit import progress
from toolkit.backends import Backend
from toolkit.benchmark.workload import Workload
from toolkit.deploy.executors import Executor, RuntimeSpec, open_executor
from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.files import scratch_folder
from toolkit.hardware import Machine
from toolkit.models.origin import Origin
from toolkit.models.steps.step import StepContext
from toolkit.models.steps.training_data import TrainingData
from toolkit.results.cascades import Guarantee
from toolkit.results.records import Preparation
from toolkit.results.statistics import CONFIDENCE
from toolkit.tasks import Answer, task_of
from toolkit.tuning.backends import ready_made_trials
from toolkit.tuning.cascades import MIN_SEARCH_SAMPLES, CascadeSearch
from toolkit.tuning.choice import choose
from toolkit.tuning.distilling import RECOVERY_SHARE, Distiller
from toolkit.tuning.gate import Gate
from toolkit.tuning.retrieval_search import RetrievalSearch
from toolkit.tuning.search import Search
from toolkit.tuning.split import Parts
from toolkit.tuning.stored import SHORT_BUDGET, stored_trials, without_repeats
from toolkit.tuning.time_budget import fit_to_budget
from toolkit.tuning.timing import Goal, Setting, Timer, Timing
from toolkit.tuning.trials import Scorer, Trial
from toolkit.tuning.vision_search import VisionSearch

# The share of the budget for labelling the training data. A slow model is too large to prune within
# the budget anyway, and gains most from a student that has seen enough.
_LABELLING_SHARE, _SLOW_LABELLING_SHARE, _SLOW_SECONDS = 0.12, 0.35, 0.1
_TEACHER_CHANGED = 2.0
# Cascades get this share of the budget, and the time of so many of float's passes over the data.
_CASCADE_SHARE, _CASCADE_PASSES = 0.08, 4
# Analysing and refitting a model takes longer than float does for this many samples.
_PRUNING_SAMPLES = 1000


@dataclass(kw_only=True)
class TuningRun:
    """What a run is asked for and has found so far. It is usable wherever the time runs out."""

    origin: Origin
    goal: Goal
    target: Machine
    budget: float
    labels: list[Answer] | None
    parts: Parts
    gate: Gate
    # The first trial is the model as it came, which is also the choice until another beats it.
    trials: list[Trial]
    chosen: Timing
    timings: Mapping[Setting, Timing] = field(default_factory=dict)
    is_cut_short: bool = False
    tries_cascades: bool = True
    # Why students or cascades were not tried, or what limited them.
    notes: list[str] = field(default_factory=list)
    sample_seconds: float = 0.0
    # Whether a short budget starts from the variants that other commands left in the store.
    tries_stored: bool = True
    training: TrainingData | None = None
    # The CPUs of a cluster's nodes. Every candidate is made to be right on these too.
    other_cpus: Sequence[Machine] = ()

    def execute(self, backends: Sequence[Backend]) -> None:
        """Search, time and confirm. It raises OutOfTime at the caller's deadline."""
        base = self.trials[0].bundle
        assert base
        with (
            open_executor(RuntimeSpec()) as executor,
            scratch_folder() as folder,
        ):
            executor.launcher(backends[0])
            backends = [backends[0], *(b for b in backends[1:] if _is_ready(executor, b))]
            self.parts, sample_seconds = fit_to_budget(
                base, backends[0], self.parts, executor.machine, self.budget, self.gate
            )
            self.sample_seconds = sample_seconds
            self.gate = replace(self.gate, samples=len(self.parts.confirm))
            scorer = Scorer(base, backends, executor, self.parts, self.labels, self.gate)
            cpus = self.target, executor.machine, *self.other_cpus
            context = StepContext(base, cpus, self.parts.calibration)
            # There are more settings to time for throughput, and more candidates for a detector.
            has_many = self.goal.name != "latency" or task_of(base).tunes_input_size
            timing_seconds = 20 + (0.2 if has_many else 0.1) * self.budget
            workload = self.workload()
            if self.gate.can_pass:
                # An index serves both parts, so confirming a candidate takes only its queries.
                is_indexed = workload.examples.corpus and all(len(c) == 1 for c in workload.calls)
                confirming = 0 if is_indexed else workload.sample_seconds * self.gate.samples
                self._search(scorer, context, timing_seconds + confirming)

            timer = Timer(
                self.chosen.setting,
                executor,
                workload,
                folder,
                is_p99_limited=bool(self.goal.max_p99_ms),
            )
            self.timings = timer.timings
            self.chosen = choose(self.trials, scorer, timer, self.goal) or self.chosen

    def workload(self) -> Workload:
        """Return the inputs, or the task's whole calls, that candidates are timed on."""
        base, examples = self.trials[0].bundle, self.parts.search.examples
        assert base
        calls = task_of(base).for_data(examples).timed_calls(examples)
        seconds = self.sample_seconds * (fmean(map(len, calls)) if calls else 1)
        return Workload(examples, max(seconds, 1e-9), calls=calls)

    def guarantee(self) -> Guarantee | None:
        """Return the guarantee of the choice. The model as it came changes no answer."""
        if self.gate.max_changed is None:
            return None
        unseen = len(set(self.parts.confirm.digests))
        unchanged = Guarantee(self.gate.max_changed, CONFIDENCE, unseen, changed=0, upper=0.0)
        return self.chosen.setting.trial.guarantee or unchanged

    def preparation(self, baseline: Backend) -> Preparation:
        training = self.training
        return Preparation(
            baseline_backend=baseline.name,
            effort=self.parts.calibration.effort,
            sample_seconds=self.sample_seconds,
            teacher="int8" if training and training.teacher.info.quantization else "float",
            labelling_seconds=training.seconds if training else 0.0,
        )

    def _search(self, scorer: Scorer, context: StepContext, reserve: float) -> None:
        """Make and score candidates. It leaves `reserve` seconds, or else half of the time."""
        base, info = context.original, context.original.info
        ready_made = list(ready_made_trials(self.origin, scorer.backends, context.cpus))
        can_compress = (info.variant, info.format) == ("float", "onnx") and self.origin.has_variants
        stored = []
        if can_compress and self.tries_stored and self.budget < SHORT_BUDGET:
            stored = list(stored_trials(base, self.parts, context.cpus, self.gate.max_drop))
        is_time_short = reserve > seconds_left() / 2
        try:
            with within(max(seconds_left() - reserve, seconds_left() / 2)):
                if ready_made or can_compress:
                    scorer.evaluate_baseline(self.trials[0])
                for trial, make in [*stored, *ready_made]:
                    self.trials.append(trial)
                    scorer.evaluate(trial, make)
                if can_compress:
                    # A stored variant that passed still needs time to be timed and confirmed.
                    has_passed = any(not trial.refusal for trial, _ in stored)
                    with within(seconds_left() / (3 if has_passed and is_time_short else 1)):
                        self._compress(scorer, context)
        except OutOfTime:
            self.is_cut_short = True
        self.trials = without_repeats(self.trials, [trial for trial, _ in stored])

    def _compress(self, scorer: Scorer, context: StepContext) -> None:
        """Try each kind of Recipe. One that runs out of its time leaves the next ones theirs."""
        search = Search(self.trials, scorer, context)
        plain = search.try_cheap_recipes()
        if task_of(context.original).tunes_input_size:
            photos = self.parts.search.examples.inputs
            VisionSearch(search, context, photos, self.sample_seconds, self.notes).run(
                self.trials[0], plain
            )
            return
        context = self._with_training_data(context, plain)
        distiller = Distiller(search, context, self.budget, self.sample_seconds, notes=self.notes)
        if self.parts.search.examples.corpus:
            training = distiller.recovery_seconds and RECOVERY_SHARE * self.budget
            RetrievalSearch(
                self.trials, search, scorer, context, self.tries_cascades, training
            ).run(plain)
            return
        has_cascades = self._can_have_cascades(context)
        # Cascades gain most, so they keep their time. It grows with the time that scoring takes.
        scoring = _CASCADE_PASSES * self.sample_seconds * len(self.parts.search)
        for_cascades = min(scoring + _CASCADE_SHARE * self.budget, 0.45 * seconds_left())
        for_cascades *= has_cascades
        with self._leaving(for_cascades):
            distiller.train_students(is_for_cascade=has_cascades)
        search.spare_seconds = distiller.recovery_seconds
        is_too_slow = seconds_left() - for_cascades < _PRUNING_SAMPLES * self.sample_seconds
        if is_too_slow and has_cascades and distiller.students:
            self.notes.append("Pruning was not tried, as it would not have finished in the budget.")
        else:
            with self._leaving(for_cascades):
                search.try_pruning(plain, has_cascades=has_cascades)
        with self._leaving(for_cascades):
            distiller.recover(len(self.parts.search), is_for_cascade=has_cascades)
        if has_cascades:
            times = self.budget, self.sample_seconds
            CascadeSearch(
                self.trials, scorer, context, *times, search.likely_changed, self.notes
            ).run(distiller.students)

    @contextmanager
    def _leaving(self, seconds: float) -> Iterator[None]:
        try:
            with within(seconds_left() - seconds):
                yield
        except OutOfTime:
            self.is_cut_short = True

    def _with_training_data(self, context: StepContext, int8: Trial) -> StepContext:
        """Add the samples to train on. int8 labels more of them, if it answers as float does."""
        if self.parts.training is None:
            return context
        is_faithful = int8.search and not int8.refusal and int8.changed <= _TEACHER_CHANGED
        teacher = int8.bundle if is_faithful and int8.bundle else context.original
        share = _SLOW_LABELLING_SHARE if self.sample_seconds > _SLOW_SECONDS else _LABELLING_SHARE
        self.training = TrainingData(self.parts.training, teacher, share * self.budget)
        return replace(context, given_training=self.training)

    def _can_have_cascades(self, context: StepContext) -> bool:
        task = task_of(context.original)
        if not (self.tries_cascades and task.has_cascades):
            return False
        reason = task.why_no_stages(self.parts.search.examples.options)
        if not reason and len(self.parts.search) < MIN_SEARCH_SAMPLES:
            reason = f"choosing its thresholds takes {MIN_SEARCH_SAMPLES} samples to search on"
        if reason:
            self.notes.append(f"No cascade was tried, as {reason}.")
        return not reason


def _is_ready(executor: Executor, backend: Backend) -> bool:
    try:
        executor.launcher(backend)
    except ToolkitError as error:
        progress.warn(f"{backend.name} is left out. {error.message}")
        return False
    return True
