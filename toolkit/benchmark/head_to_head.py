"""Timing a new model against an old one, for `compare`."""

from dataclasses import replace
from statistics import geometric_mean

from toolkit import progress
from toolkit.benchmark.on_data import WORST_CASE_WARNING, TimingData
from toolkit.benchmark.planning import choose_length
from toolkit.benchmark.rounds import Candidate, Measurement, control_of, measure
from toolkit.benchmark.speedups import widen_for_noise, widen_for_stalls
from toolkit.deploy.executors import Executor
from toolkit.errors import InputError
from toolkit.hardware import plan_layout
from toolkit.hardware.contention import ContentionMeter, worst_contention
from toolkit.models.origin import Origin
from toolkit.models.prepare import prepare_for
from toolkit.models.recipes import Recipe
from toolkit.models.tuned import tuned_settings
from toolkit.results.noise import Noise
from toolkit.results.records import CompareRow
from toolkit.results.regressions import Tolerance
from toolkit.results.statistics import paired_ratio

# Each has new processes, as memory layout makes one process a few percent faster than another.
_REPEATS = 5
_TIMEOUT = 120.0


def compare_speed(
    old: Origin,
    new: Origin,
    seconds: float,
    tolerance: Tolerance,
    executor: Executor,
    data: TimingData | None,
) -> tuple[CompareRow, Noise]:
    """Time both models for `seconds` each, beside a copy of the old one as a control."""
    before, after = _as_served("old", old, executor), _as_served("new", new, executor)
    if before.length != after.length:
        raise InputError(
            "The two take inputs of different lengths.", "Compare two forms of one model."
        )
    has_cascade = any(own.bundle.info.cascade for own in (before, after))
    if has_cascade and data:
        before, after = (data.given_to(own)[0] for own in (before, after))
    elif has_cascade:
        progress.warn(WORST_CASE_WARNING)
    runs = _measure_repeatedly([before, after, replace(before, label="the control")], seconds)
    old_rates, new_rates, copy_rates = ([geometric_mean(m.rates) for m in own] for own in runs)
    meters = (ContentionMeter.total(measurement.meter for measurement in own) for own in runs)
    contention = worst_contention(meter.result() for meter in meters)
    noise = Noise(contention, control_of(copy_rates, old_rates))
    ratio = widen_for_stalls(noise, paired_ratio(old_rates, new_rates), runs[0], runs[1])
    names = (f"{own.bundle.info.name} {own.bundle.info.variant}" for own in (before, after))
    row = CompareRow(
        name=" to ".join(dict.fromkeys(names)),
        metric="throughput",
        old=geometric_mean(old_rates),
        new=geometric_mean(new_rates),
    )
    return tolerance.judge_speed(row, widen_for_noise(noise, ratio, before, after)), noise


def _as_served(label: str, origin: Origin, executor: Executor) -> Candidate:
    """Set a model up as it would be served: on its own backend, and as it was tuned."""
    backend, machine = origin.backend(None, []), executor.machine
    bundle = prepare_for(origin, Recipe(), backend)
    tuned = tuned_settings(bundle.info, machine)
    layout = plan_layout(machine, tuned.threads, tuned.instances) if tuned else plan_layout(machine)
    batch = bundle.info.fixed_batch or (tuned.batch if tuned else 1)
    length = choose_length(bundle, None)
    return Candidate(label, bundle, backend, executor.launcher(backend), layout, batch, length)


def _measure_repeatedly(candidates: list[Candidate], seconds: float) -> list[list[Measurement]]:
    """Return each candidate's measurements, one from each repeat."""
    runs: list[list[Measurement]] = [[] for _ in candidates]
    with progress.step("Timing them", _REPEATS) as advance:
        for repeat in range(_REPEATS):
            # Every other repeat starts the processes in reverse order.
            step = -1 if repeat % 2 else 1
            with progress.reporting_to(None):
                measurements = measure(candidates[::step], seconds / _REPEATS, _TIMEOUT)[::step]
            for own, measurement in zip(runs, measurements, strict=True):
                if measurement.error:
                    raise measurement.error
                own.append(measurement)
            advance()
    return runs
