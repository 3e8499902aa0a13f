"""Reading a table's rows, for a model that takes columns of numbers and words."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.data.bad_rows import without_bad_rows
from toolkit.data.columns import Columns
from toolkit.data.examples import Examples, Feed, concatenate, with_labels
from toolkit.data.formats.delimited import Delimited
from toolkit.data.formats.in_memory import tables_in
from toolkit.data.numbers import is_ambiguous, to_number, with_decimal_point
from toolkit.data.sources import open_tables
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
from toolkit.errors import InputError

_MEMORY = Path("The input")
_USUAL = Columns()
_USUAL_LABELS = {name_key(name) for rank in LABEL_NAMES[:2] for name in (*rank, "y")}


def read_rows(path: Path, columns: Columns) -> Examples:
    """Read all the rows. Only a named column becomes the labels, as any other may be a feature."""
    chunks = list(_chunks(open_tables(path, columns, of_numbers=True)(), columns))
    rows = concatenate(chunks)
    if any(chunk.source != rows.source for chunk in chunks):
        rows = replace(rows, source=path, lines=tuple(range(1, len(rows) + 1)))
    return labelled_by(rows, position_of(rows, columns.label)) if columns.label else rows


def read_row_chunks(path: Path, columns: Columns) -> Iterator[Examples]:
    """Read what `read_rows` does, a chunk at a time."""
    for rows in _chunks(open_tables(path, columns, of_numbers=True)(), columns):
        yield labelled_by(rows, position_of(rows, columns.label)) if columns.label else rows


def feed_rows(source: Any, columns: Columns = _USUAL) -> Feed:
    """Stream rows from a file, a folder of parts, a DataFrame, an array, or a list of rows."""
    if isinstance(source, str | os.PathLike):
        read = open_tables(Path(source), columns, of_numbers=True)
        sizes = (len(table.lines) - len(table.faults) for table in read())
        count = read.good_rows if isinstance(read, Delimited) else sum(sizes)
        return Feed(_chunks(read(), columns), count)
    is_table = hasattr(source, "iloc") or hasattr(source, "column_names")
    if not is_table and not isinstance(source, Mapping):
        source = source.tolist() if hasattr(source, "tolist") else list(source)
    if is_table or isinstance(source, Mapping) or all(isinstance(r, Mapping) for r in source):
        tables, known = tables_in(source, CHUNK_ROWS)
        return Feed(_chunks(tables, columns), known)
    rows = (
        tuple(row) if isinstance(row, Sequence) and not isinstance(row, str) else (row,)
        for row in source
    )
    numbered = (zip(*chunk, strict=True) for chunk in in_chunks(enumerate(rows)))
    skips = columns.skip_bad_rows
    chunks = (Examples(_MEMORY, own, lines=lines, skip_bad_rows=skips) for lines, own in numbered)
    return Feed(chunks, len(source))


def _chunks(tables: Iterable[Table], columns: Columns) -> Iterator[Examples]:
    chunks = ((_to_rows(table, columns), table.faults) for table in tables)
    return without_bad_rows(chunks) if columns.skip_bad_rows else (rows for rows, _ in chunks)


def _to_rows(table: Table, columns: Columns) -> Examples:
    cells = zip(*map(table.column, range(len(table.names))), strict=True)
    return Examples(
        table.source,
        tuple(cells),
        names=table.names,
        lines=tuple(table.lines),
        kept=kept_cells(table, columns.keep),
        decimal_comma=table.decimal_comma,
        skip_bad_rows=columns.skip_bad_rows,
    )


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
    labels = ["" if cell is None else str(cell).strip() for cell in cells]
    if rows.decimal_comma:
        # A label may be a regression's target, so one that reads in two ways is refused.
        for index in (
            index for index, own in enumerate(labels) if "." in own and is_ambiguous(own)
        ):
            raise _not_a_number(rows, index, at)
        labels = list(map(with_decimal_point, labels))
    return with_labels(rest, labels, rows.lines or (), "line")


def numbers_in(rows: Examples, positions: Sequence[int]) -> NDArray[np.float64]:
    """Return the columns at `positions` as numbers, with NaN for a missing value."""
    cells = [[row[at] for at in positions] for row in rows.inputs]
    if not rows.decimal_comma:
        with suppress(ValueError, TypeError, OverflowError):
            return np.array(cells, np.float64).reshape(len(rows), len(positions))
    found = []
    for index, row in enumerate(cells):
        found.append(numbers := [to_number(cell, rows.decimal_comma) for cell in row])
        if None in numbers:
            raise _not_a_number(rows, index, positions[numbers.index(None)])
    return np.array(found, np.float64)


def _not_a_number(rows: Examples, index: int, at: int) -> InputError:
    if is_ambiguous(str(rows.inputs[index][at])):
        return InputError(
            f"{cell_of(rows, index, at)}, where the mark may stand for decimals or for thousands.",
            "Save the numbers with one mark for decimals, and none between thousands.",
        )
    return InputError(
        f"{cell_of(rows, index, at)}, which is not a number.",
        "Put a number there, with the same mark for decimals in the whole file, or leave it "
        "empty. --skip-bad-rows skips such rows.",
    )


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
