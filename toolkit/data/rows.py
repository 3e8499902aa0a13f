"""Reading a table's rows, for a model that takes columns of numbers and words."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.data.columns import Columns
from toolkit.data.examples import Examples, Feed, with_labels
from toolkit.data.formats.in_memory import tables_in
from toolkit.data.tables import (
    CHUNK_ROWS,
    LABEL_NAMES,
    Table,
    in_chunks,
    kept_cells,
    name_key,
    named_column,
)
from toolkit.data.text_files import excerpt
from toolkit.data.texts import open_tables
from toolkit.errors import InputError

_MEMORY = Path("The input")
_MISSING = ("", "na", "n/a", "nan", "null", "none", "?")
_BOOLEANS = {"true": 1.0, "false": 0.0}
_USUAL_LABELS = {name_key(name) for rank in LABEL_NAMES[:2] for name in (*rank, "y")}


def read_rows(path: Path, columns: Columns) -> Examples:
    """Read all the rows. Only a named column becomes the labels, as any other may be a feature."""
    first, *_ = chunks = list(_chunks(open_tables(path, columns)()))
    rows = replace(
        first,
        inputs=tuple(row for chunk in chunks for row in chunk.inputs),
        lines=tuple(line for chunk in chunks for line in chunk.lines or ()),
    )
    return labelled_by(rows, position_of(rows, columns.label)) if columns.label else rows


def feed_rows(source: Any, keep: tuple[str, ...] | None = None) -> Feed:
    """Stream rows from a file, a DataFrame, an array, or a list of lists or dicts.

    The names of the columns to `keep` help to find a file's header.
    """
    if isinstance(source, str | os.PathLike):
        read = open_tables(Path(source), Columns(keep=keep))
        return Feed(_chunks(read()), sum(map(len, _chunks(read()))))
    is_table = hasattr(source, "iloc") or hasattr(source, "column_names")
    if not is_table and not isinstance(source, Mapping):
        source = source.tolist() if hasattr(source, "tolist") else list(source)
    if is_table or isinstance(source, Mapping) or all(isinstance(r, Mapping) for r in source):
        tables, count = tables_in(source, CHUNK_ROWS)
        return Feed(map(_to_rows, tables), count)
    rows = (
        tuple(row) if isinstance(row, Sequence) and not isinstance(row, str) else (row,)
        for row in source
    )
    numbered = (zip(*chunk, strict=True) for chunk in in_chunks(enumerate(rows)))
    return Feed((Examples(_MEMORY, own, lines=lines) for lines, own in numbered), len(source))


def _chunks(tables: Iterable[Table]) -> Iterator[Examples]:
    for index, table in enumerate(tables):
        rows = _to_rows(table)
        counted = tuple(map(str, range(len(table.names))))
        # With no header, the first line is a row too, and the columns go by their positions.
        if table.names != counted and all(_number(name) is not None for name in table.names):
            rows = replace(rows, names=counted)
            if not index:
                lines = (table.lines[0] - 1, *table.lines)
                rows = replace(rows, inputs=(table.names, *rows.inputs), lines=lines)
        yield rows


def _to_rows(table: Table) -> Examples:
    cells = zip(*map(table.column, range(len(table.names))), strict=True)
    return Examples(table.source, tuple(cells), names=table.names, lines=tuple(table.lines))


def with_kept_cells(rows: Examples, keep: Sequence[str] | None) -> Examples:
    table = Table(rows.source, rows.names or (), lambda at: [row[at] for row in rows.inputs], ())
    return replace(rows, kept=kept_cells(table, keep))


def position_of(rows: Examples, name: str, option: str = "--label-column") -> int:
    return named_column(Table(rows.source, rows.names or (), lambda _: (), ()), name, option)


def columns_called(rows: Examples, names: Sequence[str]) -> dict[str, int]:
    """Return the position of each of `names` that exists, ignoring case if that is unambiguous."""
    exact = {own: at for at, own in reversed(list(enumerate(rows.names or ())))}
    found = {name: exact[name] for name in names if name in exact}
    missing = [name for name in names if name not in exact]
    wanted = Counter(name.casefold() for name in missing)
    unmatched: dict[str, list[int]] = {}
    for own, at in exact.items() if missing else ():
        if own not in found:
            unmatched.setdefault(own.strip().casefold(), []).append(at)
    for name in missing:
        if len(places := unmatched.get(name.casefold(), [])) == wanted[name.casefold()] == 1:
            found[name] = places[0]
    return found


def usual_label(rows: Examples, features: Sequence[str]) -> int | None:
    """Return the position of a column that has a usual name for labels and is not a feature."""
    names = enumerate(rows.names or ())
    taken = set(columns_called(rows, features).values())
    return next((at for at, n in names if name_key(n) in _USUAL_LABELS and at not in taken), None)


def labelled_by(rows: Examples, at: int) -> Examples:
    """Take the column `at` out of the rows, and make it their labels."""
    names, cells = rows.names or (), [row[at] for row in rows.inputs]
    rest = replace(
        rows,
        inputs=tuple((*row[:at], *row[at + 1 :]) for row in rows.inputs),
        names=(*names[:at], *names[at + 1 :]),
    )
    return with_labels(
        rest, ["" if c is None else str(c).strip() for c in cells], rows.lines or (), "line"
    )


def numbers_in(rows: Examples, positions: Sequence[int]) -> NDArray[np.float64]:
    """Return the columns at `positions` as numbers, with NaN for a missing value."""
    cells = [[row[at] for at in positions] for row in rows.inputs]
    try:
        return np.array(cells, np.float64).reshape(len(rows), len(positions))
    except (ValueError, TypeError, OverflowError):
        found = [list(map(_number, row)) for row in cells]
    for index, row in enumerate(found):
        if None in row:
            at = positions[row.index(None)]
            raise InputError(
                f"{cell_of(rows, index, at)}, which is not a number.",
                "Put a number there, with a point for decimals, or leave it empty.",
            )
    return np.array(found, np.float64)


def texts_in(rows: Examples, positions: Sequence[int]) -> NDArray[np.str_]:
    """Return the columns at `positions` as texts, with an empty text for a missing value."""
    cells = ([row[at] for at in positions] for row in rows.inputs)
    return np.array([["" if c is None or c != c else str(c) for c in row] for row in cells], str)


def place_of(rows: Examples, index: int) -> str:
    """Name the source and the line of a row, for a message."""
    unit = "row" if rows.source == _MEMORY else "line"
    return f"{rows.source}, {unit} {rows.lines[index] if rows.lines else index}"


def cell_of(rows: Examples, index: int, at: int) -> str:
    """Name the place and the content of a cell, for a message."""
    cell, column = str(rows.inputs[index][at]), rows.names[at] if rows.names else at
    return f"{place_of(rows, index)}, has {excerpt(cell)} in the column {column!r}"


def _number(cell: Any) -> float | None:
    word = "" if cell is None else str(cell).strip().casefold()
    try:
        return math.nan if word in _MISSING else float(_BOOLEANS.get(word, word))
    except ValueError:
        return None
