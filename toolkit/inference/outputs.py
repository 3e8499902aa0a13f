"""Writing predictions as they come: JSON, JSON Lines, CSV, TSV, Parquet or .npy."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

from toolkit.errors import InputError
from toolkit.files import check_parents, staged, strict_json
from toolkit.inference.npy import write_npy
from toolkit.inference.parquet import write_parquet
from toolkit.inference.prediction_tables import PredictionTable, Unanswered, as_table, plain
from toolkit.inference.transcripts import SUBTITLE_SUFFIXES, TEXT_SUFFIXES, lines, subtitles
from toolkit.processors.raw_outputs import summary
from toolkit.tasks import Prediction, Task

ROW_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
SUFFIXES = (*ROW_SUFFIXES, ".npy", *TEXT_SUFFIXES)

_HEADING_LENGTH = 200
_NEGATIVE = re.compile(r"-\d+(\.\d+)?([eE][-+]?\d+)?")


def check_output(path: Path, inputs: Sequence[str]) -> None:
    check_parents(path)
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise InputError(
            f"Predictions cannot be written to {path}.",
            f"Give --output a file that ends in {', '.join(SUFFIXES)}.",
        )
    if path.exists() and any(os.path.exists(n) and path.samefile(n) for n in inputs):  # noqa: PTH110  (it never raises)
        raise InputError(f"{path} is an input too.", "Give --output another name.")


def check_text_output(suffix: str, task: type[Task], count: int | None) -> None:
    """Refuse a file of text that the predictions for so many inputs cannot fill."""
    if suffix in TEXT_SUFFIXES and suffix not in task.text_suffixes:
        raise InputError(
            f"The predictions of {task.name} cannot be written to a {suffix} file.",
            f"Give --output a file that ends in {', '.join((*task.text_suffixes, *ROW_SUFFIXES))}.",
        )
    if suffix in SUBTITLE_SUFFIXES and count != 1:
        raise InputError(
            f"A {suffix} file holds the subtitles of one recording, and there are {count}.",
            "Run each by itself, or write a .jsonl file with --task-option return_timestamps=true.",
        )


def write_predictions(
    path: Path, chunks: Iterable[list[Prediction]], task: type[Task], top_k: int | None = None
) -> int:
    """Write a file, which appears only once it is whole. Return the number of rows."""
    suffix, count = path.suffix.lower(), 0

    def counted() -> Iterator[list[Prediction]]:
        nonlocal count
        for chunk in chunks:
            count += len(chunk)
            yield chunk

    tables = (as_table(chunk, task, top_k) for chunk in counted())
    with staged(path) as temporary:
        if suffix == ".parquet":
            with temporary.open("wb") as binary:
                write_parquet(binary, tables, task.output)
                _to_disk(binary)
            return count
        if suffix == ".npy":
            with temporary.open("wb") as binary:
                write_npy(binary, counted())
                _to_disk(binary)
            return count
        with temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            if suffix in (".csv", ".tsv"):
                _write_table(stream, tables, "," if suffix == ".csv" else "\t")
            elif suffix in SUBTITLE_SUFFIXES:
                rows = chain.from_iterable(counted())
                stream.writelines(subtitles((s for row in rows for s in row["segments"]), suffix))
            elif suffix == ".txt":
                stream.writelines(
                    lines(row[str(task.text_key)] for own in counted() for row in own)
                )
            else:
                _write_json(stream, chain.from_iterable(counted()), is_document=suffix == ".json")
            _to_disk(stream)
    return count


def _to_disk(stream: IO[Any]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _write_json(stream: IO[str], predictions: Iterable[Prediction], is_document: bool) -> None:
    if is_document:
        stream.write('{"schema": 1, "predictions": [\n')
    for index, prediction in enumerate(predictions):
        comma = "," if is_document and index else ""
        stream.write(f"{comma}{strict_json(plain(prediction))}\n")
    if is_document:
        stream.write("]}\n")


def _write_table(stream: IO[str], chunks: Iterable[PredictionTable], separator: str) -> None:
    writer = csv.writer(stream, delimiter=separator)
    for index, columns in enumerate(chunks):
        if not index:
            writer.writerow(map(as_cell, columns.cells))
        written = (
            map(_as_kept_cell if name in columns.kept else as_cell, _cells(columns, name))
            for name in columns.cells
        )
        writer.writerows(zip(*written, strict=True))


def _cells(columns: PredictionTable, name: str) -> list[Any]:
    cells, blank = columns.cells[name], columns.blank_rows(name)
    return [None if row in blank else cell for row, cell in enumerate(cells)] if blank else cells


def as_cell(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, str):
        # A spreadsheet would run a cell that starts like a formula.
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None or isinstance(value, int):
        return value
    return json.dumps(plain(value), ensure_ascii=False)


def _as_kept_cell(value: Any) -> Any:
    """Format a kept cell. A number keeps all its digits, and a minus sign is not escaped."""
    value = plain(value)
    is_number = isinstance(value, float) or (isinstance(value, str) and _NEGATIVE.fullmatch(value))
    return value if is_number else as_cell(value)


def as_text(prediction: Prediction, task: type[Task]) -> str:
    """Return a prediction as `run` prints it: its input, and then indented lines."""
    kept = getattr(prediction, "kept", ())
    result = {key: value for key, value in prediction.items() if key not in kept}
    texts = filter(None, (result["input"], result.get("pair")))
    heading = " | ".join(
        text if len(text) <= _HEADING_LENGTH else f"{text[:_HEADING_LENGTH]}..." for text in texts
    )
    shown = [f"{name}: {prediction[name]}" for name in kept]
    if result.get("error") is None:
        result.pop("error", None)
    is_bad = isinstance(prediction, Unanswered)
    shown += [f"Skipped: {result['error']}"] if is_bad else task.describe(result)
    shown += [f"{name}: {summary(own)}" for name, own in (result.get("outputs") or {}).items()]
    return "\n".join([heading, *(f"  {line}" for line in shown)])
