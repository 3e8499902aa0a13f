"""Joining each timed row with its accuracy, so that speed and accuracy can be weighed together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from toolkit.results.records import BenchRow, EvalRow, TuneResult, TuneRow
from toolkit.results.saved import Saved, describe_settings
from toolkit.results.statistics import NO_DROP, Estimate


class Workload(NamedTuple):
    """The work that a row was timed on, in words. Rows with the same one are alternatives."""

    model: str
    size: str
    batch: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


@dataclass(frozen=True)
class Point:
    """One timed row of a report."""

    row: BenchRow
    source: Saved
    # What the row was made from, if its Result is from tune.
    candidate: TuneRow | None
    workload: Workload
    # Items a second.
    speed: float
    # The points lost against float, or None if that was not measured.
    drop: Estimate | None
    # The settings that tell it from the other points.
    label: str = ""
    # Whether no alternative is both faster and loses no more.
    on_frontier: bool = False


def points_in(results: Sequence[Saved], scores: Sequence[EvalRow]) -> list[Point]:
    """Return a point for each timed row, with its accuracy from `scores` if they have it."""
    points = [point for saved in results for point in _timed_points(saved, scores)]
    return [
        replace(point, label=label, on_frontier=_is_on_frontier(point, points))
        for point, label in zip(points, _labels(points), strict=True)
    ]


def by_workload(points: Sequence[Point]) -> dict[Workload, list[Point]]:
    groups: dict[Workload, list[Point]] = {}
    for point in points:
        groups.setdefault(point.workload, []).append(point)
    return groups


def _timed_points(saved: Saved, scores: Sequence[EvalRow]) -> Iterator[Point]:
    for index, row in enumerate(saved.rows):
        if not isinstance(row, BenchRow) or row.error or not row.throughput:
            continue
        settings, candidate, speed = describe_settings(row), None, row.throughput
        workload = Workload(row.model, settings["size"], settings["batch"])
        if isinstance(saved.result, TuneResult):
            workload, candidate = Workload(row.model, "tuned"), saved.result.candidates[index]
            # tune's rows are from several runs, so only their speed-ups can be compared.
            if row.speedup:
                speed = row.speedup.value * _reference_throughput(saved.result)
        yield Point(row, saved, candidate, workload, speed, _find_drop(row, candidate, scores))


def _reference_throughput(result: TuneResult) -> float:
    rows = (row for row in result.candidates if row.speedup and row.speedup.low == row.speedup.high)
    return next((row.throughput for row in rows if row.throughput), 1.0)


def _find_drop(
    row: BenchRow, candidate: TuneRow | None, scores: Sequence[EvalRow]
) -> Estimate | None:
    """Use only a score of the very same Bundle, preferably on the same node and backend."""
    if row.variant == "float":
        return NO_DROP
    if candidate and (score := candidate.confirmed or candidate.search):
        return score.drop
    same = [own for own in scores if own.drop and own.bundle_checksum == row.bundle_checksum]
    if same and row.bundle_checksum:
        return max(same, key=lambda own: (own.node == row.node, own.backend == row.backend)).drop
    stored = row.accuracy
    return Estimate(stored.drop, stored.drop_low, stored.drop_high) if stored else None


def _labels(points: Sequence[Point]) -> Iterator[str]:
    """Name each point by its variant and backend, and by any other setting that varies."""
    settings = [describe_settings(point.row) for point in points]
    for point, words in zip(points, settings, strict=True):
        words["machine"] = "" if point.row.node else point.source.result.machine.name
        if not point.candidate:
            words["batch"] = ""  # It is part of the workload.
    names = ("layout", "batch", "load", "node", "machine")
    varied = [name for name in names if len({words[name] for words in settings} - {""}) > 1]
    for words in settings:
        head = " on ".join(filter(None, (words["variant"], words["backend"])))
        yield ", ".join(filter(None, (head, *(words[name] for name in varied))))


def _is_on_frontier(point: Point, points: Sequence[Point]) -> bool:
    return point.drop is not None and not any(
        other.workload == point.workload
        and other.drop
        and other.speed > point.speed
        and other.drop.value <= point.drop.value
        for other in points
    )
