"""The findings as tables: rounded text for reading, and unrounded records for a spreadsheet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for
from toolkit.reporting.findings import Findings
from toolkit.reporting.points import Point
from toolkit.results.records import BenchRow, EvalRow
from toolkit.results.saved import Row, describe_settings
from toolkit.results.statistics import Estimate

CSV_COLUMNS = (
    *("kind", "model", "node", "backend", "variant", "batch", "seq_len", "features", "threads"),
    *("instances", "throughput", "p50_ms", "p90_ms", "p99_ms", "speedup", "speedup_low"),
    *("speedup_high", "drop", "drop_low", "drop_high", "cost_per_million", "metric", "value"),
    *("low", "high", "samples", "error", "bundle_checksum", "frontier", "machine", "warning"),
)

# The text of each cell in a row, by its heading.
Cells = dict[str, str]


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    # The columns after this many hold numbers.
    text_columns: int


def tables_of(found: Findings) -> list[Table]:
    """Return the tables that have any rows."""
    failures = [describe_settings(row) | {"reason": row.error or ""} for row in found.failures]
    timed = [
        describe_settings(point.row) | {"batch": f"{point.row.batch:,}"} for point in found.points
    ]
    scored = list(map(describe_settings, found.scores))
    tables = [
        _table("Speed", timed, list(map(_speed_cells, found.points))),
        _table("Accuracy", scored, list(map(_accuracy_cells, found.scores))),
        _table("Not measured", failures),
        _table("Machine", list(map(_machine_cells, found.machines))),
    ]
    return [table for table in tables if table.rows]


def _table(title: str, words: Sequence[Cells], figures: Sequence[Cells] = ()) -> Table:
    """Put each row's words before its figures, and leave out the columns that are empty."""
    left, right = _filled_columns(words), _filled_columns(figures)
    rows = [list(row) for row in zip(*left.values(), *right.values(), strict=True)]
    return Table(title, [*left, *right], rows, len(left))


def _filled_columns(rows: Sequence[Cells]) -> dict[str, list[str]]:
    columns = {heading: [row[heading] for row in rows] for heading in (rows[0] if rows else ())}
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _interval(found: Estimate | None, digits: int, unit: str = "") -> str:
    if found is None:
        return ""
    text = f"{found.value:.{digits}f}{unit}"
    if found.low < found.high:
        text += f" ({found.low:.{digits}f} to {found.high:.{digits}f})"
    return text


def _speed_cells(point: Point) -> Cells:
    row, times, rates = point.row, point.row.latency_ms, point.row.tokens_per_second
    return {
        "p50 ms": _number(times.p50 if times else None),
        "p99 ms": _number(times.p99 if times else None),
        "items/s": _number(row.throughput),
        "first token ms": _interval(row.time_to_first_token_ms, 0),
        "prompt tokens/s": _interval(rates.prompt if rates else None, 0),
        "output tokens/s": _interval(rates.output if rates else None, 1),
        "real-time factor": _interval(row.real_time_factor, 3),
        "speed-up (95%)": _interval(row.speedup, 2, "x"),
        "points lost (95%)": _interval(point.drop, 1) or "not measured",
        "$ a million": _number(row.cost_per_million),
        "frontier": "yes" if point.on_frontier else "",
        "outcome": point.candidate.status if point.candidate else "",
        "timing": "unreliable" if row.noise.warning() else "",
    }


def _accuracy_cells(row: EvalRow) -> Cells:
    return {
        "metric": row.metric,
        "score (95%)": _interval(Estimate(row.value, row.low, row.high), 1),
        "samples": f"{row.samples:,}",
        "points lost (95%)": _interval(row.drop, 1),
    }


def _machine_cells(machine: Machine) -> Cells:
    memory = machine.usable_memory_bytes
    return {
        "CPU": machine.summary(),
        "cores": str(machine.physical_cores or ""),
        "sockets": str(machine.sockets or ""),
        "memory": f"{memory / 2**30:.0f} GiB" if memory else "",
        "features": " ".join(flag for flag in flags_for(Use.REPORT) if flag in machine),
    }


def records_of(found: Findings) -> Iterator[dict[str, Any]]:
    """Yield every row's values by name. They include those of `CSV_COLUMNS` that it has."""
    for point in found.points:
        saved = point.source
        machine = saved.machines.get(point.row.node or "", saved.result.machine)
        yield _record(saved.kind, point.row, point.drop) | {
            "variant": (point.candidate or point.row).variant,
            "frontier": point.on_frontier,
            "machine": machine.summary(),
        }
    yield from (_record("eval", row, row.drop) for row in found.scores)
    yield from (_record("failed", row, None) for row in found.failures)


def _record(kind: str, row: Row, drop: Estimate | None) -> dict[str, Any]:
    values = {**vars(row), "kind": kind, **_interval_values("drop", drop)}
    if isinstance(row, EvalRow) and row.error:
        values |= dict.fromkeys(("value", "low", "high"))
    if isinstance(row, BenchRow):
        values |= {"warning": row.noise.warning(), **_interval_values("speedup", row.speedup)}
        if row.latency_ms:
            values |= {f"{name}_ms": ms for name, ms in vars(row.latency_ms).items()}
    return values


def _interval_values(name: str, found: Estimate | None) -> dict[str, float | None]:
    if found is None:
        return {name: None}
    return {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high}
