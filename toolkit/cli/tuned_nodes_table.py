"""What `tune --kube` prints about the cluster's nodes."""

import shlex
from typing import TYPE_CHECKING

import click

from toolkit.cli.output import print_table, print_text, printable, short_number, speedup_text

if TYPE_CHECKING:
    from toolkit.results.records import TunedNode, TuneResult, TuneRow

_HEADINGS = ("", "node", "candidate", "backend", "layout", "mean ms", "p99", "speed-up (95%)")


def print_nodes(result: "TuneResult", image: str, flags: list[str]) -> None:
    """Print each node's timings, and the command that builds their image with these `flags`."""
    timed = [node for node in result.nodes if node.chosen]
    if timed:
        print_text("\nOn the cluster:\n")
        lines = (_cells(node, row) for node in timed for row in _rows_to_show(node))
        print_table(_HEADINGS, lines, text_columns=5)
        print_text("\n* chosen. A speed-up is over the model as it came, on the same node.\n")
    for node in result.nodes:
        print_text(f"{node.node}: {node.error or (node.machine and node.machine.summary())}")
        for row in node.candidates:
            if row.speedup is None:
                print_text(f"  {row.name} did not run on {row.backend}: {row.reason}")
        if node.path:
            print_text(f"  Bundle: {node.path}")
    if timed:
        paths = dict.fromkeys(str(node.path) for node in timed)
        command = ["toolkit", "build", *paths, *flags, "--tag", image, "--push"]
        click.echo(f"\nBuild the fleet's image with:\n{printable(shlex.join(command))}")


def _rows_to_show(node: "TunedNode") -> list["TuneRow"]:
    """Return the choice, and each other pair of candidate and backend at its fastest setting."""
    assert node.chosen
    rows = {(node.chosen.name, node.chosen.backend): node.chosen}
    for row in node.candidates:
        if row.speedup:
            rows.setdefault((row.name, row.backend), row)
    return list(rows.values())


def _cells(node: "TunedNode", row: "TuneRow") -> list[str]:
    assert row.latency_ms and row.speedup
    is_chosen = row.status == "chosen"
    return [
        "*" if is_chosen else "",
        node.node if is_chosen else "",
        row.name,
        row.backend or "",
        f"{row.instances}x{row.threads} b{row.batch}",
        short_number(row.latency_ms.mean or 0),
        short_number(row.latency_ms.p99),
        speedup_text(row.speedup),
    ]
