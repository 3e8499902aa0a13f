"""Named columns, whatever file they came from, and finding one among them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit import progress
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError

# Usual names come in ranks: the first rank that the table has decides.
LABEL_NAMES = (
    ("label", "labels", "gold_label"),
    ("target", "class", "category", "sentiment", "polarity", "is_duplicate"),
    ("label_id", "class_id", "class_index", "label_name", "class_name", "wnid", "synset"),
)


@dataclass(frozen=True)
class Table:
    source: Path
    names: tuple[str, ...]
    columns: tuple[tuple[str, ...], ...]
    lines: tuple[int, ...]

    def listing(self) -> str:
        shown = ", ".join(excerpt(name) for name in self.names[:20])
        return f"Its columns are {shown}{', ...' if len(self.names) > 20 else '.'}"

    def filled(self, index: int) -> tuple[str, ...]:
        """A column that must have a value in every row."""
        column = self.columns[index]
        if "" in column:
            raise InputError(
                f"{self.source}, line {self.lines[column.index('')]}, has nothing in the column "
                f"{self.names[index]!r}.",
                "Fill it in or delete the row.",
            )
        return column


def name_key(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def named_column(table: Table, name: str, option: str) -> int:
    """The position of the column that the user named with `option`."""
    found = [index for index, own in enumerate(table.names) if own == name]
    found = found or positions(table, [name])
    if not found:
        raise InputError(
            f"{table.source} has no column {name!r}. {table.listing()}",
            f"Name one of them with {option}.",
        )
    return _only(table, found, f"Rename one, or give {option} the exact name.")


def usual_column(
    table: Table, ranks: Sequence[Sequence[str]], hint: str, taken: Sequence[int | None] = ()
) -> int | None:
    """The position of the column with a usual name. `hint` tells how to choose another."""
    by_rank = [[at for at in positions(table, rank) if at not in taken] for rank in ranks]
    best, *others = [found for found in by_rank if found] or [[]]
    if not best:
        return None
    chosen = _only(table, best, hint)
    if others:
        progress.warn(
            f"Reading the column {table.names[chosen]!r} of {table.source}, not "
            f"{table.names[others[0][0]]!r}. {hint}"
        )
    return chosen


def positions(table: Table, names: Sequence[str]) -> list[int]:
    keys = {name_key(name) for name in names}
    return [index for index, name in enumerate(table.names) if name_key(name) in keys]


def _only(table: Table, found: Sequence[int], hint: str) -> int:
    if len(found) > 1:
        rivals = " and ".join(f"{table.names[at]!r} (column {at + 1})" for at in found)
        raise InputError(f"{table.source} has more than one column that fits: {rivals}.", hint)
    return found[0]
