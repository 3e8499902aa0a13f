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
    "own CPU",
)
_FEWEST_FOR_P99 = 300


def print_load(result: "BenchResult") -> None:
    rows = result.rows
    print_text(f"Over {rows[0].backend}, from {result.machine.summary()}\n")
    lines = ([f"{at}{'*' * (at == result.winner)}", *_cells(row)] for at, row in enumerate(rows))
    print_table(_HEADINGS, lines, text_columns=4)
    print_text("\nOwn CPU is the load generator's, as a share of one core.")
    if result.max_rate:
        print_text(
            f"* The highest rate with p99 within {result.max_p99_ms:g} ms: "
            f"{result.max_rate:g} requests/s."
        )
    loads = [row.load for row in rows if row.load]
    if result.max_p99_ms and any(
        own.within_limit and own.requests < _FEWEST_FOR_P99 for own in loads
    ):
        print_text(f"A p99 of under {_FEWEST_FOR_P99} requests is rough: raise --duration.")
    for cause in dict.fromkeys(own.first_failure for own in loads if own.first_failure):
        print_text(f"Failed: {cause}")


def _cells(row: "BenchRow") -> list[str]:
    assert row.load
    load, times = row.load, vars(row.latency_ms).values() if row.latency_ms else ()
    return [
        row.model + f", {row.seq_len} tokens" * bool(row.seq_len),
        str(row.batch),
        f"{load.rate:g} requests/s" if load.rate else f"{load.concurrency} at once",
        *(list(map(short_number, [*times, row.throughput or 0])) if times else [""] * 4),
        f"{load.requests:,}",
        f"{load.failures:,}",
        f"{load.generator_cpu:.0%}",
    ]
