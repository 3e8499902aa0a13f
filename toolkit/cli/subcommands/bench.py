"""`toolkit bench`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.fleet_table import fail_if_every_job_failed, print_fleet
from toolkit.cli.generation_table import print_generation
from toolkit.cli.help import Command
from toolkit.cli.load_table import print_load
from toolkit.cli.output import (
    human_size,
    line_width,
    print_result_json,
    print_table,
    print_text,
    short_number,
    speedup_text,
    table_width,
)
from toolkit.cli.parameter_types import CommaList, Duration
from toolkit.cli.task_options import task_flags
from toolkit.errors import GateError

if TYPE_CHECKING:
    from toolkit.results.records import BatchWinner, BenchResult, BenchRow, Share

_COUNTS = CommaList(numbers=True)
# The settings in which rows can differ, each with its column heading and its form in a sentence.
_SETTINGS = {
    "model": ("model", "{}"),
    "backend": ("backend", "{}"),
    "variant": ("variant", "{}"),
    "seq_len": ("len", "{} tokens"),
    "new_tokens": ("new", "{} new tokens"),
    "features": ("features", "{} features"),
    "batch": ("batch", "batch {}"),
    "layout": ("layout", "layout {} (instances x threads)"),
}
# These settings change how the work is done and not the work itself, so they compete for fastest.
_ALTERNATIVES = ("backend", "variant", "layout")
_FIGURES = ("p50 ms", "p90", "p99", "items/s", "speed-up (95%)", "memory", "load s")


@click.command("bench", cls=Command)
@options.model_argument("models", nargs=-1, required=False, metavar="MODEL...")
@options.backends_option
@click.option(
    "--variant",
    type=CommaList(),
    shell_complete=options.complete_variant,
    metavar="NAME,...",
    help="The variants to time. Default: float,int8.",
)
@click.option(
    "--batch",
    type=_COUNTS,
    metavar="N,...",
    help="The batch sizes to time. Default: 1, or five sizes up to 10,000 for an estimator.",
)
@click.option(
    "--seq-len",
    type=_COUNTS,
    metavar="N,...",
    help="The text lengths to time, in tokens. Default: 128.",
)
@click.option(
    "--prompt-tokens",
    type=_COUNTS,
    metavar="N,...",
    help="For generation: the lengths of the prompts to time. Default: 128.",
)
@click.option(
    "--new-tokens",
    type=_COUNTS,
    metavar="N,...",
    help="For generation: the lengths of the answers to time. Default: 128.",
)
@click.option(
    "--threads",
    type=_COUNTS,
    metavar="N,...",
    help="The number of threads for each instance. Default: as many as fit the CPU.",
)
@click.option(
    "--instances",
    type=CommaList(numbers=True, words=("auto",)),
    metavar="N,...",
    help="The number of processes that run the model at once, or auto. Default: 1.",
)
@click.option(
    "--features",
    type=_COUNTS,
    metavar="N,...",
    help="The number of columns that a zoo estimator is fitted on. Default: 10.",
)
@click.option(
    "--duration",
    type=Duration(),
    help="How long to time each row. Default: 5s, or 1s for an estimator.",
)
@click.option(
    "--timeout",
    type=Duration(),
    default="2m",
    help="Fail a row that gives no answer for this long. Default: 2m.",
)
@click.option("--profile", is_flag=True, help="Show each row's time by stage and by operator.")
@click.option(
    "--data",
    metavar="PATH",
    help="The inputs to time on. Default: synthetic inputs, and a cascade's worst case.",
)
@click.option(
    "--url", metavar="URL", help="Load-test the server at http://HOST:PORT or grpc://HOST:PORT."
)
@click.option(
    "--concurrency",
    type=_COUNTS,
    metavar="N,...",
    help="With --url: the number of concurrent clients. Default: 1.",
)
@click.option(
    "--rate",
    type=_COUNTS,
    metavar="N,...",
    help="With --url: send this many requests per second, at random times.",
)
@click.option(
    "--max-p99-ms",
    type=float,
    metavar="N",
    help="With --url: find the highest rate whose p99 latency is within this limit.",
)
@options.api_key_option
@options.compression_options
@options.executor_options
@options.kube_options
@options.price_option
@options.describing_options
@options.data_options
@task_flags(shaping=False)
@options.json_option
def command(models: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Measure and compare the speed of models, variants and backends.

    Options that take a comma-separated list give one row of results for each combination. With
    --image and no MODEL, the model in the image is timed. With --url, MODEL is a model's name on
    that server.
    """
    from toolkit.commands.bench import bench

    if arguments["url"]:
        from toolkit.protocol.memory import keep_freed_memory

        keep_freed_memory()
    result = bench(models, **arguments)
    if as_json:
        print_result_json(result)
    elif result.runner == "kube":
        headings = ["p50 ms", "items/s", "speed-up (95%)"]
        if arguments["price"]:
            headings.append("$ per million")
        print_fleet(result, headings, lambda row: _fleet_figures(row)[: len(headings)])
    elif result.runner == "url":
        print_load(result)
    else:
        print_result(result)
    fail_if_every_job_failed(result)
    if result.max_p99_ms is not None and result.winner is None:
        raise GateError(
            f"None of the loads that were tried stays within --max-p99-ms {result.max_p99_ms:g}.",
            "Raise the limit, or serve a faster variant.",
        )


