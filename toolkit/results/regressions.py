"""Deciding whether a new measurement is surely worse than an old one, row by row."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from toolkit.bundle.evidence import RISING_METRICS
from toolkit.errors import InputError
from toolkit.models.tuned import machine_kind
from toolkit.results.noise import widen_across_runs
from toolkit.results.records import BenchRow, CompareRow, EvalRow
from toolkit.results.saved import Row, Saved, describe_settings
from toolkit.results.statistics import WINNING_MARGIN, Estimate, paired_drop, unpaired_ratio

# Rows are paired by all their settings first, and those that are left by fewer and fewer.
_MAY_DIFFER = ((), ("layout",), ("layout", "model"), ("layout", "model", "variant", "backend"))
_FEWEST_ROUNDS = 4
_LATENCY_ROUNDS = 8
# Only a metric that is the share of right answers can be paired from what a Result keeps.
_PAIRABLE_METRICS = ("top1", "accuracy", "rank1")


@dataclass(frozen=True)
class Tolerance:
    """How much worse a row may get: in percent of time, and in points of accuracy."""

    max_slowdown: float
    max_drop: float

    def judge_speed(self, row: CompareRow, ratio: Estimate) -> CompareRow:
        """Add the verdict to a row. `ratio` is the new time over the old."""
        percent = Estimate(*(100 * (end - 1) for end in (ratio.value, ratio.low, ratio.high)))
        return replace(row, slowdown=percent, regressed=percent.low > self.max_slowdown)

    def judge_accuracy(self, row: CompareRow, drop: Estimate) -> CompareRow:
        return replace(row, drop=drop, regressed=drop.low > self.max_drop)


def compare_rows(old: Saved, new: Saved, tolerance: Tolerance) -> Iterator[CompareRow]:
    """Compare each row of an old Result with its counterpart, and then list the new rows."""
    if old.kind != new.kind or old.kind == "tune":
        raise InputError(
            f"{old.name} is from {old.kind}, and {new.name} from {new.kind}.",
            "Give two Results of bench, two of eval, or the two Bundles.",
        )
    pairs = _pair_rows(old.rows, new.rows)
    if not pairs:
        raise InputError(
            f"{old.name} and {new.name} have no row in common.",
            "Measure both with the same options.",
        )
    labels = _labels(old) if _labels(old) == _labels(new) else ()
    for index, before in enumerate(old.rows):
        after = new.rows[pairs[index]] if index in pairs else None
        if before.error:
            yield _row(before, "It failed before.")
        elif after is None:
            yield _row(before, "The new Result lacks it.")
        elif after.error:
            yield replace(_row(before, f"It fails now: {after.error}"), regressed=True)
        elif isinstance(before, EvalRow) and isinstance(after, EvalRow):
            yield _compare_accuracy(before, after, labels, tolerance)
        elif isinstance(before, BenchRow) and isinstance(after, BenchRow):
            yield _compare_speed(before, after, tolerance)
            yield from _compare_parts(before, after, tolerance)
    for index, row in enumerate(new.rows):
        if index not in pairs.values():
            yield _row(row, "It is new.")


def comparison_warnings(old: Saved, new: Saved) -> Iterator[str]:
    """Name whatever, beside the model, may explain a difference between two Results."""
    before, after = (
        {machine_kind(machine): machine.summary() for machine in saved.machines.values()}
        for saved in (old, new)
    )
    if before.keys() != after.keys():
        yield (
            f"The Machines differ, which may explain any change: "
            f"{'; '.join(before.values())} then, and {'; '.join(after.values())} now."
        )
    for which, saved in (("old", old), ("new", new)):
        if warning := saved.noise.warning():
            yield f"The {which} Result ({saved.name}) may mislead. {warning}"
    old_runner, new_runner = (getattr(saved.result, "runner", None) for saved in (old, new))
    if old_runner != new_runner:
        yield f"One ran by {old_runner} and the other by {new_runner}."
    if _labels(old) != _labels(new):
        yield "They were scored on different data, so the drop is not paired."
    yield from filter(None, (old.evidence_warning(), new.evidence_warning()))


def _labels(saved: Saved) -> Sequence[Any]:
    return getattr(saved.result, "expected", ())


def _row(row: Row, note: str | None = None) -> CompareRow:
    """Return a row of the comparison that is named after `row`, and has no figures yet."""
    name = " ".join(filter(None, describe_settings(row).values()))
    metric = row.metric if isinstance(row, EvalRow) else ""
    return CompareRow(name=name, metric=metric or "throughput", note=note)


def _pair_rows(old: Sequence[Row], new: Sequence[Row]) -> dict[int, int]:
    """Map the index of each old row to that of the new row with the nearest settings."""
    pairs: dict[int, int] = {}
    for ignored in _MAY_DIFFER:
        new_groups = _group_unpaired(new, pairs.values(), ignored)
        for key, ours in _group_unpaired(old, pairs.keys(), ignored).items():
            theirs = new_groups.get(key, [])
            # One variant or backend stands for another only where there is nothing else.
            is_unambiguous = len(ours) == len(theirs) == 1 and not ("variant" in ignored and pairs)
            if is_unambiguous or not ignored:
                pairs |= dict(zip(ours, theirs, strict=False))
    # A Job that failed can be recognised only by its node.
    failed = {row.node: index for index, row in enumerate(new) if row.error and not row.model}
    return {index: failed[row.node] for index, row in enumerate(old) if row.node in failed} | pairs


def _group_unpaired(
    rows: Sequence[Row], paired: Collection[int], ignored: Collection[str]
) -> dict[tuple[str, ...], list[int]]:
    groups: dict[tuple[str, ...], list[int]] = {}
    for index in sorted(set(range(len(rows))) - set(paired)):
        settings = describe_settings(rows[index])
        key = tuple(value for name, value in settings.items() if name not in ignored)
        groups.setdefault(key, []).append(index)
    return groups


def _compare_speed(old: BenchRow, new: BenchRow, tolerance: Tolerance) -> CompareRow:
    row, figures = _row(old), (old.throughput, new.throughput)
    above, below = list(old.round_throughputs), list(new.round_throughputs)
    if old.load and old.load.rate and old.latency_ms and new.latency_ms:
        # At a set rate, the throughput is that rate, so only the latency can get worse.
        row, figures = replace(row, metric="latency"), (old.latency_ms.p50, new.latency_ms.p50)
        above, below = _round_means(new.samples_ms), _round_means(old.samples_ms)
    if min(len(above), len(below)) < _FEWEST_ROUNDS or not all((*above, *below, *figures)):
        return replace(row, note="It has too few samples to tell.")
    found = unpaired_ratio(above, below)
    ratio = Estimate(found.value, found.low / WINNING_MARGIN, found.high * WINNING_MARGIN)
    widened = widen_across_runs(ratio, old, new)
    if widened.low <= 1 <= widened.high and not ratio.low <= 1 <= ratio.high:
        row = replace(row, note="The load or noise during the timing can explain the difference.")
    return tolerance.judge_speed(replace(row, old=figures[0], new=figures[1]), widened)


def _compare_parts(old: BenchRow, new: BenchRow, tolerance: Tolerance) -> Iterator[CompareRow]:
    """Compare a generation's two parts, of which one may get slower as the other gets faster."""
    first, second = old.tokens_per_second, new.tokens_per_second
    for part in ("prompt", "output") if first and second else ():
        before, after = getattr(first, part), getattr(second, part)
        if before and after:
            low, high = before.low / after.high, before.high / after.low
            ratio = Estimate(
                before.value / after.value, low / WINNING_MARGIN, high * WINNING_MARGIN
            )
            row = replace(_row(old), metric=f"{part} tokens/s", old=before.value, new=after.value)
            yield tolerance.judge_speed(row, widen_across_runs(ratio, old, new))


