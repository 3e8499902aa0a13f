"""Tuning a model that runs on engines: each engine's variants are scored on it, and then timed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from toolkit.agreement.recording import Recorded
from toolkit.backends import Backend, default_backend
from toolkit.benchmark.rounds import Candidate, measure_with_control
from toolkit.benchmark.speedups import speedup_over
from toolkit.benchmark.workload import Workload
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.deploy.executors import Executor, RuntimeSpec, open_executor
from toolkit.errors import ToolkitError
from toolkit.evaluation.dataset import Dataset
from toolkit.evaluation.runs import Run, record_run
from toolkit.evaluation.scoring import labels_in
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.files import scratch_folder
from toolkit.hardware import plan_layout
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.recipes import Recipe
from toolkit.models.steps.int4 import Int4
from toolkit.models.steps.quantize import Quantize
from toolkit.models.steps.step import Step
from toolkit.results.records import BenchRow, Score, timed_row
from toolkit.tasks import task_of
from toolkit.tuning.gate import score
from toolkit.tuning.timing import Goal, Setting, Timing
from toolkit.tuning.trials import Trial

_STEPS: dict[str, tuple[Step, ...]] = {
    "int8": (Quantize(),),
    "int4": (Int4(32, "sensitive"), Int4(32, "output"), Int4(64, "nothing")),
}
# The seconds of silence that Whisper's encoder gets after a clip, from the safest down.
_PADDINGS = (10.0, 5.0, 2.0)
# The shares of the budget for running the candidates on the data, and for timing and confirming.
_SCORING_SHARE, _FINISHING_SHARE = 0.4, 0.45
_PROBED_SAMPLES, _MIN_SAMPLES = 5, 3
# A language model is timed on prompts and answers of this many tokens.
_TIMED_TOKENS = 64
_TIMING_SECONDS, _TIMEOUT = 4.0, 600.0
# With at least this many threads, half as many may be as fast, since memory limits decoding.
_MANY_THREADS = 4


@dataclass(kw_only=True)
class EngineSearch:
    """What a run is asked for and has found so far. It is usable wherever the time runs out."""

    origin: EngineOrigin
    engines: Sequence[Backend]
    goal: Goal
    max_drop: float
    strict: bool
    examples: Examples
    # The rows of `examples` to choose on and to confirm on. They are cut to fit the budget.
    search: Sequence[int]
    confirm: Sequence[int]
    # The first trial is the model as it came, which is also the choice until another beats it.
    trials: list[Trial]
    chosen: Timing
    timings: dict[Setting, Timing] = field(default_factory=dict)
    is_cut_short: bool = False
    _floats: dict[bool, Recorded] = field(default_factory=dict)

    def execute(self) -> None:
        """Search, time and confirm. It raises OutOfTime at the caller's deadline."""
        self.is_cut_short = True
        with open_executor(RuntimeSpec()) as executor:
            self._fit_to_budget(executor)
            self.trials[0].search = self._score(executor, self.trials[0], is_confirming=False)
            with suppress(OutOfTime), within((1 - _FINISHING_SHARE) * seconds_left()):
                self._try_variants(executor)
                self._try_shorter_windows(executor)
                self.is_cut_short = False
            self._time(executor)
            self._choose(executor)

    def _recipes(self) -> list[tuple[Backend, Step | None]]:
        """Return the quantized variants of every engine, and then the other engines' float."""
        quantized: list[tuple[Backend, Step | None]] = [
            (engine, step)
            for variant, steps in _STEPS.items()
            for engine in self.engines
            if self.origin.convert and variant in engine.variants
            for step in steps
        ]
        return quantized + [(engine, None) for engine in self.engines[1:]]

    def _fit_to_budget(self, executor: Executor) -> None:
        """Keep as many rows as every candidate can be scored on, going by float's speed."""
        seconds = []
        executor.launcher(self.engines[0])
        for count in (1, _PROBED_SAMPLES):
            began = time.monotonic()
            self._record(executor, self.trials[0], self.search[:count], None)
            seconds.append(time.monotonic() - began)
        each = max((seconds[1] - seconds[0]) / (_PROBED_SAMPLES - 1), 0.01)
        runs = len(self._recipes()) + len(_PADDINGS) * (self.origin.kind == "whisper") + 3
        count = max(int(min(_SCORING_SHARE * seconds_left() / (runs * each), 1e9)), _MIN_SAMPLES)
        self.search, self.confirm = self.search[:count], self.confirm[:count]

    def _try_variants(self, executor: Executor) -> None:
        for engine, step in self._recipes():
            trial = Trial(step.technique if step else "float")
            trial.format = None if engine is self.engines[0] else engine.format
            trial.method = f"g{step.group_size} {step.wider}" if isinstance(step, Int4) else None
            self.trials.append(trial)
            try:
                recipe = Recipe((step,) if step else ())
                trial.bundle = self.origin.in_variant(recipe, engine.format)
                self._judge(executor, trial)
            except ToolkitError as error:
                trial.refusal = error.message

    def _try_shorter_windows(self, executor: Executor) -> None:
        source = [own for own in self.trials if own.search and not own.refusal][-1]
        assert source.bundle and source.bundle.info.generation
        info, generation = source.bundle.info, source.bundle.info.generation
        for padding in _PADDINGS if generation.kind == "whisper" else ():
            changes = {
                "generation": generation.model_copy(update={"padding_seconds": padding}),
                "recipe": (*info.recipe, {"step": "shorter-window", "padding_seconds": padding}),
            }
            bundle = Bundle(source.bundle.path, info.model_copy(update=changes))
            window = f"a window of the clip and {padding:g} s"
            self.trials.append(trial := Trial(info.variant, positions=window, bundle=bundle))
            self._judge(executor, trial)
            if trial.refusal:
                return

    def _judge(self, executor: Executor, trial: Trial, *, is_confirming: bool = False) -> None:
        found = self._score(executor, trial, is_confirming=is_confirming)
        setattr(trial, "confirmed" if is_confirming else "search", found)
        lost = found.drop.high if self.strict and is_confirming else found.drop.value
        if not lost <= self.max_drop:
            bound = "may lose" if self.strict and is_confirming else "lost"
            where = "the unseen samples" if is_confirming else "the search"
            trial.refusal = f"It {bound} {lost:.2f} in {where}, and the limit is {self.max_drop:g}."

    def _score(self, executor: Executor, trial: Trial, *, is_confirming: bool) -> Score:
        rows, base = self.confirm if is_confirming else self.search, self.trials[0]
        if is_confirming not in self._floats:
            self._floats[is_confirming] = self._record(executor, base, rows, None)
        floats = self._floats[is_confirming]
        ours = floats if trial is base else self._record(executor, trial, rows, floats)
        assert base.bundle
        task, examples = task_of(base.bundle), self.examples.take(rows)
        labels = labels_in(task, examples, None) if examples.labels else None
        found = score(task, ours, floats, labels)
        # How many words change says little of the drop here, so that is taken as it was measured.
        return replace(found, predicted_drop=found.drop.value)

    def _record(
        self, executor: Executor, trial: Trial, rows: Sequence[int], floats: Recorded | None
    ) -> Recorded:
        assert trial.bundle
        run = Run(trial.bundle, default_backend(trial.bundle.info.format))
        data = Dataset([self.examples.take(rows)])
        return record_run(run, executor, data, None, floats.answers if floats else ())

    def _settings(self, executor: Executor, trial: Trial) -> Iterator[Setting]:
        assert trial.bundle
        engine, widest = default_backend(trial.bundle.info.format), plan_layout(executor.machine)
        batch = task_of(trial.bundle).batch_size if self.goal.name == "throughput" else 1
        yield Setting(trial, engine, widest, batch)
        if widest.threads >= _MANY_THREADS:
            yield Setting(trial, engine, plan_layout(executor.machine, widest.threads // 2), batch)

    def _time(self, executor: Executor) -> None:
        passed = (own for own in self.trials if own.search and not own.refusal)
        settings = [own for trial in passed for own in self._settings(executor, trial)]
        base, batch = self.trials[0].bundle, settings[0].batch
        assert base
        with scratch_folder() as folder:
            tokens, calls = _TIMED_TOKENS, None
            if self.origin.kind == "decoder":
                tokens = min(tokens, (base.info.max_length or 0) // 2)
            else:
                workload = Workload.of_calls(self.examples.take(self.search), batch)
                calls = workload.write(folder / "calls", base, batch)
            candidates = [
                Candidate(
                    f"{own.backend.name} {own.trial}",
                    own.trial.bundle or base,
                    own.backend,
                    executor.launcher(own.backend),
                    own.layout,
                    batch,
                    tokens,
                    calls,
                    tokens,
                )
                for own in settings
            ]
            measured, noise = measure_with_control(candidates, _TIMING_SECONDS, _TIMEOUT)
        if error := measured[0].error:
            raise error
        for setting, own in zip(settings, measured, strict=True):
            if own.error:
                self.timings[setting] = Timing(setting, error=str(own.error))
                continue
            row = BenchRow(model="", backend="", variant="", batch=batch)
            row, speedup = (
                timed_row(row, own.latencies, own.rates),
                speedup_over(own, measured[0], noise),
            )
            self.timings[setting] = Timing(
                setting,
                row.latency_ms,
                row.throughput or 0,
                speedup,
                own.peak_rss_bytes,
                None,
                noise,
            )
        self.chosen = self.timings[settings[0]]

    def _choose(self, executor: Executor) -> None:
        """Take the fastest that beats the model as it came, and passes on the unseen rows too."""
        timed = (own for own in self.timings.values() if own.beats(self.chosen))
        for timing in sorted(timed, key=lambda own: (not self.goal.allows(own), -own.speed)):
            trial = timing.setting.trial
            if trial is not self.trials[0] and trial.confirmed is None:
                self._judge(executor, trial, is_confirming=True)
            if not trial.refusal:
                self.chosen = timing
                return
