"""The table of how each output agrees with the baseline's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from toolkit.cli.output import print_table, print_text

if TYPE_CHECKING:
    from toolkit.bundle import OutputAgreement


def print_outputs(rows: Sequence[tuple[str, Sequence["OutputAgreement"]]]) -> None:
    """Print each output's agreement. `rows` has each changed model's name, and its outputs."""
    lines = [
        [
            name,
            output.output_kind.name,
            str(output.output_kind),
            *map(_one_decimal, (output.agreement, output.snr_db)),
        ]
        for name, outputs in rows
        for output in outputs
    ]
    if not lines:
        return
    # One variant needs no column for its name.
    first = 1 if len(rows) == 1 else 0
    print_text("")
    headings = ["variant", "output", "kind", "agreement", "SNR dB"]
    print_table(headings[first:], [line[first:] for line in lines], text_columns=3 - first)
    for note in dict.fromkeys(output.uncertainty for _, outputs in rows for output in outputs):
        if note:
            print_text(note)


def _one_decimal(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"
