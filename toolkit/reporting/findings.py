"""What some Results say together: each timed row with its accuracy, and what to use."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from toolkit.benchmark.speedups import across_races
from toolkit.hardware import Machine
from toolkit.results.saved import Interval, Saved, SavedRow
from toolkit.results.statistics import WINNING_MARGIN, unpaired_ratio

DEFAULT_MAX_DROP = 1.0

_NOTHING = Interval(value=0, low=0, high=0)
_UNTIMED = "its speed is not among these Results"
_SIZE = ("model", "size", "batch")


@dataclass(frozen=True)
class Point:
    row: SavedRow
    # What tells it from its rivals; and the work that it shares with them, as its `job`.
    label: str
    job: tuple[str, ...]
    # Against float; None if that was not measured.
    drop: Interval | None
    result: Saved
    on_frontier: bool = False

    @property
    def speed(self) -> float:
        """Only tune's speed-ups can be compared, as its rows are from several races."""
        speedup = self.row.speedup if self.result.kind == "tune" else None
        return speedup.value * _reference_rate(self.result) if speedup else self.row.throughput or 0


@dataclass(frozen=True)
class Findings:
    title: str
    advice: str
    # Why some of the figures should not be trusted; empty if all can be.
    warning: str
    points: tuple[Point, ...]
    scores: tuple[SavedRow, ...]
    failures: tuple[SavedRow, ...]
    machines: tuple[Machine, ...]
    commands: tuple[str, ...]

    @property
    def recommendation(self) -> str:
        """It heads every form of report, so that no timing appears without its warning."""
        return f"{self.advice} {self.warning}".strip()

    def by_job(self) -> dict[tuple[str, ...], list[Point]]:
        jobs: dict[tuple[str, ...], list[Point]] = {}
        for point in self.points:
            jobs.setdefault(point.job, []).append(point)
        return jobs


def findings_of(results: Sequence[Saved]) -> Findings:
    rows = [(row, result) for result in results for row in result.rows]
    scores = tuple(row for row, _ in rows if row.value is not None)
    timed = [(row, result) for row, result in rows if row.throughput and not row.error]
    labels = _labels(timed)
    points = [
        Point(row, label, _job(row, result), _drop(row, scores), result)
        for (row, result), label in zip(timed, labels, strict=True)
    ]
    points = [replace(own, on_frontier=_is_on_frontier(own, points)) for own in points]
    machines = (own for result in results for own in result.machines.values() or [result.machine])
    models = list(dict.fromkeys(row.model for row, _ in rows if row.model))
    doubts = (said for own in results for said in (own.noise_warning(), own.evidence_warning()))
    warnings = dict.fromkeys(filter(None, doubts))
    found = Findings(
        title=", ".join(models[:4]) + ", ..." * (len(models) > 4) or "Results",
        advice="",
        warning=" ".join(f"Warning: {warning}" for warning in warnings),
        points=tuple(points),
        scores=scores,
        failures=tuple(row for row, _ in rows if row.error),
        machines=tuple({own.summary(): own for own in machines}.values()),
        commands=tuple(dict.fromkeys(map(_command, results))),
    )
    limit = next((own.max_drop for own in results if own.max_drop is not None), DEFAULT_MAX_DROP)
    advice = [*_advice(found, limit), *_untimed_choices(results)] or [_without_speeds(scores)]
    return replace(found, advice=" ".join(advice))


def _job(row: SavedRow, result: Saved) -> tuple[str, ...]:
    return (
        (row.model, "tuned", "")
        if result.kind == "tune"
        else tuple(map(row.settings().__getitem__, _SIZE))
    )


def _labels(timed: Sequence[tuple[SavedRow, Saved]]) -> list[str]:
    cells = [
        row.settings()
        | {
            "machine": "" if row.node else result.machine.name,
            "batch": row.settings()["batch"] * (result.kind == "tune"),
        }
        for row, result in timed
    ]
    names = ("layout", "batch", "load", "node", "machine")
    varied = [n for n in names if len({own[n] for own in cells} - {""}) > 1]
    heads = [" on ".join(filter(None, (own["variant"], own["backend"]))) for own in cells]
    return [
        ", ".join(filter(None, (head, *(own[name] for name in varied))))
        for head, own in zip(heads, cells, strict=True)
    ]


def _drop(row: SavedRow, scores: Sequence[SavedRow]) -> Interval | None:
    """A score counts only for the very same Bundle, and best on the same backend and node."""
    if own := row.confirmed or row.search:
        return _NOTHING if row.name == "float" else own.drop
    same = [s for s in scores if s.drop and s.bundle_checksum == row.bundle_checksum is not None]
    if row.variant == "float":
        return _NOTHING
    if same:
        return max(same, key=lambda s: (s.node == row.node, s.backend == row.backend)).drop
    known = row.accuracy
    return Interval(value=known.drop, low=known.drop_low, high=known.drop_high) if known else None


def _reference_rate(result: Saved) -> float:
    rows = (row for row in result.rows if row.speedup and row.speedup.low == row.speedup.high)
    return next((row.throughput for row in rows if row.throughput), 1.0)


def _is_on_frontier(point: Point, points: Sequence[Point]) -> bool:
    """Whether no rival is faster and loses no more."""
    return point.drop is not None and not any(
        own.job == point.job
        and own.drop
        and own.speed > point.speed
        and own.drop.value <= point.drop.value
        for own in points
    )


