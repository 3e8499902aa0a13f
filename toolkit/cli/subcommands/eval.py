"""`toolkit eval`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.fleet_table import fail_if_every_job_failed, print_fleet
from toolkit.cli.help import Command
from toolkit.cli.output import (
    line_width,
    list_marker,
    print_result_json,
    print_table,
    print_text,
    table_width,
)
from toolkit.cli.outputs_table import print_outputs
from toolkit.cli.parameter_types import CommaList, Duration
from toolkit.cli.task_options import task_flags
from toolkit.errors import GateError, plural

if TYPE_CHECKING:
    from toolkit.results.records import EvalResult, EvalRow
    from toolkit.results.statistics import Estimate

_UNITS = {
    "perplexity": "The drop is perplexity's rise in percent, and agreement the percentage of equal "
    "top tokens. The divergence is in nats",
    "wer": "Figures are in percentage points, and the drop is the rise in errors",
}
_DIGITS = {"perplexity": 2, "kl_divergence": 4}
_SHOWN_ROWS = 10


@click.command("eval", cls=Command)
@options.model_argument(required=False)
@click.option(
    "--data",
    metavar="PATH",
    help="The data to score on: a folder with a sub-folder of images for each class, a list of "
    "`path label` lines, a file of texts or rows, an .npz file, a folder of queries and "
    "documents in BEIR's layout, or photos with boxes (COCO, YOLO or Pascal VOC) or masks.",
)
@click.option(
    "--variant",
    type=CommaList(),
    shell_complete=options.complete_variant,
    metavar="NAME,...",
    help=f"The variants to score: any of {options.VARIANT_NAMES}. {options.DEFAULT_VARIANT_HELP}",
)
@options.backends_option
@click.option(
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help="Score only N examples, drawn at random with a fixed seed.",
)
@click.option(
    "--max-drop",
    type=float,
    metavar="POINTS",
    help="Exit with code 1 if a variant loses more accuracy than this, in percentage points.",
)
@click.option(
    "--baseline", metavar="MODEL", help="The model to compare with. Default: the float variant."
)
@options.compression_options
@options.executor_options
@options.kube_options
@click.option(
    "--timeout",
    type=Duration(),
    default="2m",
    help="With --kube: how long a Job may take to start. Default: 2m.",
)
@options.model_options
@options.data_options
@options.search_options
@task_flags(shaping=False)
@options.json_option
def command(as_json: bool, label_map: dict[str, str] | None = None, **arguments: Any) -> None:
    """Measure accuracy, and how much of it each variant loses.

    Data without labels is scored by its agreement with the baseline's outputs. With --image and no
    MODEL, the model in the image is scored.
    """
    from toolkit.commands.evaluate import evaluate

    result = evaluate(label_map=label_map, answers_on_disk=True, **arguments)
    if as_json:
        _print_json(result)
    elif result.runner == "kube":
        first = next((row for row in result.rows if not row.error), result.rows[0])
        print_fleet(result, _headings(first) or [""], lambda row: _figures(row, None, 1))
    else:
        _print_result(result)
    fail_if_every_job_failed(result)
    if result.passed is False:
        raise _gate_error(result)


def _print_json(result: "EvalResult") -> None:
    """Print the Result without bringing every example's answers into memory."""
    answers: list[Sequence[Any]] = []

    def marker(own: Sequence[Any]) -> str:
        answers.append(own)
        return list_marker(len(answers) - 1)

    def marked(row: "EvalRow") -> "EvalRow":
        return replace(row, predicted=marker(row.predicted))

    rows, baseline = tuple(map(marked, result.rows)), result.baseline and marked(result.baseline)
    short = replace(result, rows=rows, baseline=baseline, expected=marker(result.expected))
    print_result_json(short, answers)


def _gate_error(result: "EvalResult") -> GateError:
    from toolkit.bundle.evidence import drop_unit

    if failed := next((row for row in result.rows if row.error), None):
        return GateError(f"The gate cannot pass, as the Job on {failed.node} gave no Result.")
    drop, worst = max(((r.drop.value, r) for r in result.rows if r.drop), key=lambda pair: pair[0])
    # Name the output that the drop comes from, unless it comes from the labelled metric.
    culprits = [
        output.output_kind.name
        for output in worst.outputs
        if output.agreement is not None and abs(100 - output.agreement - drop) < 1e-6
    ]
    where = f" in {culprits[0]}" if culprits and len(worst.outputs) > 1 else ""
    unit = drop_unit(worst.metric)
    return GateError(
        f"{worst.model} ({worst.variant}, {worst.backend}) loses {drop:.2f} {unit}{where}, and "
        f"--max-drop is {result.max_drop:g}.",
        "Use the baseline, calibrate on data more like this, or allow a larger drop.",
    )


