"""What `bench --url` prints."""

from typing import TYPE_CHECKING

from toolkit.cli.output import print_table, print_text, short_number

if TYPE_CHECKING:
    from toolkit.results.records import BenchResult, BenchRow

_HEADINGS = (
    "#",
    "model",
    "batch",
    "load",
    "p50 ms",
    "p90",
    "p99",
    "items/s",
    "sent",
    "failed",
    "client CPU",
)
_MIN_REQUESTS_FOR_P99 = 300


def print_load(result: "BenchResult") -> None:
    rows = result.rows
    print_text(f"Requests over {rows[0].backend}, sent from {result.machine.summary()}\n")
    lines = (
        [f"{i}*" if i == result.winner else str(i), *_cells(row)] for i, row in enumerate(rows)
    )
    print_table(_HEADINGS, lines, text_columns=4)
    print_text("\nClient CPU is what the load generator used, as a share of one core.")
    if result.max_rate:
        print_text(
            f"* The highest rate with p99 within {result.max_p99_ms:g} ms: "
            f"{result.max_rate:g} requests/s."
        )
    loads = [row.load for row in rows if row.load]
    if result.max_p99_ms and any(
        load.within_limit and load.requests < _MIN_REQUESTS_FOR_P99 for load in loads
    ):
        print_text(
            f"A p99 from fewer than {_MIN_REQUESTS_FOR_P99} requests is imprecise. "
            "Raise --duration."
        )
    for cause in dict.fromkeys(load.first_failure for load in loads if load.first_failure):
        print_text(f"Failed: {cause}")


def _cells(row: "BenchRow") -> list[str]:
    assert row.load
    load, timings = row.load, [""] * 4
    if row.latency_ms:
        ms = row.latency_ms
        timings = list(map(short_number, [ms.p50, ms.p90, ms.p99, row.throughput or 0]))
    return [
        f"{row.model}, {row.seq_len} tokens" if row.seq_len else row.model,
        str(row.batch),
        f"{load.rate:g} requests/s" if load.rate else f"{load.concurrency} at once",
        *timings,
        f"{load.requests:,}",
        f"{load.failures:,}",
        f"{load.generator_cpu:.0%}",
    ]
