"""What `bench --kube` and `eval --kube` print."""

from collections.abc import Callable, Sequence
from typing import Any

from toolkit.cli.output import print_table, print_text
from toolkit.errors import SystemFault

_SETTINGS = ("variant", "backend", "seq_len", "batch")


def print_fleet(
    result: Any, headings: Sequence[str], figures: Callable[[Any], Sequence[str]]
) -> None:
    """One table by CPU, with the settings that tell its rows apart."""
    good = [row for row in result.rows if not row.error]
    varied = [name for name in _SETTINGS if len({getattr(row, name, None) for row in good}) > 1]
    if good:
        print_text(f"{good[0].model} from {result.image}\n")
    lines = [
        [row.node, "", *[""] * len(varied), "failed"]
        if row.error
        else [
            row.node + "*" * (at == getattr(result, "winner", None)),
            row.cpu,
            *(str(getattr(row, n)) for n in varied),
            *figures(row),
        ]
        for at, row in enumerate(result.rows)
    ]
    print_table(["node", "CPU", *varied, *headings], lines, text_columns=2 + len(varied))
    for row in result.rows:
        if row.error:
            print_text(f"{row.node}: {row.error}")


def fail_if_all_did(result: Any) -> None:
    if all(row.error for row in result.rows):
        first = result.rows[0]
        raise SystemFault(f"No Job gave a Result. {first.node}: {first.error}")
