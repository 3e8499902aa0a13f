"""Reading JSON Lines, and tables that were saved as one JSON document."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from toolkit.data.columns import Columns
from toolkit.data.formats.json_layouts import RECORDS, records_in
from toolkit.data.tables import Fault, Reader, Table, in_chunks, position_names, table_of
from toolkit.data.text_files import NoRows, TextFile, excerpt, numbered_lines
from toolkit.errors import InputError

SUFFIXES = (".json", ".jsonl", ".ndjson")

# Making a decoder takes as long as parsing a short line.
_DECODER = json.JSONDecoder(strict=False)

_MakeObject = Callable[[list[tuple[str, Any]]], Any]


def is_json(file: TextFile) -> bool:
    if file.suffix in (".csv", ".tsv", *SUFFIXES):
        return file.suffix in SUFFIXES
    return next(numbered_lines(file.lines()))[1].startswith('{"')


def reader(file: TextFile, columns: Columns) -> Reader:
    path, skips = file.path, columns.skip_bad_rows
    if _is_json_lines(file):
        names = _keys_in(_line_records(file, skips))
        return lambda: _tables(path, _line_records(file, skips), names, "line", skips)
    records = records_in(path, parse_json(path, file.text()), columns)
    if not records:
        raise NoRows(f"{path} has no examples.", RECORDS)
    if all(isinstance(row, list) for row in records):
        records = _named_by_position(path, records)
    numbered = list(enumerate(records, 1))
    return partial(_tables, path, numbered, _keys_in(numbered), "record", skips)


def _named_by_position(path: Path, rows: list[list[Any]]) -> list[Any]:
    names = position_names(len(rows[0]))
    return [
        dict(zip(names, row, strict=True))
        if len(row) == len(names) > 0
        else InputError(
            f"{path}, record {number}, has {len(row)} values, and the first has {len(names)}.",
            "Give every row a value for each column.",
        )
        for number, row in enumerate(rows, 1)
    ]


def _is_json_lines(file: TextFile) -> bool:
    """Tell JSON Lines from one document. In the first, more follows a whole object on line 1."""
    if file.suffix in SUFFIXES[1:]:
        return not next(numbered_lines(file.lines()))[1].startswith("[")
    with suppress(InputError, ValueError, RecursionError):
        (_, first), _ = islice(numbered_lines(file.lines()), 2)
        return isinstance(json.loads(first), dict)
    return False


def parse_json(
    path: Path, text: str, line: int | None = None, make_object: _MakeObject | None = None
) -> Any:
    """Parse the whole of `path`, or the one `line` of it, and name the place of any fault."""
    try:
        if make_object is None:
            return _DECODER.decode(text)
        return json.loads(text, strict=False, object_pairs_hook=make_object)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise InputError(
            f"{path}, line {line or getattr(error, 'lineno', 1)}, is not valid JSON "
            f"({getattr(error, 'msg', cause)})" + (f": {excerpt(text)}." if line else "."),
            "Put one whole example on each line." if line else "Correct it, or save it again.",
        ) from None


def _line_records(file: TextFile, skip_bad_rows: bool) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and its value, or the error of a line that is to be skipped."""
    for number, line in numbered_lines(file.lines()):
        try:
            yield number, parse_json(file.path, line, number)
        except InputError as error:
            if not skip_bad_rows:
                raise
            yield number, error


def _as_row(record: Any) -> Any:
    return {"text": record} if isinstance(record, str) else record


def _keys_in(records: Iterable[tuple[int, Any]]) -> list[str]:
    """Return the keys of all the records, so that a late key is a column from the first row on."""
    rows = (_as_row(record) for _, record in records)
    return list({key: None for row in rows if isinstance(row, dict) for key in row})


def _tables(
    path: Path, records: Iterable[tuple[int, Any]], names: list[str], unit: str, skip_bad_rows: bool
) -> Iterator[Table]:
    for chunk in in_chunks(records):
        rows, faults = [_as_row(record) for _, record in chunk], {}
        for at, row in enumerate(rows):
            if not isinstance(row, dict):
                place = f"{path}, {unit} {chunk[at][0]}"
                wrong_type = InputError(f"{place}, is not an object.", RECORDS)
                error = row if isinstance(row, InputError) else wrong_type
                if not skip_bad_rows or not names:
                    raise error
                rows[at], faults[at] = {}, Fault(place, error.message)
        table = table_of(path, names, rows, [number for number, _ in chunk], unit)
        yield replace(table, faults=faults, has_header=table.names != position_names(len(names)))
