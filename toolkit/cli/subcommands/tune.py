from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import (
    print_result_json,
    print_table,
    print_text,
    short_number,
    speedup_text,
)
from toolkit.cli.parameter_types import CommaList, Duration
from toolkit.cli.task_options import task_flags
from toolkit.cli.tuned_nodes_table import print_nodes
from toolkit.errors import GateError, SystemFault, flag_for

if TYPE_CHECKING:
    from toolkit.results.records import TuneResult, TuneRow

_HEADINGS = (
    "",
    "candidate",
    "backend",
    "layout",
    "mean ms",
    "p99",
    "speed-up (95%)",
    "same",
    "drop",
)


@click.command("tune", cls=Command)
@options.model_argument()
@click.option(
    "--data", metavar="PATH", help="Typical inputs, best with labels. An estimator needs none."
)
@options.calibration_option
@click.option(
    "--max-drop",
    type=float,
    metavar="POINTS",
    help="The accuracy that may be lost. Default: 1, or the value of --max-changed.",
)
@click.option(
    "--max-changed",
    type=float,
    metavar="PERCENT",
    help="Guarantee, with 95% confidence, that at most this share of answers differ from the "
    "model's own. It needs no labels.",
)
@click.option(
    "--cascade/--no-cascade",
    default=True,
    help="Whether to try cascades, in which cheap stages answer the easy inputs. Default: yes.",
)
@click.option("--strict", is_flag=True, help="Apply --max-drop to the drop's upper 95% bound.")
@click.option(
    "--goal", default="latency", metavar="NAME", help="latency (the default) or throughput."
)
@click.option(
    "--max-p99-ms", type=float, metavar="N", help="A limit on the 99th percentile of latency."
)
@click.option(
    "--budget", type=Duration(), default="15m", help="The most time to take. Default: 15m."
)
@options.target_option
@click.option(
    "--backend",
    type=CommaList(),
    metavar="NAME,...",
    help="The backends to try. Default: onnxruntime, openvino and the model's own framework.",
)
@click.option(
    "--seed", type=int, default=0, metavar="N", help="The seed for splitting the data. Default: 0."
)
@click.option("--output", metavar="PATH", help="Write the Bundle to a folder or a .zip.")
@click.option("--force", is_flag=True, help="Replace an --output that exists.")
@options.tune_kube_options
@options.model_options
@options.data_options
@options.search_options
@task_flags(shaping=False)
@options.json_option
def command(
    model: str,
    data: str | None,
    as_json: bool,
    label_map: dict[str, str] | None = None,
    **arguments: Any,
) -> None:
    """Find the fastest way to run a model within an accuracy budget.

    It searches variant, pruning ratio, recipe, students, cascades, backend, threads, instances and
    batch, and confirms its choice on data that the search never saw. If you run it again, it
    resumes from its finished trials.
    """
    from toolkit.commands.tune import tune

    result = tune(model, data, label_map=label_map, **arguments)
    if as_json:
        print_result_json(result)
    else:
        _print_result(result)
        if result.nodes:
            print_nodes(result, arguments["image"], _build_flags(arguments))
    if result.nodes and all(node.error for node in result.nodes):
        raise SystemFault(f"Every Job failed. {result.nodes[0].node}: {result.nodes[0].error}")
    if not result.passed:
        slow = next((node for node in result.nodes if node.chosen and not node.passed), None)
        latency = (slow.chosen if slow and slow.chosen else result.chosen).latency_ms
        best = f"the best reached is {latency.p99:.3g} ms" if latency else "nothing was timed"
        best += f" on {slow.node}" if slow else ""
        raise GateError(
            f"No candidate within --max-drop meets --max-p99-ms {result.max_p99_ms:g}: {best}.",
            "The nearest was saved. Raise the limit, --max-drop or --budget, or use more cores.",
        )


def _build_flags(arguments: dict[str, Any]) -> list[str]:
    """Return the options of this command that `build` needs too."""
    flags = [flag_for(name) for name in ("trust_pickle", "trust_code") if arguments.get(name)]
    return [*flags, "--base-image", base] if (base := arguments.get("base_image")) else flags