def print_result(result: "BenchResult") -> None:
    """Print the table of timings, the verdict, any notes, and each row's profile."""
    rows = result.rows
    varied = [name for name in _SETTINGS if len({_setting(row, name) for row in rows}) > 1]
    varied = varied or ["variant"]
    where = ", in a container" if result.runner == "container" else ""
    print_text(result.machine.summary() + where)
    _print_tables(result, varied)
    print_generation(rows)
    _print_verdict(result, varied)
    for note in dict.fromkeys(_notes(result)):
        print_text(note)
    for index, row in enumerate(rows):
        if profile := row.profile:
            name = _describe(row, varied)
            print_text(f"\nRow {index}, {name}: the time for one item, on {profile.data}\n")
            _print_shares("stage", profile.stages)
            if profile.operators:
                print_text()
                _print_shares("operator", profile.operators)


def _print_tables(result: "BenchResult", varied: list[str]) -> None:
    # Where the time depends on the input, the mean says more than the 90th percentile.
    has_mean = any(row.timed_on for row in result.rows)
    headings = ["mean ms", "p50", *_FIGURES[2:]] if has_mean else list(_FIGURES)

    def table(columns: list[str]) -> list[list[str]]:
        lines = [["#", *(_SETTINGS[name][0] for name in columns), *headings]]
        for index, row in enumerate(result.rows):
            number = f"{index}*" if index == result.winner else str(index)
            settings = (_setting(row, name) for name in columns)
            lines.append([number, *settings, *_figures(row, has_mean)])
        return lines

    # A setting that does not fit beside the figures gets a table for each of its values.
    columns = list(varied)
    for name in ("model", "seq_len", "new_tokens", "features", "batch", "layout", "backend"):
        if name in columns and table_width(table(columns)) > line_width():
            columns.remove(name)
    first_line, *body = table(columns)
    sections: dict[str, list[list[str]]] = {}
    for row, line in zip(result.rows, body, strict=True):
        title = _describe(row, [name for name in _SETTINGS if name not in columns])
        sections.setdefault(title, []).append(line)
    for title, lines in sections.items():
        print_text(f"{title}\n")
        print_table(first_line, lines, text_columns=1 + len(columns))
        print_text()


def _print_verdict(result: "BenchResult", varied: list[str]) -> None:
    timed = sum(not row.error for row in result.rows)
    if "batch" in varied and 0 < len(result.winners) < timed:
        _print_winners(result, [name for name in varied if name in _ALTERNATIVES])
    elif result.winner is None and result.contention and result.contention.is_busy:
        print_text("No winner: on a machine this busy, the fastest rows cannot be told apart.")
    elif result.winner is None:
        print_text("No winner: the fastest rows are too close to tell apart.")
    elif timed > 1:
        among = " at the first length" if "seq_len" in varied else ""
        name = _describe(result.rows[result.winner], varied)
        print_text(f"* Highest throughput{among}: row {result.winner}, {name}.")