def _round_means(samples: Sequence[float]) -> list[float]:
    """Cut the samples into equal rounds, and return the mean of each."""
    size = len(samples) // _LATENCY_ROUNDS
    if not size:
        return []
    return [sum(samples[at * size : (at + 1) * size]) / size for at in range(_LATENCY_ROUNDS)]


def _compare_accuracy(
    old: EvalRow, new: EvalRow, labels: Sequence[Any], tolerance: Tolerance
) -> CompareRow:
    lost = old.value - new.value
    if old.metric != new.metric or math.isnan(lost):
        return _row(old, "The metrics differ.")
    half = math.hypot((old.high - old.low) / 2, (new.high - new.low) / 2)
    if old.metric in RISING_METRICS:
        scale = 100 / old.value if RISING_METRICS[old.metric] == "percent" else 1
        lost, half = -lost * scale, half * scale
    drop = Estimate(lost, lost - half, lost + half)
    is_same_data = len(labels) == len(old.predicted) == len(new.predicted) > 0
    if is_same_data and old.metric in _PAIRABLE_METRICS:
        answers = zip(old.predicted, new.predicted, labels, strict=True)
        hits = [(before == label, after == label) for before, after, label in answers]
        paired = paired_drop(hits.count((True, False)), hits.count((False, True)), len(hits))
        if abs(paired.value - lost) <= 1e-6:
            drop = paired
    return tolerance.judge_accuracy(replace(_row(old), old=old.value, new=new.value), drop)
