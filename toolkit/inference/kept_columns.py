"""Putting the input's columns that the user asked to keep beside each prediction."""

import re
from collections.abc import Container, Mapping
from typing import Any

from toolkit.tasks.base import Prediction

# In a table, the runners-up take these columns.
_RUNNERS_UP = re.compile(r"(label|score|answer|start|end)_\d+")


class WithKeptColumns(dict[str, Any]):
    """A prediction, of whose keys `kept` are the input's own columns."""

    kept: tuple[str, ...]


def with_kept_columns(prediction: Prediction, cells: Mapping[str, Any]) -> WithKeptColumns:
    """The columns come first. One whose name the prediction uses gets the prefix `input_`."""
    taken, renamed = {*prediction}, dict[str, Any]()
    if "top" in prediction:
        taken.update(filter(_RUNNERS_UP.fullmatch, cells))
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
