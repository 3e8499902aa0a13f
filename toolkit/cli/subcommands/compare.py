from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import print_json, print_table, print_text, short_number
from toolkit.errors import GateError, plural

if TYPE_CHECKING:
    from toolkit.results.records import CompareResult, CompareRow

_UNITS = {"throughput": "items/s", "latency": "p50 ms"}


@click.command("compare", cls=Command)
@click.argument("old", type=click.Path())
@click.argument("new", type=click.Path())
@click.option(
    "--max-slowdown", type=float, default=5, metavar="PERCENT", help="More time allowed (5)."
)
@click.option(
    "--max-drop", type=float, default=0.5, metavar="POINTS", help="Accuracy that may be lost (0.5)."
)
@click.option(
    "--duration", type=options.Duration(), default="3s", help="Timing for each Bundle (3s)."
)
@click.option("--data", metavar="PATH", help="To score the Bundles on.")
@options.trust_option
@options.data_options
@options.json_option
def command(
    old: str, new: str, as_json: bool, label_map: dict[str, str] | None = None, **arguments: Any
) -> None:
    """Exit 1 if NEW is surely slower or less accurate than OLD.

    They are two saved Results of bench or eval, or two Bundles, which are timed in turns. A row
    fails only if the whole of its 95% interval is past the limit.
    """
    from toolkit.commands.compare import compare

    result = compare(old, new, label_map=label_map, **arguments)
    if as_json:
        print_json(result.to_json())
    else:
        print_table(
            ("row", "verdict", "measure", "old", "new", "worse by (95%)"),
            (_cells(own, result) for own in result.rows),
            text_columns=3,
        )
        for row in (own for own in result.rows if own.note):
            print_text(f"{row.name}: {row.note}")
    if result.regressed:
        raise GateError(
            f"{plural(sum(row.regressed for row in result.rows), 'row')} regressed past "
            f"--max-slowdown {result.max_slowdown:g} or --max-drop {result.max_drop:g}.",
            "A shared machine drifts between saved Results; two Bundles are timed in turns.",
        )


def _cells(row: "CompareRow", result: "CompareResult") -> list[str]:
    change, limit = (row.drop, result.max_drop) if row.drop else (row.slowdown, result.max_slowdown)
    verdict = worse = ""
    if change:
        verdict = "unsure" if change.value > limit or row.note else "ok"
        unit = " points" if row.drop else "%"
        worse = f"{change.value:.1f}{unit} ({change.low:.1f} to {change.high:.1f})"
    if row.regressed:
        verdict = "REGRESSED"
    figures = ["" if figure is None else short_number(figure) for figure in (row.old, row.new)]
    return [row.name, verdict, _UNITS.get(row.metric, row.metric), *figures, worse]