def _print_winners(result: "BenchResult", settings: list[str]) -> None:
    """Print a line for each model and size, which says at which batch the winner changes."""

    def workload(winner: "BatchWinner") -> tuple[str, int, int]:
        return winner.model, winner.seq_len or 0, winner.features or 0

    def label(winner: "BatchWinner") -> str:
        return _describe(result.rows[winner.row], settings) + ("" if winner.is_clear else "~")

    print_text("Fastest at each batch size (~ marks a lead too small to be sure of):")
    for _, group in groupby(sorted(result.winners, key=workload), key=workload):
        winners, ranges = list(group), []
        for name, run in groupby(winners, key=label):
            first, *others = (f"{winner.batch:,}" for winner in run)
            ranges.append(f"{name} at {' to '.join([first, *others[-1:]])}")
        title = _describe(result.rows[winners[0].row], ["model", "seq_len", "features"])
        print_text(f"  {title}: {'; '.join(ranges)}")


def _notes(result: "BenchResult") -> Iterator[str]:
    """Yield what the table cannot show: noise, accuracy, plugins and failures."""
    if result.control:
        yield (
            f"Control: an identical copy of the reference ran at {result.control} its speed. "
            "The intervals allow for that noise."
        )
    if result.contention and result.contention.is_busy:
        yield f"These timings are unreliable, as the machine was busy: {result.contention}."
    for row in result.rows:
        if row.variant != "float" and not row.error:
            accuracy = row.accuracy or "accuracy not measured; run `toolkit eval` to measure it"
            yield f"{row.model} {row.variant}: {accuracy}."
    for row in result.rows:
        if row.stages:
            yield f"{row.model} answers {row.timed_on} by: {', '.join(map(str, row.stages))}."
        elif row.timed_on:
            yield f"{row.model} {row.variant} was timed on {row.timed_on}."
    for row in result.rows:
        if row.plugin:
            yield f"{row.backend} on {row.model} {row.variant}: {row.plugin}."
    failures: dict[str, list[str]] = {}
    for index, row in enumerate(result.rows):
        if row.error:
            outcome = "is unsupported" if row.unsupported else "failed"
            failures.setdefault(f"{outcome}: {row.error}", []).append(str(index))
    for reason, indices in failures.items():
        yield f"Row {', '.join(indices)} {reason}"


def _print_shares(heading: str, shares: "Sequence[Share]") -> None:
    lines = [[share.name[:48], f"{share.ms:.3f}", f"{share.percent:.1f}%"] for share in shares]
    print_table([heading, "ms", "share"], lines, text_columns=1)


def _describe(row: "BenchRow", names: list[str]) -> str:
    """Describe the named settings of a row in words."""
    return ", ".join(_SETTINGS[n][1].format(text) for n in names if (text := _setting(row, n)))


def _setting(row: "BenchRow", name: str) -> str:
    if name == "layout":
        return f"{row.instances or '?'}x{row.threads or '?'}"
    return str(getattr(row, name) or "")


def _figures(row: "BenchRow", has_mean: bool = False) -> list[str]:
    if not (row.latency_ms and row.speedup):
        return ["unsupported" if row.unsupported else "failed"]
    ms = row.latency_ms
    times = [ms.mean or 0, ms.p50, ms.p99] if has_mean else [ms.p50, ms.p90, ms.p99]
    return [
        *map(short_number, [*times, row.throughput or 0]),
        speedup_text(row.speedup),
        human_size(row.peak_rss_bytes or 0),
        f"{row.load_seconds:.1f}",
    ]


def _fleet_figures(row: "BenchRow") -> list[str]:
    figures, cost = _figures(row), row.cost_per_million
    return [figures[0], *figures[3:5], "" if cost is None else f"{cost:.3g}"]
