"""The figures of generation and of speech, which `bench` prints below its table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from toolkit.cli.output import print_table, print_text, short_number

if TYPE_CHECKING:
    from toolkit.results.records import BenchRow
    from toolkit.results.statistics import Estimate


def print_generation(rows: "Sequence[BenchRow]") -> None:
    cells = {str(index): _cells(row) for index, row in enumerate(rows)}
    cells = {number: own for number, own in cells.items() if any(own.values())}
    headings = [name for name in _cells(rows[0]) if any(own[name] for own in cells.values())]
    if not headings:
        return
    lines = [[number, *(own[name] for name in headings)] for number, own in cells.items()]
    print_table(["#", *headings], lines, text_columns=1)
    if "bandwidth" in headings:
        print_text(
            "\n`bandwidth` is the rate at which decoding reads the weights, as a share of the "
            "measured memory bandwidth."
        )
    if "real-time factor" in headings:
        print_text("\nThe real-time factor is the time taken, divided by the sound's length.")
    print_text()


def _cells(row: "BenchRow") -> dict[str, str]:
    rates = row.tokens_per_second
    return {
        "first token ms": _interval(row.time_to_first_token_ms),
        "prompt tokens/s": _interval(rates.prompt if rates else None),
        "output tokens/s": _interval(rates.output if rates else None),
        "bandwidth": f"{row.bandwidth_percent:.0f}%" if row.bandwidth_percent else "",
        "real-time factor": _interval(row.real_time_factor),
    }


def _interval(found: "Estimate | None") -> str:
    if found is None:
        return ""
    return "{} ({}-{})".format(*map(short_number, (found.value, found.low, found.high)))
