"""The findings as tables of text, for every form of report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for
from toolkit.reporting.findings import Findings, Point
from toolkit.results.saved import Interval, SavedRow


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    # The columns after so many hold numbers.
    text_columns: int


def tables_of(found: Findings) -> Iterator[Table]:
    for title, rows in (
        ("Speed", [(_settings(own.row), _speed(own)) for own in found.points]),
        ("Accuracy", [(own.settings(), _accuracy(own)) for own in found.scores]),
        (
            "Not measured",
            [({**own.settings(), "reason": own.error or ""}, {}) for own in found.failures],
        ),
        ("Machine", [(_machine(own), {}) for own in found.machines]),
    ):
        if rows:
            words, figures = (
                [name for name in rows[0][side] if any(row[side][name] for row in rows)]
                for side in (0, 1)
            )
            cells = [[*map(a.__getitem__, words), *map(b.__getitem__, figures)] for a, b in rows]
            yield Table(title, [*words, *figures], cells, len(words))


def _settings(row: SavedRow) -> dict[str, str]:
    return row.settings() | {"batch": f"{row.batch:,}" if row.batch else ""}


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _interval(found: Interval | None, digits: int, unit: str = "") -> str:
    if found is None:
        return ""
    bounds = f" ({found.low:.{digits}f} to {found.high:.{digits}f})" * (found.low < found.high)
    return f"{found.value:.{digits}f}{unit}{bounds}"


def _speed(point: Point) -> dict[str, str]:
    row, times = point.row, point.row.latency_ms
    return {
        "p50 ms": _figure(times.p50 if times else None),
        "p99 ms": _figure(times.p99 if times else None),
        "items/s": _figure(row.throughput),
        "speed-up (95%)": _interval(row.speedup, 2, "x"),
        "points lost (95%)": _interval(point.drop, 1) or "not measured",
        "$ a million": _figure(row.cost_per_million),
        "frontier": "yes" * point.on_frontier,
        "outcome": row.status or "",
        "timing": "unreliable" if row.noise.warning() else "",
    }


def _accuracy(row: SavedRow) -> dict[str, str]:
    value = Interval(value=row.value or 0, low=row.low or 0, high=row.high or 0)
    return {
        "metric": row.metric or "",
        "score (95%)": _interval(value, 1),
        "samples": f"{row.samples or 0:,}",
        "points lost (95%)": _interval(row.drop, 1),
    }


def _machine(machine: Machine) -> dict[str, str]:
    memory = machine.usable_memory_bytes
    return {
        "CPU": machine.summary(),
        "cores": str(machine.physical_cores or ""),
        "sockets": str(machine.sockets or ""),
        "memory": f"{memory / 2**30:.0f} GiB" if memory else "",
        "features": " ".join(flag for flag in flags_for(Use.REPORT) if flag in machine),
    }


def records_of(found: Findings) -> list[dict[str, Any]]:
    """Every row with its numbers unrounded, for a spreadsheet."""
    records = []
    for point in found.points:
        row, result = point.row, point.result
        machine = result.machines.get(row.node or "") or result.machine
        more = {"frontier": point.on_frontier, "machine": machine.summary()}
        records.append(_record(result.kind, row, point.drop) | more)
    records += [_record("eval", row, row.drop) for row in found.scores]
    return records + [_record("failed", row, None) for row in found.failures]


def _record(kind: str, row: SavedRow, drop: Interval | None) -> dict[str, Any]:
    first = "model node backend variant batch seq_len features threads instances throughput"
    last = "cost_per_million metric value low high samples error bundle_checksum"
    cells = {"kind": kind, **{name: getattr(row, name) for name in first.split()}}
    cells |= {f"{name}_ms": getattr(row.latency_ms, name, None) for name in ("p50", "p90", "p99")}
    for name, own in (("speedup", row.speedup), ("drop", drop)):
        for suffix, end in (("", "value"), ("_low", "low"), ("_high", "high")):
            cells[name + suffix] = getattr(own, end, None)
    cells |= {name: getattr(row, name) for name in last.split()}
    return cells | {"frontier": None, "machine": None, "warning": row.noise.warning()}
