"""One run of `tune`: sharing the time budget among the search, the timing and the confirmation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from toolkit import progress
from toolkit.backends import Backend
from toolkit.deploy.executors import Executor, RuntimeSpec, open_executor
from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.files import scratch_folder
from toolkit.hardware import Machine
from toolkit.models.origin import Origin
from toolkit.models.steps.step import StepContext
from toolkit.tasks import Answer
from toolkit.tuning.backends import ready_made_trials
from toolkit.tuning.choice import choose
from toolkit.tuning.gate import Gate
from toolkit.tuning.search import Search
from toolkit.tuning.split import Parts
from toolkit.tuning.stored import SHORT_BUDGET, stored_trials, without_repeats
from toolkit.tuning.time_budget import fit_to_budget
from toolkit.tuning.timing import Goal, Setting, Timer, Timing
from toolkit.tuning.trials import Scorer, Trial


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
                base, backends[0], self.parts, executor.machine, self.budget
            )
            self.gate = replace(self.gate, samples=len(self.parts.confirm))
            scorer = Scorer(base, backends, executor, self.parts, self.labels, self.gate)
            context = StepContext(base, (self.target, executor.machine), self.parts.calibration)
            timing_seconds = 20 + (0.1 if self.goal.name == "latency" else 0.2) * self.budget
            if self.gate.can_pass:
                self._search(scorer, context, timing_seconds + sample_seconds * self.gate.samples)

            examples = self.parts.search.examples
            timer = Timer(self.chosen.setting, executor, examples, sample_seconds, folder)
            self.timings = timer.timings
            self.chosen = choose(self.trials, scorer, timer, self.goal) or self.chosen

    def _search(self, scorer: Scorer, context: StepContext, reserve: float) -> None:
        """Make and score candidates. It leaves `reserve` seconds, or else half of the time."""
        base, info = context.original, context.original.info
        ready_made = list(ready_made_trials(self.origin, scorer.backends, context.cpus))
        can_compress = (info.variant, info.format) == ("float", "onnx") and self.origin.has_variants
        stored = []
        if can_compress and self.budget < SHORT_BUDGET:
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
                        Search(self.trials, scorer, context).run()
        except OutOfTime:
            self.is_cut_short = True
        self.trials = without_repeats(self.trials, [trial for trial, _ in stored])


def _is_ready(executor: Executor, backend: Backend) -> bool:
    try:
        executor.launcher(backend)
    except ToolkitError as error:
        progress.warn(f"{backend.name} is left out. {error.message}")
        return False
    return True
