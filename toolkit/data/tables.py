"""The Table that every format is read into, and finding a column by its name."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from toolkit import progress
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError

# Usual names come in groups. The first group that a table has a column for decides.
LABEL_NAMES = (
    ("label", "labels", "gold_label"),
    ("target", "class", "category", "sentiment", "polarity", "is_duplicate"),
    ("label_id", "class_id", "class_index", "label_name", "class_name", "wnid", "synset"),
)

# What `--keep-columns` takes for every column.
ALL_COLUMNS = "all"

# This many rows are held in memory at once, and are sorted by length together.
CHUNK_ROWS = 2048

_Item = TypeVar("_Item")


class Fault(NamedTuple):
    """Where a bad row stands, and what is wrong with it."""

    place: str
    message: str


@dataclass(frozen=True)
class Table:
    """A chunk of a source's rows. A column is fetched only when it is asked for."""

    source: Path
    names: tuple[str, ...]
    column: Callable[[int], Sequence[Any]]
    # Each row's number in the source, and what is numbered: lines, rows or records.
    lines: Sequence[int]
    unit: str = "line"
    # A format that has no null writes this for a missing value.
    blank: str | None = None
    # With no header, the columns are named by their positions.
    has_header: bool = field(default=True, kw_only=True)
    decimal_comma: bool = field(default=False, kw_only=True)
    # The rows that --skip-bad-rows is to skip, by their index. Their cells mean nothing.
    faults: Mapping[int, Fault] = field(default_factory=dict, kw_only=True)

    def place(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}"

    def listing(self) -> str:
        shown = ", ".join(excerpt(name) for name in self.names[:20])
        return f"Its columns are {shown}{', ...' if len(self.names) > 20 else '.'}"

    def texts(self, index: int) -> tuple[str, ...]:
        """Return a column that needs a text in every row. A list of words is joined by spaces."""
        cells = tuple(self.column(index))
        if set(map(type, cells)) == {str} and self.blank not in cells:
            return cells
        return tuple(
            "" if row in self.faults else self._text(cell, row, index)
            for row, cell in enumerate(cells)
        )

    def with_text_faults(self, *indices: int | None) -> "Table":
        """Mark as faulty the rows that have no text in one of these columns."""
        faults = dict(self.faults)
        for index in (own for own in indices if own is not None):
            for row, cell in enumerate(self.column(index)):
                try:
                    self._text(cell, row, index)
                except InputError as error:
                    faults.setdefault(row, Fault(self.place(row), error.message))
        return replace(self, faults=faults)

    def labels(self, index: int) -> tuple[str, ...]:
        """Return a column as labels. A missing label is empty, and a list or a dict is JSON."""
        return tuple(map(_as_label, self.column(index)))

    def _text(self, cell: Any, row: int, index: int) -> str:
        cell = _to_python(cell)
        if isinstance(cell, list) and cell and all(isinstance(word, str) for word in cell):
            return " ".join(cell)
        if isinstance(cell, str | int | float) and cell != self.blank:
            return str(cell)
        found = "nothing" if cell in (None, self.blank) else f"a {type(cell).__name__}, not a text,"
        raise InputError(
            f"{self.place(row)}, has {found} in the column {self.names[index]!r}.",
            "Put a text there, delete the row, or give --skip-bad-rows.",
        )


# A function that reads a source from its start.
Reader = Callable[[], Iterable[Table]]


def position_names(count: int) -> tuple[str, ...]:
    """Return the names of columns that have none: their positions, from 0."""
    return tuple(map(str, range(count)))


def _to_python(cell: Any) -> Any:
    """Convert a NumPy value to Python's, and NaN to None."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _as_label(cell: Any) -> str:
    cell = _to_python(cell)
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, default=lambda part: getattr(part, "tolist", part.__str__)())
    return "" if cell is None else str(int(cell) if isinstance(cell, bool) else cell).strip()


def in_chunks(items: Iterable[_Item], size: int = CHUNK_ROWS) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def table_of(
    source: Path,
    names: Sequence[Any],
    records: Sequence[Mapping[Any, Any]],
    lines: Sequence[int],
    unit: str,
) -> Table:
    """Make a Table from records. A key that a record lacks gives None."""

    def column(index: int) -> list[Any]:
        return [record.get(names[index]) for record in records]

    return Table(source, tuple(map(str, names)), column, lines, unit)


@lru_cache(maxsize=1024)
def name_key(name: str) -> str:
    """Return a column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def named_column(table: Table, name: str, option: str) -> int:
    """Return the position of the column that the user named with `option`."""
    found = [index for index, own in enumerate(table.names) if own == name]
    found = found or positions(table, [name])
    if not found:
        raise InputError(
            f"{table.source} has no column {name!r}. {table.listing()}",
            f"Name one of them with {option}.",
        )
    return _single_column(table, found, f"Rename one, or give {option} the exact name.")


def kept_positions(table: Table, keep: Sequence[str]) -> list[int]:
    """Return the positions of the columns that `--keep-columns` names."""
    if ALL_COLUMNS in keep:
        return list(range(len(table.names)))
    return list(dict.fromkeys(named_column(table, name, "--keep-columns") for name in keep))


def kept_cells(table: Table, keep: Sequence[str] | None) -> tuple[dict[str, Any], ...] | None:
    """Return each row's cells in those columns. Of two with one name, the second is numbered."""
    if not keep:
        return None
    columns: dict[str, Sequence[Any]] = {}
    for at in kept_positions(table, keep):
        name = table.names[at]
        while not name or name in columns:
            name = f"{name or 'column'}_{at + 1}"
        columns[name] = table.column(at)
    return tuple(
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    )


def usual_column(
    table: Table, ranks: Sequence[Sequence[str]], hint: str, taken: Sequence[int | None] = ()
) -> int | None:
    """Return the position of the column with a usual name. `hint` says how to choose another."""
    by_rank = [[at for at in positions(table, rank) if at not in taken] for rank in ranks]
    best, *others = [found for found in by_rank if found] or [[]]
    if not best:
        return None
    chosen = _single_column(table, best, hint)
    if others:
        progress.warn(
            f"Reading the column {table.names[chosen]!r} of {table.source}, not "
            f"{table.names[others[0][0]]!r}. {hint}"
        )
    return chosen


def positions(table: Table, names: Sequence[str]) -> list[int]:
    keys = {name_key(name) for name in names}
    return [index for index, name in enumerate(table.names) if name_key(name) in keys]


def _single_column(table: Table, found: Sequence[int], hint: str) -> int:
    if len(found) > 1:
        candidates = " and ".join(f"{table.names[at]!r} (column {at + 1})" for at in found)
        raise InputError(f"{table.source} has more than one column that fits: {candidates}.", hint)
    return found[0]