def _print_result(result: "EvalResult") -> None:
    baseline, first = result.baseline, result.rows[0]
    shown = [baseline, *result.rows] if baseline and baseline not in result.rows else result.rows
    print_text(f"{first.model} on {first.samples:,} samples of {result.data}")
    units = _UNITS.get(first.metric, "Figures are in percentage points")
    print_text(f"{units}, with 95% confidence intervals.\n")
    names = ["backend", "variant"]
    if len({row.model for row in shown}) > 1:
        names.insert(0, "model")
    headings = [*names, *_headings(first)]
    # If the table is too wide, only the metric that --max-drop checks keeps its interval.
    for intervals in (len(first.metrics), 1):
        table = [
            [*(getattr(r, n) for n in names), *_figures(r, baseline, intervals)] for r in shown
        ]
        if table_width([headings, *table]) <= line_width():
            break
    print_table(headings, table, text_columns=len(names))
    _print_classes(shown)
    print_outputs([(f"{r.backend} {r.variant}", r.outputs) for r in result.rows if r != baseline])
    for skipped in result.unsupported:
        print_text(f"{skipped.backend} {skipped.variant} is unsupported: {skipped.reason}")
    for row in result.rows:
        _print_disagreements(row, baseline)
        if baseline and (mixed := row.on_baseline_index):
            figures = (f"{name} {_interval(own, '-')}" for name, own in mixed.metrics.items())
            print_text(
                f"\nQueries from {row.backend} {row.variant} in the index of {baseline.backend} "
                f"{baseline.variant}:\n  {', '.join(figures)}\n  drop "
                f"{_interval(mixed.drop, ' to ')}, agreement {mixed.agreement:.1f}"
            )
        if row.audit:
            print_text(f"\nAnswered by: {', '.join(map(str, row.stages))}.\nAudit: {row.audit}.")
    if result.passed:
        print_text(f"\nPassed: no row loses more than {result.max_drop:g}.")


def _print_classes(rows: Sequence["EvalRow"]) -> None:
    """Print the metrics of single classes, which are too many for a column each."""
    names = dict.fromkeys(name for row in rows for name in row.metrics if ":" in name)
    lines = [
        [
            name.partition(":")[2],
            *(_interval(r.metrics[name], "-") if name in r.metrics else "" for r in rows),
        ]
        for name in names
    ]
    if lines:
        print_text("")
        print_table(["IoU of", *(f"{row.backend} {row.variant}" for row in rows)], lines)


def _overall(row: "EvalRow") -> dict[str, "Estimate"]:
    return {name: own for name, own in row.metrics.items() if ":" not in name}


def _print_disagreements(row: "EvalRow", baseline: "EvalRow | None") -> None:
    if not (baseline and row.disagreements):
        return
    count, shown = len(row.disagreements), row.disagreements[:_SHOWN_ROWS]
    fault = f" The step at fault is {row.step_at_fault}." if row.step_at_fault else ""
    print_text(
        f"\n{row.backend} differs from {baseline.backend} on {plural(count, 'row')}.{fault}\n"
    )
    lines = [[str(case.line), str(case.baseline)[:40], str(case.found)[:40]] for case in shown]
    print_table(["line", baseline.backend, row.backend], lines)
    if count > len(shown):
        print_text("--json lists them all.")


def _headings(row: "EvalRow") -> list[str]:
    if not row.drop:
        return list(_overall(row))
    # Without labels, the agreement is among the metrics already.
    return list(dict.fromkeys([*_overall(row), "drop", "agreement"]))


def _figures(row: "EvalRow", baseline: "EvalRow | None", intervals: int) -> list[str]:
    figures = [
        _interval(own, "-", digits) if index < intervals else f"{own.value:.{digits}f}"
        for index, (name, own) in enumerate(_overall(row).items())
        for digits in [_DIGITS.get(name, 1)]
    ]
    if row == baseline:
        return [*figures, "baseline"]
    if row.drop:
        figures.append(_interval(row.drop, " to "))
        if row.metric != "agreement":
            figures.append(f"{row.agreement or 0:.1f}")
    return figures


def _interval(estimate: "Estimate", between: str, digits: int = 1) -> str:
    value, low, high = (
        f"{own:.{digits}f}" for own in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} ({low}{between}{high})"