def _print_result(result: "TuneResult") -> None:
    chosen, split = result.chosen, result.split
    print_text(f"{result.model}, tuned for {result.goal} in {result.seconds:.0f} s")
    print_text(result.machine.summary())
    print_text(
        f"{split.data}, seed {split.seed}: {len(split.search):,} samples to choose on, "
        f"{len(split.confirm):,} to confirm on. Calibration: {split.calibrated_on}.\n"
    )
    shown = _rows_to_show(result)
    if shown:
        key = ", ^ reduced as stated below" if any(row.positions for row in shown) else ""
        print_table(_HEADINGS, map(_cells, shown), text_columns=4)
        print_text(
            f"\n* chosen, + on the frontier{key}. Layout is instances x threads, and batch. "
            "In the search, `same` is the agreement with float and `drop` the drop to expect, in "
            "points.\n"
        )
    if reduced := [row.positions for row in shown if row.positions]:
        print_text(f"The rows with ^ have, from the top: {'; '.join(reduced)}.\n")
    cascades = {row.name.partition(" to ")[0]: row.stages for row in shown if row.stages}
    for name, stages in sorted(cascades.items()):
        print_text(f"{name.capitalize()} answers by {', '.join(map(str, stages))}.")
    if cascades:
        print_text()
    print_text(f"Chosen: {_describe(chosen)}.")
    if chosen.stages and (ms := chosen.latency_ms):
        mean, p50, p99 = map(short_number, (ms.mean or 0, ms.p50, ms.p99))
        print_text(f"  A call takes {mean} ms on average; p50 is {p50} and p99 is {p99}.")
    if chosen.speedup and chosen.throughput:
        rate = f"{short_number(chosen.throughput)} items a second"
        if chosen.speedup.low > 1:
            print_text(
                f"  {speedup_text(chosen.speedup)} the speed of the model as it came: {rate}."
            )
        else:
            print_text(f"  No speed-up over the model as it came was shown: {rate}.")
    if result.contention and result.contention.is_busy:
        print_text(f"  These timings are unreliable, as the machine was busy: {result.contention}.")
    if chosen.control:
        print_text(f"  Control: an identical copy of that model ran at {chosen.control} its speed.")
    if chosen.confirmed and chosen.name != "float":
        found, drop = chosen.confirmed, chosen.confirmed.drop
        print_text(
            f"  Confirmed on {found.samples:,} unseen samples: {result.metric} {found.value:.1f}, "
            f"a drop of {drop.value:.1f} ({drop.low:.1f} to {drop.high:.1f})."
        )
        for output in found.outputs:
            print_text(f"  Output {output}.")
    if result.guarantee and result.guarantee.upper:
        print_text(f"  Guarantee: {result.guarantee}.")
    for line in _refusals(result):
        print_text(line)
    for note in result.notes:
        print_text(note)
    print_text(f"Bundle: {result.path}")


def _rows_to_show(result: "TuneResult") -> list["TuneRow"]:
    """Return each candidate at its fastest setting, and the chosen one at every setting."""
    rows: dict[object, TuneRow] = {}
    for index, row in enumerate(result.candidates):
        if row.speedup:
            is_reference = row.speedup.low == row.speedup.high
            rows.setdefault(
                index if row.name == result.chosen.name or is_reference else row.name, row
            )
    return list(rows.values())


def _cells(row: "TuneRow") -> list[str]:
    assert row.latency_ms and row.speedup
    return [
        "*" if row.status == "chosen" else "+" if row.frontier else "",
        row.name.partition(",")[0] + ("^" if row.positions else ""),
        row.backend or "",
        f"{row.instances}x{row.threads} b{row.batch}",
        short_number(row.latency_ms.mean or 0),
        short_number(row.latency_ms.p99),
        speedup_text(row.speedup),
        f"{row.search.agreement:.1f}" if row.search else "",
        "" if row.expected_drop is None else f"{row.expected_drop:z.1f}",
    ]


def _describe(row: "TuneRow") -> str:
    return f"{row.name} on {row.backend}, {row.instances}x{row.threads}, batch {row.batch}"


def _refusals(result: "TuneResult") -> list[str]:
    """Explain each refused candidate that is faster than the choice, or was never timed."""
    speed = result.chosen.speedup.value if result.chosen.speedup else 0
    lines: dict[tuple[str, str], str] = {}
    for row in result.candidates:
        if row.reason and (row.speedup is None or row.speedup.value > speed):
            who = _describe(row) if row.name == result.chosen.name else row.name
            # An engine's candidate has its backend before it is timed.
            who = f"{row.name} on {row.backend}" if row.backend and not row.threads else who
            lines.setdefault((who, row.reason), f"Refused {who}: {row.reason}")
    return list(lines.values())
