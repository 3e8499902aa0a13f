"""Timing candidates against each other in interleaved rounds."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from toolkit import progress
from toolkit.backends import Activity, Backend
from toolkit.benchmark import timing
from toolkit.benchmark.generation import Work
from toolkit.bundle import Bundle
from toolkit.deploy.executors import Launcher, check_parity
from toolkit.errors import SystemFault, ToolkitError
from toolkit.execution.channel import Worker
from toolkit.hardware import Layout
from toolkit.hardware.contention import ContentionMeter, worst_contention
from toolkit.hardware.counters import Counters, read_counters
from toolkit.results.noise import Control, Noise
from toolkit.results.statistics import paired_ratio

_TURN_SECONDS = 0.25
_MIN_ROUNDS, _MAX_ROUNDS = 8, 200
# Compiling a model takes minutes where loading one takes seconds.
_COMPILE_ALLOWANCE = 10


@dataclass(frozen=True)
class Candidate:
    """A model at one setting, ready to be timed."""

    label: str
    bundle: Bundle
    backend: Backend
    launcher: Launcher
    layout: Layout
    batch: int
    length: int | None
    # A folder of cases to cycle through, in place of made-up inputs of that length.
    inputs: Path | None = None
    new_tokens: int | None = None

    def job_for(self, worker: Worker) -> timing.TimingJob:
        bundle = self.bundle.at(worker.inside(self.bundle.path))
        inputs = self.inputs and worker.inside(self.inputs)
        return timing.TimingJob(
            bundle,
            self.backend.name,
            self.layout.threads,
            self.batch,
            self.length,
            inputs,
            self.new_tokens,
        )

    def is_identical_to(self, other: "Candidate") -> bool:
        """Whether both run the same model file in the same way, under whatever name."""
        return self._work() == other._work()

    def _work(self) -> tuple[object, ...]:
        info = self.bundle.info
        model = info.model_digest, info.variant, info.cascade, info.rescoring, info.pooling
        runtime = self.backend.name, self.launcher.image_id, self.layout.shape
        return model, runtime, self.batch, self.length, self.inputs, self.new_tokens


@dataclass
class Measurement:
    """A candidate's workers, and what has been measured of it so far."""

    candidate: Candidate
    error: ToolkitError | None = None
    load_seconds: float = 0.0
    plugin: Activity | None = None
    peak_rss_bytes: int = 0
    latencies: list[float] = field(default_factory=list)
    # Items a second in each round, over all instances.
    rates: list[float] = field(default_factory=list)
    # What each round did, for generation and speech.
    work: list[Work] = field(default_factory=list)
    workers: list[Worker] = field(default_factory=list)
    meter: ContentionMeter = field(default_factory=ContentionMeter)

    def stop(self) -> None:
        while self.workers:
            self.workers.pop().close()

    @contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Record an error and stop the workers, so that the other candidates can go on."""
        try:
            yield
        except ToolkitError as error:
            self.error = error
            self.stop()


def measure(candidates: Sequence[Candidate], seconds: float, timeout: float) -> list[Measurement]:
    """Give each candidate `seconds` of timing, a turn at a time, while the others are idle."""
    with ExitStack() as cleanup:
        measurements = _start_all(candidates, timeout, cleanup)
        _time_in_rounds(measurements, seconds, timeout)
    return measurements


def measure_with_control(
    candidates: Sequence[Candidate], seconds: float, timeout: float
) -> tuple[list[Measurement], Noise]:
    """Measure the candidates and the noise. If several load, a copy of the first is timed too."""
    if not candidates:
        return [], Noise()
    with ExitStack() as cleanup:
        measurements = _start_all(candidates, timeout, cleanup)
        loaded = [measurement for measurement in measurements if not measurement.error]
        copy = None
        if len(loaded) > 1:
            copy = Measurement(loaded[0].candidate)
            cleanup.callback(copy.stop)
            with progress.step("Loading the control"), copy.catching_errors():
                _start(copy, timeout, is_checked=True)
        _time_in_rounds([*loaded, copy] if copy else loaded, seconds, timeout)
    control = None
    if copy and not (copy.error or loaded[0].error):
        control = control_of(copy.rates, loaded[0].rates)
    contention = worst_contention(measurement.meter.result() for measurement in measurements)
    return measurements, Noise(contention, control)


def control_of(copy_rates: Sequence[float], reference_rates: Sequence[float]) -> Control:
    return Control(**vars(paired_ratio(copy_rates, reference_rates)))


def _start_all(
    candidates: Sequence[Candidate], timeout: float, cleanup: ExitStack
) -> list[Measurement]:
    measurements = [Measurement(candidate) for candidate in candidates]
    with progress.step("Loading and warming up", len(measurements)) as advance:
        for measurement in measurements:
            cleanup.callback(measurement.stop)
            advance(0, measurement.candidate.label)
            with measurement.catching_errors():
                _start(measurement, timeout)
            advance()
    return measurements


def _time_in_rounds(measurements: Sequence[Measurement], seconds: float, timeout: float) -> None:
    rounds = min(max(round(seconds / _TURN_SECONDS), _MIN_ROUNDS), _MAX_ROUNDS)
    # One call of an engine outlasts a turn.
    if any(own.candidate.bundle.info.generation for own in measurements):
        rounds = _MIN_ROUNDS
    order = [measurement for measurement in measurements if not measurement.error]
    # Each round has a new order, so that no candidate always follows the same one.
    shuffle = random.Random(0).shuffle
    with progress.step(f"Timing in {rounds} rounds", rounds * len(order)) as advance:
        for _ in range(rounds):
            shuffle(order)
            for measurement in order:
                if not measurement.error:
                    with measurement.catching_errors():
                        _take_turn(measurement, seconds / rounds, timeout)
                advance()


def _start(measurement: Measurement, timeout: float, *, is_checked: bool = False) -> None:
    candidate = measurement.candidate
    bundle, backend, layout = candidate.bundle, candidate.backend, candidate.layout
    if psutil.virtual_memory().available < 2 * bundle.size_bytes * layout.instances:
        raise SystemFault(
            "There is not enough free memory to load it beside the other candidates.",
            "Time fewer at once.",
        )
    # The parity check has a process of its own, so that it adds nothing to the peak memory.
    if not is_checked:
        check_parity(candidate.launcher, bundle, backend, timeout)
    folders = [bundle.path, *filter(None, [candidate.inputs])]
    for cpus in layout.cpus or [None] * layout.instances:
        worker = candidate.launcher.start(layout.threads, folders, cpus, layout.instances)
        measurement.workers.append(worker)
    replies = [own.send(timing.start, candidate.job_for(own)) for own in measurement.workers]
    patience = timeout * (_COMPILE_ALLOWANCE if backend.compiles else 1)
    loads = [reply.result(patience) for reply in replies]
    measurement.load_seconds, measurement.plugin = max(seconds for seconds, _ in loads), loads[0][1]


def _take_turn(measurement: Measurement, seconds: float, timeout: float) -> None:
    layout = measurement.candidate.layout
    before, parent_before = _counters(measurement, timeout), time.process_time()
    replies = [worker.send(timing.take_turn, seconds) for worker in measurement.workers]
    turns = [reply.result(seconds + timeout) for reply in replies]
    after, parent_seconds = _counters(measurement, timeout), time.process_time() - parent_before
    unpinned_threads = None if layout.cpus else layout.threads * layout.instances
    measurement.meter.add(before, after, parent_seconds, unpinned_threads)
    measurement.latencies += [latency for turn in turns for latency in turn.latencies]
    calls_a_second = sum(len(turn.latencies) / turn.seconds for turn in turns)
    measurement.rates.append(measurement.candidate.batch * calls_a_second)
    if work := [turn.work for turn in turns if turn.work]:
        measurement.work.append(sum(work, Work()))
    measurement.peak_rss_bytes = sum(turn.peak_rss_bytes for turn in turns)


def _counters(measurement: Measurement, timeout: float) -> list[Counters]:
    cpus = _watched_cpus(measurement.candidate)
    replies = [worker.send(read_counters, cpus) for worker in measurement.workers]
    return [reply.result(timeout) for reply in replies]


def _watched_cpus(candidate: Candidate) -> tuple[int, ...] | None:
    """Return the pinned CPUs and their SMT siblings, as work on a sibling slows the whole core."""
    pinned = {cpu for cpus in candidate.layout.cpus or () for cpu in cpus}
    cores = (core for group in candidate.launcher.machine.core_groups for core in group.cores)
    siblings = {cpu for core in cores if pinned.intersection(core) for cpu in core}
    return tuple(sorted(pinned | siblings)) or None
