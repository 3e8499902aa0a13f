"""Putting the input's columns that the user asked to keep beside each prediction."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from toolkit.data import Examples
from toolkit.data.unused_names import listed
from toolkit.errors import InputError
from toolkit.tasks import Prediction

# In a table, the second-best and later answers take these columns.
_RANKED_COLUMN = re.compile(r"(label|score|answer|start|end)_\d+")


class WithKeptColumns(dict[str, Any]):
    """A prediction together with columns of its input, whose keys are in `kept`."""

    kept: tuple[str, ...]


def column_names(given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """Return the names in a list, or in a text that has commas between them."""
    if given is None:
        return None
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else list(given)
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(
            f"--keep-columns cannot be {given!r}.", "Give names such as id,url, or `all`."
        )
    return tuple(names) or None


def check_kept_columns(
    chunks: Iterable[Examples], keep: Sequence[str] | None
) -> Iterator[Examples]:
    """Yield the chunks, and raise an InputError unless all rows have the same columns to keep."""
    first = None
    for chunk in chunks:
        if keep and chunk.kept is None:
            raise InputError(
                f"{chunk.source} has no columns to keep.",
                "Leave out --keep-columns, or give the inputs in a table with a header.",
            )
        for cells in chunk.kept or ():
            first = cells.keys() if first is None else first
            if odd := first ^ cells.keys():
                raise InputError(
                    f"Only some of the rows have the column {listed(sorted(odd))}.",
                    "Give --keep-columns the names of columns that every input has.",
                )
        yield chunk


def with_kept_columns(prediction: Prediction, cells: Mapping[str, Any]) -> WithKeptColumns:
    """Put the cells before the prediction. A name that both have gets the prefix `input_`."""
    taken, renamed = {*prediction}, dict[str, Any]()
    if "top" in prediction:
        taken.update(filter(_RANKED_COLUMN.fullmatch, cells))
    for name, cell in cells.items():
        own = unused_name(name, {*taken, *cells, *renamed}, "input_") if name in taken else name
        renamed[own] = cell
    row = WithKeptColumns(renamed | prediction)
    row.kept = tuple(renamed)
    return row


def unused_name(name: str, taken: Container[str], prefix: str) -> str:
    while name in taken:
        name = prefix + name
    return name
