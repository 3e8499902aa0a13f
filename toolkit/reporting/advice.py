"""The sentences at the head of a report, which say what to use and why."""

from collections.abc import Iterator, Sequence

from toolkit.reporting.points import Point, by_workload
from toolkit.results.noise import widen_across_runs
from toolkit.results.records import BenchResult, EvalRow, TuneResult
from toolkit.results.saved import Saved
from toolkit.results.statistics import NO_DROP, WINNING_MARGIN, Estimate, unpaired_ratio

DEFAULT_MAX_DROP = 1.0

_MAX_MODELS = 3
_UNTIMED = "its speed is not among these Results"


def advise(results: Sequence[Saved], points: Sequence[Point], scores: Sequence[EvalRow]) -> str:
    """Recommend a row for each model: tune's choice, or else the best at its first workload."""
    limits = (getattr(saved.result, "max_drop", None) for saved in results)
    max_drop = next((limit for limit in limits if limit is not None), DEFAULT_MAX_DROP)
    by_model: dict[str, list[Point]] = {}
    for workload, group in by_workload(points).items():
        if workload.model not in by_model or group[0].candidate:
            by_model[workload.model] = group
    sentences = [_advise_on(group, max_drop) for group in list(by_model.values())[:_MAX_MODELS]]
    return " ".join([*sentences, *_untimed_choices(results)]) or _advise_without_speeds(scores)


def _advise_on(points: Sequence[Point], max_drop: float) -> str:
    """Recommend one among the points of one workload."""
    first, result = points[0], points[0].source.result
    work = f"{first.row.model} at {', '.join(filter(None, first.workload[1:]))}"
    fastest = max(points, key=lambda point: point.speed)
    if isinstance(result, BenchResult) and result.max_rate:
        return (
            f"The server takes {result.max_rate:g} requests a second of {work}, "
            f"with p99 within {result.max_p99_ms:g} ms."
        )
    if isinstance(result, BenchResult) and result.runner == "url":
        return (
            f"The server answers {fastest.speed:,.0f} items a second of {work} ({fastest.label})."
        )
    if chosen := next((p for p in points if p.candidate and p.candidate.status == "chosen"), None):
        speedup = chosen.row.speedup
        gain = (
            f"{speedup.value:.2f}x the speed of the model as it came"
            if speedup and speedup.low > 1
            else "not measurably faster than the model as it came"
        )
        return f"For {first.row.model}, use {chosen.label}: it is {gain}, and {_loss(chosen.drop)}."

    accurate = [point for point in points if point.drop and point.drop.value <= max_drop]
    best = max(accurate, key=lambda point: point.speed, default=fastest)
    digits = 1 if best.speed < 100 else 0
    gain = f"{best.speed:,.{digits}f} items a second"
    if best is not first and not _is_within_noise(best, first):
        gain += f", {best.speed / first.speed:.2f}x {first.label}"
    verb = "use" if accurate else "the fastest is"
    sentence = f"For {work}, {verb} {best.label}: it does {gain}, and {_loss(best.drop)}"
    if fastest is not best:
        ratio = fastest.speed / best.speed
        return f"{sentence}; {fastest.label} is {ratio:.2f}x that, but {_loss(fastest.drop)}."
    if close := next((p for p in accurate if p is not best and _is_within_noise(best, p)), None):
        return f"{sentence}; {close.label} is too close to tell from it."
    priced = [point for point in accurate or points if point.row.cost_per_million is not None]
    if cheapest := min(priced, key=lambda point: point.row.cost_per_million or 0, default=None):
        cost = cheapest.row.cost_per_million
        return f"{sentence}; the cheapest is {cheapest.label}, at ${cost:.3g} a million."
    return f"{sentence}."


def _is_within_noise(best: Point, other: Point) -> bool:
    """Whether noise or load can explain the lead of `best` over `other`."""
    ours, theirs = best.row, other.row
    rates = ours.round_throughputs, theirs.round_throughputs
    if not all(len(own) > 1 and all(own) for own in rates):
        return False
    ratio, noise = unpaired_ratio(*rates), ours.noise
    if best.source is not other.source or ours.node != theirs.node:
        return widen_across_runs(ratio, ours, theirs).low <= WINNING_MARGIN
    if noise.is_busy and (ours.threads, ours.instances) != (theirs.threads, theirs.instances):
        return True
    load = noise.possible_slowdown() if ours.backend != theirs.backend else 1
    return ratio.low <= WINNING_MARGIN * noise.deviation * load


def _untimed_choices(results: Sequence[Saved]) -> Iterator[str]:
    for result in (saved.result for saved in results):
        if isinstance(result, TuneResult) and not any(row.throughput for row in result.candidates):
            yield (
                f"For {result.model}, use {result.chosen.name}: tune's time ran out before it "
                "timed anything. Give it a larger --budget."
            )


def _advise_without_speeds(scores: Sequence[EvalRow]) -> str:
    if changed := [row for row in scores if row.drop and row.drop.high > row.drop.low]:
        worst = max(changed, key=lambda row: row.drop.value if row.drop else 0)
        return f"{worst.model} {worst.variant} {_loss(worst.drop)}; {_UNTIMED}."
    if scores:
        first = scores[0]
        score = f"{first.value:.1f} ({first.metric})"
        return f"{first.model} {first.variant} scores {score}; {_UNTIMED}."
    return "Nothing was measured: every row failed, or the time ran out."


def _loss(drop: Estimate | None) -> str:
    if drop is None:
        return "its accuracy was not measured"
    if drop == NO_DROP:
        return "keeps float's accuracy"
    return f"loses {drop.value:.1f} points ({drop.low:.1f} to {drop.high:.1f})"