def _advice(found: Findings, limit: float) -> Iterator[str]:
    firsts: dict[str, list[Point]] = {}
    for job, points in found.by_job().items():
        if job[0] not in firsts or job[1] == "tuned":
            firsts[job[0]] = points
    for points in list(firsts.values())[:3]:
        yield _advice_for(points, limit)


def _untimed_choices(results: Sequence[Saved]) -> Iterator[str]:
    for result in results:
        chosen = next((row for row in result.rows if row.status == "chosen"), None)
        if chosen and not any(row.throughput for row in result.rows):
            yield (
                f"For {chosen.model}, use {chosen.settings()['variant']}: tune's time ran out "
                "before it timed anything. Give it a larger --budget."
            )


def _without_speeds(scores: Sequence[SavedRow]) -> str:
    if changed := [own for own in scores if own.drop and own.drop.high > own.drop.low]:
        worst = max(changed, key=lambda own: own.drop.value if own.drop else 0)
        return f"{worst.model} {worst.variant} {_loss(worst.drop)}; {_UNTIMED}."
    if scores:
        first = scores[0]
        score = f"{first.value:.1f} ({first.metric})"
        return f"{first.model} {first.variant} scores {score}; {_UNTIMED}."
    return "Nothing was measured: every row failed, or the time ran out."


def _advice_for(points: Sequence[Point], limit: float) -> str:
    result, first = points[0].result, points[0]
    work = f"{first.row.model} at {', '.join(filter(None, first.job[1:]))}"
    if result.max_rate:
        return (
            f"The server takes {result.max_rate:g} requests a second of {work}, "
            f"with p99 within {result.max_p99_ms:g} ms."
        )
    fastest = max(points, key=lambda own: own.speed)
    if result.runner == "url":
        return (
            f"The server answers {fastest.speed:,.0f} items a second of {work} ({fastest.label})."
        )
    if chosen := next((own for own in points if own.row.status == "chosen"), None):
        speedup = chosen.row.speedup
        gain = (
            f"{speedup.value:.2f}x the speed of the model as it came"
            if speedup and speedup.low > 1
            else "not measurably faster than the model as it came"
        )
        return f"For {first.row.model}, use {chosen.label}: it is {gain}, and {_loss(chosen.drop)}."
    sound = [own for own in points if own.drop and own.drop.value <= limit]
    best = max(sound, key=lambda own: own.speed, default=fastest)
    gain = f"{best.speed:,.{int(best.speed < 100)}f} items a second"
    if best is not first and not _is_close(best, first):
        gain += f", {best.speed / first.speed:.2f}x {first.label}"
    verb = "use" if sound else "the fastest is"
    sentence = f"For {work}, {verb} {best.label}: it does {gain}, and {_loss(best.drop)}"
    if fastest is not best:
        ratio = fastest.speed / best.speed
        return f"{sentence}; {fastest.label} is {ratio:.2f}x that, but {_loss(fastest.drop)}."
    if close := next((own for own in sound if own is not best and _is_close(best, own)), None):
        return f"{sentence}; {close.label} is too close to tell from it."
    priced = [own for own in sound or points if own.row.cost_per_million is not None]
    if cheapest := min(priced, key=lambda own: own.row.cost_per_million or 0, default=None):
        cost = cheapest.row.cost_per_million
        return f"{sentence}; the cheapest is {cheapest.label}, at ${cost:.3g} a million."
    return f"{sentence}."


def _is_close(best: Point, other: Point) -> bool:
    rates = best.row.round_throughputs, other.row.round_throughputs
    is_told = all(len(own) > 1 and all(own) for own in rates)
    if not is_told:
        return False
    rows, noise = (best.row, other.row), best.row.noise
    is_same_race = best.result is other.result and best.row.node == other.row.node
    if not is_same_race:
        sides = ((row.noise, row.threads or 1) for row in rows)
        return across_races(unpaired_ratio(*rates), *sides).low <= WINNING_MARGIN
    if noise.is_busy and len({(row.threads, row.instances) for row in rows}) > 1:
        return True
    load = noise.possible_slowdown() if best.row.backend != other.row.backend else 1
    return unpaired_ratio(*rates).low <= WINNING_MARGIN * noise.deviation * load


def _loss(drop: Interval | None) -> str:
    if drop is None:
        return "its accuracy was not measured"
    if drop == _NOTHING:
        return "keeps float's accuracy"
    return f"loses {drop.value:.1f} points ({drop.low:.1f} to {drop.high:.1f})"


def _command(result: Saved) -> str:
    """A Result that was made in Python has none, so its rows say what they can."""
    if result.command:
        return shlex.join(result.command)
    rows = [row for row in result.rows if row.model]
    words = ["toolkit", result.kind, *dict.fromkeys(row.model for row in rows)]
    names = {
        "bench": ("backend", "variant", "batch", "seq_len", "features"),
        "eval": ("backend", "variant"),
    }
    for name in names.get(result.kind, ()):
        if values := list(dict.fromkeys(str(own) for row in rows if (own := getattr(row, name)))):
            words += [f"--{name.replace('_', '-')}", ",".join(values)]
    return shlex.join([*words, *(["--data", result.data] if result.data else []), "--json"])
