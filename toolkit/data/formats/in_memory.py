"""Reading lists, iterators, DataFrames and Arrow tables, without importing pandas or pyarrow."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from toolkit.data.tables import CHUNK_ROWS, Table, table_of
from toolkit.errors import InputError

_SOURCE = Path("The input")
_FORMS = "Give texts, pairs of texts or dicts, in a list or an iterator; a DataFrame; or a file."


def tables_in(source: Any, first_chunk: int) -> tuple[Iterator[Table], int | None]:
    """Return `source` in chunks, and its number of rows if that is known.

    An iterator's chunks start at `first_chunk` rows and double in size.
    """
    if hasattr(source, "iloc"):
        frame = source if hasattr(source, "columns") else source.to_frame("text")
        return _slice_columns(frame.columns, len(frame), partial(_frame_column, frame)), len(frame)
    if hasattr(source, "column_names") and hasattr(source, "slice"):
        column = partial(_arrow_column, source)
        return _slice_columns(source.column_names, len(source), column), len(source)
    if isinstance(source, Mapping):
        return _from_dict_of_lists(source)
    if not isinstance(source, Iterable) or isinstance(source, bytes | set | os.PathLike):
        raise InputError(f"A {type(source).__name__} cannot be read as texts.", _FORMS)
    if isinstance(source, Sized):
        return _chunk_items(iter(source), CHUNK_ROWS), len(source)
    return _chunk_items(iter(source), first_chunk), None


def _frame_column(frame: Any, rows: slice, index: int) -> list[Any]:
    cells = frame.iloc[rows, index]
    return list(
        (cells.astype(object).where(cells.notna(), None) if cells.hasnans else cells).tolist()
    )


def _arrow_column(table: Any, rows: slice, index: int) -> list[Any]:
    return list(table.column(index)[rows].to_pylist())


def _from_dict_of_lists(source: Mapping[Any, Any]) -> tuple[Iterator[Table], int]:
    columns = [list(c) for c in source.values() if isinstance(c, Sized) and not isinstance(c, str)]  # type: ignore[call-overload]
    if len(columns) < len(source) or len(set(map(len, columns))) != 1:
        raise InputError("A dict of columns needs lists, all of one length.", _FORMS)
    count = len(columns[0])
    return _slice_columns(source, count, lambda rows, index: columns[index][rows]), count


def _slice_columns(names: Iterable[Any], count: int, column: Any) -> Iterator[Table]:
    for start in range(0, count, CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        yield Table(
            _SOURCE, tuple(map(str, names)), partial(column, rows), range(count)[rows], "row"
        )


def _chunk_items(items: Iterator[Any], size: int) -> Iterator[Table]:
    seen = 0
    names: list[Any] = []
    while chunk := list(islice(items, size)):
        rows = range(seen, seen + len(chunk))
        seen, size = rows.stop, min(2 * size, CHUNK_ROWS)
        if not any(isinstance(item, Mapping | tuple | list) for item in chunk) and not names[1:]:
            names = names or ["text"]
            yield Table(_SOURCE, tuple(names), (chunk,).__getitem__, rows, "row")
            continue
        records = list(map(_as_record, chunk, rows))
        names = names or list(dict.fromkeys(chain.from_iterable(records)))
        if "text_pair" not in names and any("text_pair" in record for record in records):
            raise InputError(f"{_SOURCE} mixes pairs with single texts.", "Give them apart.")
        yield table_of(_SOURCE, names, records, rows, "row")


def _as_record(item: Any, row: int) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    if not isinstance(item, Sequence) or isinstance(item, str):
        return {"text": item}
    if len(item) != 2:
        raise InputError(f"{_SOURCE}, row {row}, has {len(item)} parts, not a pair's two.", _FORMS)
    return {"text": item[0], "text_pair": item[1]}
