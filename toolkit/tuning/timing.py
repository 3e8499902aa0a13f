"""Timing trials on each backend, then finding the best threads, instances and batch for one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from toolkit.backends import Backend
from toolkit.benchmark.rounds import Candidate, measure_with_control
from toolkit.benchmark.speedups import speedup_over
from toolkit.benchmark.workload import Workload
from toolkit.bundle import Bundle
from toolkit.deploy.executors import Executor
from toolkit.execution.deadline import seconds_left
from toolkit.hardware import Layout, default_threads, plan_layout, propose_layouts
from toolkit.results.noise import Noise
from toolkit.results.records import Percentiles
from toolkit.results.statistics import NO_CHANGE, WINNING_MARGIN, Estimate
from toolkit.tasks import task_of
from toolkit.tuning.memory import groups_within, memory_for, room_beside
from toolkit.tuning.trials import Trial

# At most so many candidates are in memory at once, beside the reference and its copy.
_GROUP_SIZE = 5
# Loading a candidate and timing it for the fewest rounds takes these seconds and these calls.
_CANDIDATE_SECONDS, _CANDIDATE_CALLS = 3.0, 30
_MAX_LAYOUTS = 5
# A setting with less than this share of the best speed is not explored further.
_MIN_RELATIVE_SPEED = 0.8
_TIMEOUT = 120.0


@dataclass(frozen=True)
class Setting:
    """One way to run a candidate."""

    trial: Trial
    backend: Backend
    layout: Layout
    batch: int


@dataclass(frozen=True)
class Timing:
    """The speed of one setting, or the error that kept it from running."""

    setting: Setting
    latency_ms: Percentiles | None = None
    throughput: float = 0.0
    # The speed relative to float at the default settings, which was timed in the same rounds.
    speedup: Estimate | None = None
    peak_rss_bytes: int | None = None
    error: str | None = None
    # The noise in those rounds.
    noise: Noise = field(default_factory=Noise)

    @property
    def speed(self) -> float:
        return self.speedup.value if self.speedup else 0.0

    @property
    def p99(self) -> float:
        return self.latency_ms.p99 if self.latency_ms else float("inf")

    def beats(self, other: "Timing") -> bool:
        """Return whether it is faster than `other` by more than noise or load can explain."""
        if self.speedup is None or other.speedup is None:
            return self.speedup is not None
        if other.speedup == NO_CHANGE:
            # They were timed in the same rounds, so the interval allows for the noise already.
            return self.speedup.low > 1 and self.speed > WINNING_MARGIN
        if self.is_distorted_against(other):
            return False
        noises = self.noise, other.noise
        margin = max(WINNING_MARGIN, *(own.deviation for own in noises))
        if self.setting.backend != other.setting.backend:
            margin *= max(own.possible_slowdown() for own in noises)
        is_surely_faster = self.speedup.low > 1 or other.speed < 1
        return is_surely_faster and self.speed > other.speed * margin

    def is_distorted_against(self, other: "Timing") -> bool:
        """Return whether the layouts differ and other load, which favours few threads, was high."""
        is_busy = self.noise.is_busy or (other.noise.is_busy and other.speedup != NO_CHANGE)
        return is_busy and self.setting.layout.shape != other.setting.layout.shape


@dataclass(frozen=True)
class Goal:
    """Latency or throughput, with an optional limit on the 99th percentile of latency."""

    name: str
    max_p99_ms: float | None

    def allows(self, timing: Timing) -> bool:
        return timing.speedup is not None and timing.p99 <= (self.max_p99_ms or float("inf"))

    def best(self, timings: Sequence[Timing]) -> Timing:
        """Return the fastest timing within the limit, or else the one nearest to the limit.

        A later timing replaces an earlier one only if it is faster by more than the noise.
        """
        best, *others = list(filter(self.allows, timings)) or [min(timings, key=lambda t: t.p99)]
        for other in others:
            best = other if other.beats(best) else best
        return best


class Timer:
    """Times settings in groups. Each group includes float, and a copy of float as a control.

    Speed-ups over float can therefore be compared between groups, even if the machine drifts.
    """

    def __init__(
        self,
        reference: Setting,
        executor: Executor,
        workload: Workload,
        folder: Path,
        *,
        is_p99_limited: bool = False,
    ) -> None:
        assert reference.trial.bundle
        self.timings: dict[Setting, Timing] = {}
        self._reference, self._base = reference, reference.trial.bundle
        self._executor, self._workload, self._folder = executor, workload, folder
        self._is_p99_limited = is_p99_limited

    def timings_of(self, trial: Trial) -> list[Timing]:
        return [t for setting, t in self.timings.items() if setting.trial is trial and t.speedup]

    def time_trials(self, trials: Sequence[Trial], backend: Backend) -> None:
        runnable = (trial for trial in trials if trial.runs_on(backend))
        self.time([replace(self._reference, trial=t, backend=backend) for t in runnable])

    def explore(self, trial: Trial, goal: Goal) -> None:
        """Time other layouts, then larger batches while they are faster and within the limit."""
        first = self.timings_of(trial)
        leading = max(timing.speed for timing in first)
        backends = [t.setting.backend for t in first if t.speed >= _MIN_RELATIVE_SPEED * leading]
        settings = [
            replace(self._reference, trial=trial, backend=backend, layout=layout)
            for backend in backends
            for layout in self._layouts(goal)
        ]
        self.time(settings)
        peaks = {setting: self.timings[setting].speed for setting in settings}
        batches = larger_batches(self._base, self._workload, goal)
        for batch in batches:
            leading = goal.best(self.timings_of(trial)).speed
            growing = [s for s in peaks if goal.allows(self.timings[s])]
            growing = [s for s in growing if peaks[s] >= _MIN_RELATIVE_SPEED * leading]
            larger = {replace(s, batch=batch): peaks[s] for s in growing}
            self.time(list(larger))
            # Batches of 2 pad much and share little, so the search goes on even if they are slower.
            peaks = {
                setting: max(peak, self.timings[setting].speed)
                for setting, peak in larger.items()
                if self.timings[setting].speed > peak or batch == batches[0]
            }

    def _layouts(self, goal: Goal) -> list[Layout]:
        machine = self._executor.machine
        if goal.name == "throughput":
            layouts = propose_layouts(machine)
        else:
            widest = default_threads(machine)
            widths = {max(widest >> halvings, 1) for halvings in range(8)}
            widths.add(plan_layout(machine, instances="auto").threads)
            layouts = [plan_layout(machine, width) for width in sorted(widths, reverse=True)]
        indices = np.linspace(0, len(layouts) - 1, min(len(layouts), _MAX_LAYOUTS)).round()
        return [layouts[int(index)] for index in indices]

    def time(self, settings: Sequence[Setting]) -> None:
        """Time the settings that have not been timed yet."""
        new = [s for s in settings if s not in self.timings and s != self._reference]
        if not new and self._reference in self.timings:
            return
        seconds = min(max(seconds_left() / 6 / (len(new) + 2), 0.2), 2.0)
        # A group that the deadline stops gives no result, so groups shrink as time runs out.
        calls = _CANDIDATE_CALLS / (3 if self._workload.is_one_call else 1)
        each = _CANDIDATE_SECONDS + calls * self._workload.sample_seconds
        size = int(min(max(seconds_left() / each - 2, 1), _GROUP_SIZE))
        room = room_beside(self._base, self._reference.backend)
        for group in groups_within(new, self._memory_for, room, size):
            for timing in self._time_together([self._reference, *group], seconds):
                self.timings.setdefault(timing.setting, timing)

    def _memory_for(self, setting: Setting) -> float:
        assert setting.trial.bundle
        copies = 2 if setting.trial.cascade and self._is_p99_limited else 1
        each = memory_for(setting.trial.bundle, self._base, setting.backend)
        return copies * setting.layout.instances * each

    def _time_together(self, settings: Sequence[Setting], seconds: float) -> Iterator[Timing]:
        candidates = list(map(self._candidate, settings))
        # A limit on p99 must hold for a cascade's slow path, however rare that is in the data.
        slow = [s for s in settings if s.trial.cascade and self._is_p99_limited]
        candidates += (self._candidate(setting, is_worst_case=True) for setting in slow)
        measurements, noise = measure_with_control(candidates, seconds, _TIMEOUT)
        if error := measurements[0].error:
            raise error
        worst_cases = dict(zip(slow, measurements[len(settings) :], strict=True))
        for setting, measurement in zip(settings, measurements, strict=False):
            slowest = worst_cases.get(setting, measurement)
            if error := measurement.error or slowest.error:
                yield Timing(setting, error=error.message)
                continue
            own, worst = (
                Percentiles.of(1000 * np.array(m.latencies)) for m in (measurement, slowest)
            )
            yield Timing(
                setting,
                replace(own, p99=max(own.p99, worst.p99)),
                fmean(measurement.rates),
                speedup_over(measurement, measurements[0], noise),
                measurement.peak_rss_bytes,
                noise=noise,
            )

    def _candidate(self, setting: Setting, *, is_worst_case: bool = False) -> Candidate:
        trial, backend, batch = setting.trial, setting.backend, setting.batch
        assert trial.bundle
        bundle = trial.bundle.worst_case() if is_worst_case else trial.bundle
        number, stages = (0, ()) if is_worst_case else (trial.cascade, trial.stages)
        workload = replace(self._workload, stages=stages)
        inputs = write_inputs(self._folder, workload, self._base, batch, number)
        label, launcher = f"{backend.name} {trial}", self._executor.launcher(backend)
        return Candidate(label, bundle, backend, launcher, setting.layout, batch, None, inputs)


def larger_batches(base: Bundle, workload: Workload, goal: Goal) -> Sequence[int]:
    """Return the batch sizes that are worth timing after the first, from the smallest up."""
    int8, processor = base.info.quantization, task_of(base).processor
    can_batch = processor.can_batch and not (int8 and int8.rows_singly) and not workload.calls
    return processor.batch_sizes[1:] if can_batch and goal.name != "latency" else ()


def inputs_folder(folder: Path, batch: int, cascade: int) -> Path:
    return folder / f"batch-{batch}-cascade-{cascade}"


def write_inputs(
    folder: Path, workload: Workload, base: Bundle, batch: int, cascade: int
) -> Path | None:
    """Write the inputs to time on into `folder`, unless they are there, and return their path."""
    # A table's rows are made up as it runs, since a tree is too fast on rows that repeat.
    if task_of(base).processor.varies_timed_inputs:
        return None
    inputs = inputs_folder(folder, batch, cascade)
    return inputs if inputs.exists() else workload.write(inputs, base, batch)
