from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.options import CommaList, Duration
from toolkit.cli.output import human_size, print_json, print_table, print_text

if TYPE_CHECKING:
    from toolkit.measure.results import BenchResult, BenchRow

_COUNTS = CommaList(numbers=True)
# What can tell rows apart: the field, its heading, and how it reads when all rows share it.
_SETTINGS = (
    ("model", "model", "{}"),
    ("backend", "backend", "on {}"),
    ("variant", "variant", "{}"),
    ("seq_len", "len", "{} tokens"),
    ("batch", "batch", "batch {}"),
    ("layout", "layout", "instances x threads {}"),
)
_FIGURES = ("p50 ms", "p90", "p99", "items/s", "speed-up (95%)", "memory", "load s")


@click.command("bench")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@options.backends_option
@click.option("--variant", type=CommaList(), metavar="NAME,...", help="By default float,int8.")
@click.option("--batch", type=_COUNTS, default="1", metavar="N,...", help="Items a call (1).")
@click.option("--seq-len", type=_COUNTS, metavar="N,...", help="Tokens an item, for text (128).")
@click.option(
    "--threads", type=_COUNTS, metavar="N,...", help="For each instance. By default, fit the CPU."
)
@click.option(
    "--instances",
    type=CommaList(numbers=True, words=("auto",)),
    default="1",
    metavar="N,...",
    help="Processes that run at once (1), or auto.",
)
@click.option("--duration", type=Duration(), default="5s", help="Timing for each row (5s).")
@click.option("--timeout", type=Duration(), default="2m", help="When a row counts as hung (2m).")
@options.calibration_option
@options.model_options
@options.data_options
@options.json_option
def command(models: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Race models, variants, backends and thread layouts.

    Every combination of the comma-separated lists is one row.
    """
    from toolkit.measure.bench import bench

    result = bench(models, **arguments)
    if as_json:
        print_json(result.to_json())
    else:
        print_result(result)


def print_result(result: "BenchResult") -> None:
    rows = result.rows
    cells = [{name: _setting(row, name) for name, _, _ in _SETTINGS} for row in rows]
    varied = [name for name in cells[0] if len({cell[name] for cell in cells}) > 1] or ["variant"]
    shared = [
        phrase.format(cells[0][name])
        for name, _, phrase in _SETTINGS
        if name not in varied and cells[0][name]
    ]
    print_text(f"{result.machine.summary()}\n{', '.join(shared)}\n")

    names = [" ".join(filter(None, (cell[n] for n in varied))) for cell in cells]
    headings = [heading for name, heading, _ in _SETTINGS if name in varied]
    table = [
        [
            f"{index}{'*' if index == result.winner else ''}",
            *(cell[n] for n in varied),
            *_figures(row),
        ]
        for index, (cell, row) in enumerate(zip(cells, rows, strict=True))
    ]
    print_table(["#", *headings, *_FIGURES], table, text_columns=1 + len(varied))
    print_text()
    if result.winner is None:
        print_text("No winner: the fastest rows are too close to tell apart.")
    elif sum(not row.error for row in rows) > 1:
        among = f" at {rows[0].seq_len} tokens" if "seq_len" in varied and rows[0].seq_len else ""
        print_text(f"* Most items a second{among}: row {result.winner}, {names[result.winner]}.")
    changed = (row for row in rows if row.variant != "float" and not row.error)
    for line in dict.fromkeys(map(_accuracy, changed)):
        print_text(line)
    for index, row in enumerate(rows):
        if row.error:
            print_text(f"Row {index} failed: {row.error}")


def _setting(row: "BenchRow", name: str) -> str:
    if name == "layout":
        return f"{row.instances or '?'}x{row.threads or '?'}"
    return str(getattr(row, name) or "")


def _figures(row: "BenchRow") -> list[str]:
    if not (row.latency_ms and row.speedup):
        return ["failed"]
    ratio = row.speedup
    interval = "" if ratio.low == ratio.high else f" ({_short(ratio.low)}-{_short(ratio.high)})"
    return [
        *map(_short, [*vars(row.latency_ms).values(), row.throughput or 0]),
        f"{_short(ratio.value)}x{interval}",
        human_size(row.peak_rss_bytes or 0),
        f"{row.load_seconds:.1f}",
    ]


def _short(value: float) -> str:
    """Three figures, without an exponent."""
    return f"{value:.{sum(value < limit for limit in (99.95, 9.995, 0.1))}f}"


def _accuracy(row: "BenchRow") -> str:
    if row.accuracy:
        return f"{row.model} {row.variant}: {row.accuracy}."
    return f"{row.model} {row.variant}: accuracy not measured; `toolkit eval` does that."
