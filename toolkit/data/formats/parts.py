"""Reading a folder of Parquet, JSON Lines or CSV files as the parts of one table."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

from toolkit import progress
from toolkit.data.byte_streams import format_suffix
from toolkit.data.tables import Reader, Table
from toolkit.data.text_files import NoRows, unreadable
from toolkit.data.unused_names import listed
from toolkit.errors import InputError

MAX_FILES = 100_000

# The first group that a folder has files of decides, as the later ones may be its metadata.
_PART_SUFFIXES = ((".parquet", ".pq", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".json",))
_FORM = "Name a file, or a folder of Parquet, JSON Lines or CSV parts."


def reader(folder: Path, open_part: Callable[[Path], Reader]) -> Reader:
    """Read the parts in the order of their names, and match their columns by name."""
    parts = []
    for path in _list_parts(folder):
        # A job that writes parts may leave some of them empty.
        with suppress(NoRows):
            read = open_part(path)
            parts.append((read, next(iter(read())).names, _partition(path.relative_to(folder))))
    if not parts:
        raise InputError(f"The parts in {folder} have no rows.", "Check how they were written.")
    each = [(*names, *partition) for _, names, partition in parts]
    names = tuple(dict.fromkeys(name for own in each for name in own))
    if rare := [name for name in names if not all(name in own for own in each)]:
        progress.warn(f"Only some of the parts in {folder} have the column {listed(rare)}.")

    def tables() -> Iterator[Table]:
        for read, _, partition in parts:
            for table in read():
                yield replace(table, names=names, column=partial(_column, table, names, partition))

    return tables


def _column(
    table: Table, names: Sequence[str], partition: Mapping[str, str | None], index: int
) -> Sequence[Any]:
    if (name := names[index]) in table.names:
        return table.column(table.names.index(name))
    return [partition.get(name)] * len(table.lines)


def _partition(path: Path) -> dict[str, str | None]:
    """Return the columns that Spark and pyarrow write into folders' names, as in `year=2024`."""
    pairs = (name.split("=", 1) for name in path.parent.parts if "=" in name)
    return {
        key: None if own == "__HIVE_DEFAULT_PARTITION__" else unquote(own) for key, own in pairs
    }


def _list_parts(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise unreadable(error.filename, error) from error

    files: list[Path] = []
    for visited, (parent, folders, names) in enumerate(os.walk(folder, onerror=refuse)):
        # Writers mark their own files, such as _SUCCESS, with a leading point or underscore.
        folders[:] = [name for name in folders if name[0] not in "._"]
        # A link to a folder is not followed, so it is listed among the files that are not read.
        names += [name for name in folders if Path(parent, name).is_symlink()]
        files += [Path(parent, name) for name in names if name[0] not in "._"]
        if visited + len(files) > MAX_FILES:
            raise InputError(f"{folder} is a folder of more than {MAX_FILES:,} files.", _FORM)
    files.sort(key=_natural_order)
    for suffixes in _PART_SUFFIXES:
        if parts := [path for path in files if format_suffix(path) in suffixes]:
            if others := [path.name for path in files if format_suffix(path) not in suffixes]:
                progress.warn(f"These files of {folder} are not read: {listed(others)}.")
            return parts
    raise InputError(f"{folder} is a folder with no parts of a table in it.", _FORM)


def _natural_order(path: Path) -> str:
    """Put part-2 before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
