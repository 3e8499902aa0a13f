"""Reading texts and their labels, from a file of any format or from memory."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from toolkit.data.bad_rows import without_bad_rows
from toolkit.data.columns import ChosenColumns, Columns, LabelNames, choose_columns
from toolkit.data.examples import Examples, Feed, concatenate
from toolkit.data.formats.in_memory import tables_in
from toolkit.data.sources import open_tables
from toolkit.data.tables import CHUNK_ROWS, LABEL_NAMES, Table

_USUAL = Columns()


def read_texts(
    path: Path, columns: Columns = _USUAL, label_names: LabelNames = LABEL_NAMES
) -> Examples:
    """Read all the texts in a file or a folder of parts into memory."""
    return replace(concatenate(read_text_chunks(path, columns, label_names)), source=path)


def read_text_chunks(path: Path, columns: Columns, label_names: LabelNames) -> Iterator[Examples]:
    return examples_in(open_tables(path, columns)(), columns, label_names)


def feed_texts(
    source: object, columns: Columns, label_names: LabelNames = (), first_chunk: int = CHUNK_ROWS
) -> Feed:
    """Stream texts in chunks. A file is first checked to its end, so that faults show early."""
    if not isinstance(source, str | os.PathLike):
        tables, count = tables_in(source, first_chunk)
        return Feed(examples_in(tables, columns, label_names), count)
    read = open_tables(Path(source), columns)
    first = next(tables := iter(read()))
    choice = choose_columns(first, columns, label_names)
    total = sum(map(len, _chosen(chain([first], tables), choice, columns)))
    return Feed(_chosen(read(), choice, columns, reports=False), total)


def examples_in(
    tables: Iterable[Table], columns: Columns, label_names: LabelNames
) -> Iterator[Examples]:
    """Yield the examples in each table, from the columns that were chosen for the first."""
    tables = iter(tables)
    for first in islice(tables, 1):
        choice = choose_columns(first, columns, label_names)
        yield from _chosen(chain([first], tables), choice, columns)


def _chosen(
    tables: Iterable[Table], choice: ChosenColumns, columns: Columns, reports: bool = True
) -> Iterator[Examples]:
    if not columns.skip_bad_rows:
        return map(choice.examples_in, tables)
    marked = (table.with_text_faults(choice.text, choice.pair) for table in tables)
    chunks = ((choice.examples_in(table), table.faults) for table in marked)
    return without_bad_rows(chunks, reports=reports)
