"""What `bench --kube` and `eval --kube` print."""

from collections.abc import Callable, Sequence
from typing import Any

from toolkit.cli.output import print_table, print_text
from toolkit.errors import SystemFault

_SETTINGS = ("variant", "backend", "seq_len", "batch")


def print_fleet(
    result: Any, headings: Sequence[str], figures: Callable[[Any], Sequence[str]]
) -> None:
    """Print one table for all the nodes, with the settings that tell its rows apart."""
    succeeded = [row for row in result.rows if not row.error]
    varied = [
        name for name in _SETTINGS if len({getattr(row, name, None) for row in succeeded}) > 1
    ]
    if succeeded:
        print_text(f"{succeeded[0].model} from {result.image}\n")
    lines = []
    for index, row in enumerate(result.rows):
        if row.error:
            lines.append([row.node, "", *("" for _ in varied), "failed"])
        else:
            node = f"{row.node}*" if index == getattr(result, "winner", None) else row.node
            settings = (str(getattr(row, name)) for name in varied)
            lines.append([node, row.cpu, *settings, *figures(row)])
    print_table(["node", "CPU", *varied, *headings], lines, text_columns=2 + len(varied))
    for row in result.rows:
        if row.error:
            print_text(f"{row.node}: {row.error}")


def fail_if_every_job_failed(result: Any) -> None:
    if all(row.error for row in result.rows):
        first = result.rows[0]
        raise SystemFault(f"Every Job failed. {first.node}: {first.error}")
