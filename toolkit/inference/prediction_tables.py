"""Turning predictions into plain values, and into the columns of a table."""

import base64
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date, time
from typing import Any

from toolkit.inference.kept_columns import WithKeptColumns, unused_name
from toolkit.tasks import Prediction, Task


def plain(value: Any) -> Any:
    """Turn arrays into lists, and dates and other types that JSON lacks into texts."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Unanswered(WithKeptColumns):
    """What stands in a bad row's place. It has a prediction's keys, with None for each answer."""

    def __init__(self, row: WithKeptColumns) -> None:
        super().__init__(row)
        self.kept = row.kept


@dataclass(frozen=True)
class PredictionTable:
    """A chunk of predictions, column by column."""

    cells: dict[str, list[Any]]
    # The columns that hold the user's own values, and those that hold a model's raw outputs.
    kept: Collection[str]
    outputs: Collection[str]
    # The bad rows. In the columns that hold answers, they have another row's as a placeholder.
    unanswered: Collection[int] = ()

    def blank_rows(self, name: str) -> Collection[int]:
        """Return the rows that are to be written empty in this column."""
        return () if name in self.kept or name in ("input", "error") else self.unanswered


def as_table(chunk: list[Prediction], task: type[Task], top_k: int | None) -> PredictionTable:
    """Put lower-ranked answers in label_2, score_2 and so on, and each raw output in a column."""
    first = next(row for row in chunk if not isinstance(row, Unanswered))
    kept = first.kept if isinstance(first, WithKeptColumns) else ()
    if unanswered := {at for at, row in enumerate(chunk) if isinstance(row, Unanswered)}:
        own = (*kept, "input", "error")
        chunk = [
            first | {key: row[key] for key in own} if at in unanswered else row
            for at, row in enumerate(chunk)
        ]
    is_ranked = "top" in first and "top" not in kept
    ranked = [key for key in first["top"][0] if key != "index"] if is_ranked else []
    simple = [k for k in first if k in kept or k not in (*ranked, "top", "index", "outputs")]
    columns = {key: [row[key] for row in chunk] for key in simple}
    if is_ranked:
        columns |= _ranks(chunk, ranked, top_k or 1 if task.has_ragged_top else len(first["top"]))
    outputs = []
    for name in first.get("outputs", ()) if "outputs" not in kept else ():
        outputs.append(column := unused_name(name, columns, "output_"))
        columns[column] = [row["outputs"][name] for row in chunk]
    if "error" in columns and "error" not in kept:
        columns["error"] = columns.pop("error")
    return PredictionTable(columns, kept, outputs, unanswered)


def _ranks(chunk: list[Prediction], keys: Sequence[str], count: int) -> dict[str, list[Any]]:
    columns = {}
    for rank in range(count):
        entries: list[Prediction] = [
            row["top"][rank] if rank < len(row["top"]) else {} for row in chunk
        ]
        for key in keys:
            columns[f"{key}_{rank + 1}" if rank else key] = [entry.get(key) for entry in entries]
    return columns
