"""The order of the search: the candidates are scored, then timed, and one is confirmed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from toolkit import progress
from toolkit.backends import Backend, default_backend
from toolkit.data import Examples
from toolkit.deploy.executors import Executor, RuntimeSpec, open_executor
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.files import scratch_folder
from toolkit.hardware import Layout, default_threads, plan_layout, propose_layouts
from toolkit.models.engine_origin import EngineOrigin
from toolkit.results.statistics import WINNING_MARGIN, Estimate
from toolkit.tuning.engines.candidates import PADDINGS, SHORTLIST_SHARES, Candidates
from toolkit.tuning.engines.prompt_lookup import lookup_speedup, with_lookup
from toolkit.tuning.engines.scoring import EngineScorer
from toolkit.tuning.engines.workloads import TypicalCall, by_typical_length, continuations
from toolkit.tuning.gate import Gate
from toolkit.tuning.timing import Goal, Setting, Timer, Timing
from toolkit.tuning.trials import Trial

# The shares of the budget for running the candidates on the data, and for timing and confirming.
_SCORING_SHARE, _FINISHING_SHARE = 0.4, 0.4
_MIN_SAMPLES = 3
# The work of scoring, in runs of float. A quantized model generates about twice as fast as float,
# but it reads a window of text no faster.
_FLOAT_RUNS = 2.5
_RUNS_FOR_EACH_ENGINE = {
    "whisper": (1 + len(PADDINGS)) / 2,
    "encoder-decoder": (1 + len(SHORTLIST_SHARES) / 2) / 2,
    "decoder": 2,
}
# So many windows measure a rise of perplexity well enough for a limit of 1%, and for any wider one.
_WINDOWS_FOR_A_PERCENT, _ENOUGH_WINDOWS = 48, 16
# A language model's prompts and answers have this many tokens when it is timed, and when prompt
# lookup is tried on so many prompts.
_TIMED_TOKENS, _LOOKUP_TOKENS, _LOOKUP_PROMPTS = 64, 128, 8
# A larger model is not loaded once for each core unless it is the fastest candidate.
_MAX_COPIED_BYTES = 400_000_000
_MAX_LAYOUTS = 3


@dataclass(kw_only=True)
class EngineSearch:
    """What a run is asked for and has found so far. It is usable wherever the time runs out."""

    origin: EngineOrigin
    engines: Sequence[Backend]
    goal: Goal
    gate: Gate
    examples: Examples
    # The rows of `examples` to choose on and to confirm on. They are cut to fit the budget.
    search: Sequence[int]
    confirm: Sequence[int]
    # The text for a converter, and the prompts for a shortlist.
    calibration_text: str
    calibration_prompts: Sequence[Sequence[int]]
    # The first trial is the model as it came, which is also the choice until another beats it.
    trials: list[Trial]
    chosen: Timing
    timings: dict[Setting, Timing] = field(default_factory=dict)
    # How much faster prompt lookup made the chosen candidate, and whether that turned it on.
    lookup: Estimate | None = None
    has_lookup: bool = False
    is_cut_short: bool = True

    def execute(self) -> None:
        """Search, time and confirm. It raises OutOfTime at the caller's deadline."""
        base = self.trials[0].bundle
        assert base
        with open_executor(RuntimeSpec()) as executor, scratch_folder() as folder:
            scorer = EngineScorer(
                base, executor, self.examples, self.search, self.confirm, self.gate
            )
            each = self._fit_to_budget(scorer)
            scorer.search(self.trials[0])
            with suppress(OutOfTime), within((1 - _FINISHING_SHARE) * seconds_left()):
                self._try_all(Candidates(self.origin, scorer, self.trials, self.calibration_text))
                self.is_cut_short = False
            timer = Timer(self.chosen.setting, executor, self._workload(scorer, each), folder)
            self.timings = timer.timings
            timer.time([self._first_setting(executor, own) for own in self._passed()])
            self.chosen = self.timings[self.chosen.setting]
            self._choose(scorer)
            self._try_other_settings(timer, executor)
            self._try_lookup(executor)

    def _fit_to_budget(self, scorer: EngineScorer) -> float:
        """Keep as many rows as every candidate can be scored on. Return float's seconds for one."""
        each, kind = scorer.seconds_for_each(), self.origin.kind
        runs = _FLOAT_RUNS + len(self.engines) * _RUNS_FOR_EACH_ENGINE[kind]
        most = _SCORING_SHARE * seconds_left() / (runs * each)
        if kind == "decoder" and self.gate.max_drop:
            most = min(most, max(_WINDOWS_FOR_A_PERCENT / self.gate.max_drop**2, _ENOUGH_WINDOWS))
        count = max(int(min(most, len(self.examples))), _MIN_SAMPLES)
        self.search = scorer.search_rows = self.search[:count]
        self.confirm = scorer.confirm_rows = self.confirm[:count]
        return each

    def _try_all(self, candidates: Candidates) -> None:
        for engine in self.engines:
            candidates.try_int8(engine)
        for engine in self.engines:
            if self.origin.kind == "whisper":
                candidates.try_shorter_windows(engine)
            elif self.origin.kind == "decoder":
                candidates.try_int4(engine)
            elif engine.name == "ctranslate2" and self.calibration_prompts:
                candidates.try_shortlists(engine, self.calibration_prompts)

    def _passed(self) -> list[Trial]:
        return [own for own in self.trials if own.search and not own.refusal]

    def _prompts(self, tokens: int) -> Examples:
        base = self.trials[0].bundle
        assert base and base.info.max_length
        return continuations(
            self.examples.take(self.search), min(tokens, base.info.max_length // 2)
        )

    def _workload(self, scorer: EngineScorer, seconds_for_each: float) -> TypicalCall:
        if self.origin.kind == "decoder":
            examples = self._prompts(_TIMED_TOKENS)
        else:
            examples = by_typical_length(self.examples.take(self.search), scorer.float_answers())
        return TypicalCall(examples, seconds_for_each * self.chosen.setting.batch)

    def _first_setting(self, executor: Executor, trial: Trial) -> Setting:
        """Return the setting that usually suits the goal best, at which all are compared."""
        assert trial.bundle
        first = replace(
            self.chosen.setting, trial=trial, backend=default_backend(trial.bundle.info.format)
        )
        if self.goal.name == "latency" or trial.bundle.size_bytes > _MAX_COPIED_BYTES:
            return first
        return replace(first, layout=propose_layouts(executor.machine)[-1])

    def _choose(self, scorer: EngineScorer) -> None:
        """Take the fastest that beats the model as it came, and passes on the unseen rows too."""
        timed = (own for own in self.timings.values() if own.beats(self.chosen))
        for timing in sorted(timed, key=lambda own: (not self.goal.allows(own), -own.speed)):
            trial = timing.setting.trial
            if trial is self.trials[0] or scorer.confirm(trial):
                self.chosen = timing
                return

    def _try_other_settings(self, timer: Timer, executor: Executor) -> None:
        """Time the chosen candidate with other threads, and for throughput with other batches."""
        first = self.chosen.setting
        others = [replace(first, layout=own) for own in self._layouts(executor)]
        if self.goal.name == "throughput":
            others += (replace(first, batch=own) for own in (first.batch // 2, 2 * first.batch))
        timer.time(others)
        self.chosen = self.goal.best([self.chosen, *timer.timings_of(first.trial)])

    def _layouts(self, executor: Executor) -> list[Layout]:
        machine = executor.machine
        if self.goal.name == "throughput":
            layouts = propose_layouts(machine)
            return layouts[:: -(-len(layouts) // _MAX_LAYOUTS)]
        # Memory limits decoding, so fewer threads may be as fast or faster.
        widths = {max(default_threads(machine) >> halvings, 1) for halvings in range(_MAX_LAYOUTS)}
        return [plan_layout(machine, width) for width in sorted(widths, reverse=True)]

    def _try_lookup(self, executor: Executor) -> None:
        setting = self.chosen.setting
        trial, engine, threads = setting.trial, setting.backend, setting.layout.threads
        if not (self.origin.kind == "decoder" and engine.has_prompt_lookup and setting.batch == 1):
            return
        assert trial.bundle
        prompts = self._prompts(_LOOKUP_TOKENS)
        prompts = prompts.take(range(min(len(prompts), _LOOKUP_PROMPTS)))
        with (
            progress.step("Timing prompt lookup"),
            executor.launcher(engine).start(threads, [trial.bundle.path]) as worker,
        ):
            job = worker.send(lookup_speedup, trial.bundle, engine.name, threads, prompts)
            self.lookup = job.result()
        self.has_lookup = self.lookup.low > 1 and self.lookup.value > WINNING_MARGIN
        if self.has_lookup:
            trial.bundle = with_lookup(trial.bundle)
