from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.output import line_width, print_json, print_table, print_text, table_width
from toolkit.errors import GateError

if TYPE_CHECKING:
    from toolkit.measure.results import EvalResult, EvalRow
    from toolkit.measure.statistics import Estimate


@click.command("eval")
@click.argument("model", required=False)
@click.option(
    "--data",
    required=True,
    metavar="PATH",
    help="A folder of class folders, a `path label` list, or a file of labelled texts.",
)
@click.option(
    "--variant",
    type=options.CommaList(),
    metavar="NAME,...",
    help=f"{options.VARIANT_NAMES}. By default a Bundle's own, otherwise float.",
)
@options.backends_option
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Score a seeded sample of N.")
@click.option("--max-drop", type=float, metavar="POINTS", help="Exit 1 if a row loses more.")
@click.option("--baseline", metavar="MODEL", help="What to compare with. By default, float.")
@options.making_options
@options.where_options
@options.model_options
@options.data_options
@options.task_options(shaping=False)
@options.json_option
def command(
    model: str | None,
    data: str,
    as_json: bool,
    label_map: dict[str, str] | None = None,
    **arguments: Any,
) -> None:
    """Measure accuracy, and what a variant loses against float.

    With --image and no MODEL, it is the image's own model.
    """
    from toolkit.measure.evaluate import evaluate

    result = evaluate(model, data, label_map=label_map, **arguments)
    if as_json:
        print_json(result.to_json())
    else:
        _print_result(result)
    if result.passed is False:
        drop, worst = max(((r.drop.value, r) for r in result.rows if r.drop), key=lambda p: p[0])
        raise GateError(
            f"{worst.model} ({worst.variant}, {worst.backend}) loses {drop:.2f} points, and "
            f"--max-drop is {result.max_drop:g}.",
            "Use the baseline, calibrate on data more like this, or allow a larger drop.",
        )


def _print_result(result: "EvalResult") -> None:
    baseline, first = result.baseline, result.rows[0]
    rows = list(result.rows) if baseline in (None, *result.rows) else [baseline, *result.rows]
    shown = [row for row in rows if row]
    print_text(f"{first.model} on {first.samples:,} samples of {result.data}")
    print_text("In points, with 95% intervals.\n")
    names = ["model"] * (len({row.model for row in shown}) > 1) + ["backend", "variant"]
    headings = [*names, *first.metrics, *(["drop", "agreement"] if baseline else [])]
    # Where they do not fit, only the gate's metric keeps its interval.
    for intervals in (len(first.metrics), 1):
        table = [
            [*(getattr(r, n) for n in names), *_figures(r, baseline, intervals)] for r in shown
        ]
        if table_width([headings, *table]) <= line_width():
            break
    print_table(headings, table, text_columns=len(names))
    if result.passed:
        print_text(f"\nPassed: no row loses more than {result.max_drop:g}.")


def _figures(row: "EvalRow", baseline: "EvalRow | None", intervals: int) -> list[str]:
    figures = [
        _interval(estimate, "-") if index < intervals else f"{estimate.value:.1f}"
        for index, estimate in enumerate(row.metrics.values())
    ]
    if row == baseline:
        return [*figures, "baseline"]
    return [*figures, _interval(row.drop, " to "), f"{row.agreement:.1f}"] if row.drop else figures


def _interval(estimate: "Estimate", between: str) -> str:
    return f"{estimate.value:.1f} ({estimate.low:.1f}{between}{estimate.high:.1f})"
