"""`toolkit compare`."""

from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import print_json, print_table, print_text, short_number
from toolkit.cli.parameter_types import Duration
from toolkit.errors import GateError, plural

if TYPE_CHECKING:
    from toolkit.results.records import CompareResult, CompareRow

_UNITS = {"throughput": "items/s", "latency": "p50 ms"}


@click.command("compare", cls=Command)
@click.argument("old", type=click.Path())
@click.argument("new", type=click.Path())
@click.option(
    "--max-slowdown",
    type=float,
    default=5,
    metavar="PERCENT",
    help="How much more time NEW may take. Default: 5.",
)
@click.option(
    "--max-drop",
    type=float,
    default=0.5,
    metavar="POINTS",
    help="How much accuracy NEW may lose, in percentage points. Default: 0.5.",
)
@click.option(
    "--duration",
    type=Duration(),
    default="3s",
    help="How long to time each model. Default: 3s.",
)
@click.option(
    "--data", metavar="PATH", help="The data on which to compare the two models' accuracy."
)
@options.trust_options
@options.data_options
@options.json_option
def command(
    old: str, new: str, as_json: bool, label_map: dict[str, str] | None = None, **arguments: Any
) -> None:
    """Fail if NEW is slower or less accurate than OLD.

    OLD and NEW are either two saved results of bench or eval, or two models, which are then timed
    in alternating rounds. The exit code is 1 if the whole 95% confidence interval of a row is past
    its limit.
    """
    from toolkit.commands.compare import compare

    result = compare(old, new, label_map=label_map, **arguments)
    if as_json:
        print_json(result.to_json())
    else:
        print_table(
            ("row", "verdict", "measure", "old", "new", "worse by (95%)"),
            (_cells(row, result) for row in result.rows),
            text_columns=3,
        )
        for row in result.rows:
            if row.note:
                print_text(f"{row.name}: {row.note}")
    if result.regressed:
        raise GateError(
            f"{plural(sum(row.regressed for row in result.rows), 'row')} regressed past "
            f"--max-slowdown {result.max_slowdown:g} or --max-drop {result.max_drop:g}.",
            "A shared machine's speed drifts between saved Results. To rule that out, compare two "
            "Bundles, which are timed in alternating rounds.",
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
