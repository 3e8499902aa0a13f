"""`toolkit compare`: whether a new Result or Bundle is surely worse than an old one."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from pydantic_core import to_jsonable_python

from toolkit import progress
from toolkit.benchmark.rounds import Candidate, Measurement, control_of, measure
from toolkit.benchmark.speedups import across_races, allowing_for, allowing_for_stalls
from toolkit.bundle import INFO_FILE
from toolkit.commands.bench import length_for
from toolkit.commands.evaluate import evaluate
from toolkit.data import Columns
from toolkit.deploy.executors import ExecutorOptions, open_executor
from toolkit.errors import InputError
from toolkit.files import using_home
from toolkit.hardware import Machine, plan_layout
from toolkit.hardware.contention import Contention, ContentionMeter, worst_contention
from toolkit.models.resolve import ModelOptions, resolve
from toolkit.models.tuned import machine_kind, tuned_settings
from toolkit.models.variants import VariantOptions
from toolkit.results.noise import Control, Noise, worst_noise
from toolkit.results.records import EvalRow
from toolkit.results.saved import Saved, SavedRow, read_result
from toolkit.results.statistics import (
    WINNING_MARGIN,
    Estimate,
    paired_drop,
    paired_ratio,
    unpaired_ratio,
)

# Each has new processes, as memory layout makes one process a few percent faster than another.
_HEATS = 5
# Rows are paired by all their settings, and those that are left by fewer and fewer.
_MAY_DIFFER = ((), ("layout",), ("layout", "model"), ("layout", "model", "variant", "backend"))
_FEWEST_ROUNDS = 4
_TIMEOUT = 120.0


@dataclass(frozen=True, kw_only=True)
class CompareRow:
    name: str
    # "throughput", "latency", or the accuracy's metric.
    metric: str
    old: float | None = None
    new: float | None = None
    # Above zero is worse: more time in percent, or points lost.
    slowdown: Estimate | None = None
    drop: Estimate | None = None
    regressed: bool = False
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class CompareResult:
    rows: tuple[CompareRow, ...]
    regressed: bool
    max_slowdown: float
    max_drop: float
    warnings: tuple[str, ...]
    # Of the race between two Bundles, or the worst of each in two Results.
    contention: Contention | None = None
    control: Control | None = None

    def to_json(self) -> dict[str, Any]:
        return dict(to_jsonable_python(self))


@dataclass(frozen=True)
class _Limits:
    slowdown: float
    drop: float

    def speed(self, name: str, metric: str, old: float, new: float, ratio: Estimate) -> CompareRow:
        """`ratio` is the new time over the old."""
        more = Estimate(*(100 * (own - 1) for own in (ratio.value, ratio.low, ratio.high)))
        return CompareRow(
            name=name,
            metric=metric,
            old=old,
            new=new,
            slowdown=more,
            regressed=more.low > self.slowdown,
        )

    def accuracy(
        self, name: str, metric: str, old: float, new: float, drop: Estimate
    ) -> CompareRow:
        return CompareRow(
            name=name, metric=metric, old=old, new=new, drop=drop, regressed=drop.low > self.drop
        )


@using_home()
def compare(
    old: Any,
    new: Any,
    *,
    max_slowdown: float = 5.0,
    max_drop: float = 0.5,
    duration: float = 3.0,
    data: str | Path | None = None,
    columns: Columns | None = None,
    label_map: Mapping[str, str] | None = None,
    trust_pickle: bool = False,
) -> CompareResult:
    """Two Results, or two models, which race for `duration` seconds each and are scored on `data`.

    A row has regressed only if the whole of its 95% interval is past the limit.
    """
    for option, value in (
        ("--max-slowdown", max_slowdown),
        ("--max-drop", max_drop),
        ("--duration", duration),
    ):
        if not 0 <= value < math.inf:
            raise InputError(f"{option} cannot be {value}.", "Give a number from 0 up.")
    limits, are_results = _Limits(max_slowdown, max_drop), {_is_result(old), _is_result(new)}
    if len(are_results) > 1 or (data and are_results == {True}):
        raise InputError(
            "Give two Results, or two Bundles. --data is for Bundles.", "A Result is a .json file."
        )
    if are_results == {True}:
        before, after = read_result(old), read_result(new)
        rows, warnings = list(_of_results(before, after, limits)), list(_differences(before, after))
        warnings += filter(None, (before.evidence_warning(), after.evidence_warning()))
        noise = worst_noise(row.noise for row in (*before.rows, *after.rows))
    else:
        raced, noise = _raced(old, new, duration, limits, trust_pickle)
        rows, warnings = [raced], list(filter(None, [noise.warning()]))
        if data:
            options: dict[str, Any] = {"columns": columns, "label_map": label_map}
            scored = evaluate(new, data, baseline=old, trust_pickle=trust_pickle, **options)
            found, base = scored.rows[0], scored.baseline or scored.rows[0]
            _check_verdict(found, max_drop)
            drop = found.drop or paired_drop(0, 0, found.samples)
            rows.append(limits.accuracy(rows[0].name, found.metric, base.value, found.value, drop))
        else:
            warnings.append("Accuracy was not compared: that takes --data.")
    for warning in warnings:
        progress.warn(warning)
    regressed = any(row.regressed for row in rows)
    return CompareResult(
        rows=tuple(rows),
        regressed=regressed,
        max_slowdown=max_slowdown,
        max_drop=max_drop,
        warnings=tuple(warnings),
        contention=noise.contention,
        control=noise.control,
    )


def _check_verdict(scored: EvalRow, max_drop: float) -> None:
    for output in scored.outputs if scored.metric == "agreement" else ():
        if output.uncertainty and output.is_within(max_drop) is None:
            raise InputError(
                f"It cannot be told whether the drop is within {max_drop:g}.",
                f"{output.uncertainty} `toolkit get --output` saves the kinds in a Bundle.",
            )


def _is_result(given: Any) -> bool:
    if hasattr(given, "rows"):
        return True
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    return bool(path and path.suffix.lower() == ".json" and path.name != INFO_FILE)


def _raced(
    old: Any, new: Any, seconds: float, limits: _Limits, trust_pickle: bool
) -> tuple[CompareRow, Noise]:
    """Each runs as it would be served: on its own backend, and as it was tuned."""
    origins = [resolve(own, ModelOptions(trust_pickle=trust_pickle)) for own in (old, new)]
    with open_executor(ExecutorOptions()) as runner:
        candidates = []
        for label, origin in zip(("old", "new"), origins, strict=True):
            bundle = origin.on(backend := origin.backend(None, []), None, VariantOptions())
            tuned = tuned_settings(bundle.info, runner.machine)
            layout = plan_layout(
                runner.machine, *((tuned.threads, tuned.instances) if tuned else ())
            )
            batch = bundle.info.fixed_batch or (tuned.batch if tuned else 1)
            candidates.append(
                Candidate(
                    label,
                    bundle,
                    backend,
                    runner.launcher(backend),
                    layout,
                    batch,
                    length_for(bundle, None),
                )
            )
        if len({own.length for own in candidates}) > 1:
            raise InputError(
                "The two take inputs of different lengths.", "Compare two forms of one model."
            )
        candidates.append(replace(candidates[0], label="the control"))
        heats: list[list[Measurement]] = [[], [], []]
        with progress.step("Racing them", _HEATS) as advance:
            for heat in range(_HEATS):
                # The first to start is not always the same one.
                step = -1 if heat % 2 else 1
                with progress.reporting_to(None):
                    measurements = measure(candidates[::step], seconds / _HEATS, _TIMEOUT)[::step]
                for own, measurement in zip(heats, measurements, strict=True):
                    if measurement.error:
                        raise measurement.error
                    own.append(measurement)
                advance()
    names = dict.fromkeys(f"{own.bundle.info.name} {own.bundle.info.variant}" for own in candidates)
    old_rates, new_rates, copy_rates = ([geometric_mean(e.rates) for e in own] for own in heats)
    meters = (ContentionMeter.total(measurement.meter for measurement in own) for own in heats)
    contention = worst_contention(meter.result() for meter in meters)
    noise = Noise(contention, control_of(copy_rates, old_rates))
    ratio = allowing_for_stalls(noise, paired_ratio(old_rates, new_rates), *heats[:2])
    ratio = allowing_for(noise, ratio, *candidates[:2])
    before, after = geometric_mean(old_rates), geometric_mean(new_rates)
    return limits.speed(" to ".join(names), "throughput", before, after, ratio), noise


def _differences(old: Saved, new: Saved) -> Iterator[str]:
    def kinds(result: Saved) -> dict[str, str]:
        machines: Sequence[Machine] = list(result.machines.values()) or [result.machine]
        return {machine_kind(own): own.summary() for own in machines}

    before, after = kinds(old), kinds(new)
    if before.keys() != after.keys():
        yield (
            f"The Machines differ, which may explain any change: "
            f"{'; '.join(before.values())} then, and {'; '.join(after.values())} now."
        )
    for which, result in (("old", old), ("new", new)):
        if warning := result.noise_warning():
            yield f"The {which} Result ({result.name}) may mislead. {warning}"
    if old.runner != new.runner:
        yield f"One ran by {old.runner} and the other by {new.runner}."
    if old.expected != new.expected:
        yield "They were scored on different data, so the drop is not paired."


def _of_results(old: Saved, new: Saved, limits: _Limits) -> Iterator[CompareRow]:
    if old.kind != new.kind or old.kind == "tune":
        raise InputError(
            f"{old.name} is from {old.kind}, and {new.name} from {new.kind}.",
            "Give two Results of bench, two of eval, or the two Bundles.",
        )
    pairs = _pairs(old.rows, new.rows)
    if not pairs:
        raise InputError(
            f"{old.name} and {new.name} have no row in common.",
            "Measure both with the same options.",
        )
    for at, before in enumerate(old.rows):
        name, metric = _name(before), before.metric or "throughput"
        if at not in pairs or before.error:
            yield CompareRow(
                name=name,
                metric=metric,
                note="It failed before." if before.error else "The new Result lacks it.",
            )
        elif (after := new.rows[pairs[at]]).error:
            yield CompareRow(
                name=name, metric=metric, regressed=True, note=f"It fails now: {after.error}"
            )
        elif old.kind == "eval":
            yield _accuracy(
                before, after, old.expected if old.expected == new.expected else (), limits
            )
        else:
            yield _speed(before, after, limits)
    for at in sorted(set(range(len(new.rows))) - set(pairs.values())):
        yield CompareRow(
            name=_name(new.rows[at]), metric=new.rows[at].metric or "throughput", note="It is new."
        )


def _name(row: SavedRow) -> str:
    return " ".join(filter(None, row.settings().values()))


def _pairs(old: Sequence[SavedRow], new: Sequence[SavedRow]) -> dict[int, int]:
    pairs: dict[int, int] = {}
    for ignored in _MAY_DIFFER:
        sides: list[dict[tuple[str, ...], list[int]]] = [{}, {}]
        for side, rows, taken in zip(
            sides, (old, new), (set(pairs), set(pairs.values())), strict=True
        ):
            for at in sorted(set(range(len(rows))) - taken):
                key = tuple(
                    value for name, value in rows[at].settings().items() if name not in ignored
                )
                side.setdefault(key, []).append(at)
        for key, own in sides[0].items():
            others = sides[1].get(key, [])
            # One variant or backend stands for another only where there is nothing else.
            if not ignored or (
                len(own) == len(others) == 1 and not ("variant" in ignored and pairs)
            ):
                pairs |= dict(zip(own, others, strict=False))
    # A Job that failed has only its node to be known by.
    failed = {row.node: at for at, row in enumerate(new) if row.error and not row.model}
    return {at: failed[row.node] for at, row in enumerate(old) if row.node in failed} | pairs


def _speed(old: SavedRow, new: SavedRow, limits: _Limits) -> CompareRow:
    metric, before, after = "throughput", old.round_throughputs, new.round_throughputs
    values = old.throughput, new.throughput
    if old.load and old.load.rate and old.latency_ms and new.latency_ms:
        # At a set rate, the throughput is that rate.
        metric, values = "latency", (old.latency_ms.p50, new.latency_ms.p50)
        after, before = _in_rounds(old.samples_ms), _in_rounds(new.samples_ms)
    if min(len(before), len(after)) < _FEWEST_ROUNDS or not all((*before, *after, *values)):
        return CompareRow(name=_name(old), metric=metric, note="It has too few samples to tell.")
    found = unpaired_ratio(list(before), list(after))
    ratio = Estimate(found.value, found.low / WINNING_MARGIN, found.high * WINNING_MARGIN)
    widened = across_races(ratio, *((own.noise, own.threads or 1) for own in (old, new)))
    row = limits.speed(_name(old), metric, values[0] or 0, values[1] or 0, widened)
    if widened.low <= 1 <= widened.high and not ratio.low <= 1 <= ratio.high:
        return replace(row, note="The load or noise during the timing can explain the difference.")
    return row


def _in_rounds(samples: Sequence[float]) -> tuple[float, ...]:
    size = len(samples) // 8
    return tuple(sum(samples[at * size : (at + 1) * size]) / size for at in range(8 * bool(size)))


def _accuracy(old: SavedRow, new: SavedRow, expected: Sequence[Any], limits: _Limits) -> CompareRow:
    if old.metric != new.metric or old.value is None or new.value is None:
        return CompareRow(name=_name(old), metric=old.metric or "", note="The metrics differ.")
    lost = old.value - new.value
    is_paired = len(expected) == len(old.predicted) == len(new.predicted) > 0
    marks = [
        (a == want, b == want)
        for a, b, want in zip(old.predicted, new.predicted, expected, strict=False)
    ]
    drop = (
        paired_drop(marks.count((True, False)), marks.count((False, True)), len(marks))
        if is_paired
        else None
    )
    # Only a metric that is the share of right answers can be paired from what a Result keeps.
    if (
        drop is None
        or old.metric not in ("top1", "accuracy", "rank1")
        or abs(drop.value - lost) > 1e-6
    ):
        half = math.hypot(*(((own.high or 0) - (own.low or 0)) / 2 for own in (old, new)))
        drop = Estimate(lost, lost - half, lost + half)
    return limits.accuracy(_name(old), old.metric or "", old.value, new.value, drop)
