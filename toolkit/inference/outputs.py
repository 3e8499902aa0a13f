"""Writing predictions as they come: JSON, JSON Lines, CSV, TSV or Parquet."""

import base64
import csv
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, time
from itertools import accumulate, chain
from pathlib import Path
from typing import IO, Any

from toolkit.data.formats.parquet import import_arrow
from toolkit.errors import InputError
from toolkit.files import check_parents, staged, strict_json
from toolkit.inference.kept_columns import WithKeptColumns, unused_name
from toolkit.tasks.base import Prediction

SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")

_Chunks = Iterable[list[Prediction]]
_ROW_GROUP_BYTES = 2**23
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


def write_predictions(path: Path, chunks: _Chunks, top_k: int | None = None) -> int:
    """The file appears only when it is whole. Returns the number of rows."""
    suffix, count = path.suffix.lower(), 0

    def counted() -> Iterator[list[Prediction]]:
        nonlocal count
        for chunk in chunks:
            count += len(chunk)
            yield chunk

    with staged(path) as spare:
        if suffix == ".parquet":
            with spare.open("wb") as binary:
                _write_parquet(binary, _flat(counted(), top_k))
                _to_disk(binary)
            return count
        with spare.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            if suffix in (".csv", ".tsv"):
                _write_table(stream, _flat(counted(), top_k), "," if suffix == ".csv" else "\t")
            else:
                _write_json(stream, chain.from_iterable(counted()), is_document=suffix == ".json")
            _to_disk(stream)
    return count


def _to_disk(stream: IO[Any]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def plain(prediction: Prediction) -> Prediction:
    """With lists for arrays, and texts for the dates and such that JSON has no type for."""
    return {key: _plain(value) for key, value in prediction.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return plain(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _write_json(stream: IO[str], predictions: Iterable[Prediction], is_document: bool) -> None:
    stream.write('{"schema": 1, "predictions": [\n' * is_document)
    for index, prediction in enumerate(predictions):
        stream.write("," * (is_document and index > 0) + strict_json(plain(prediction)) + "\n")
    stream.write("]}\n" * is_document)


@dataclass(frozen=True)
class _Columns:
    """A chunk of predictions as a table."""

    cells: dict[str, list[Any]]
    # The columns that hold the user's own values, and those that hold a model's raw outputs.
    kept: Collection[str]
    outputs: Collection[str]


def _flat(chunks: _Chunks, top_k: int | None) -> Iterator[_Columns]:
    """The runners-up are in label_2, score_2 and so on. Each raw output has a column."""
    for chunk in chunks:
        first = chunk[0]
        kept = first.kept if isinstance(first, WithKeptColumns) else ()
        is_ranked = "top" in first and "top" not in kept
        ranked = [key for key in first["top"][0] if key != "index"] if is_ranked else []
        own = [k for k in first if k in kept or k not in (*ranked, "top", "index", "outputs")]
        columns = {key: [row[key] for row in chunk] for key in own}
        if is_ranked:
            # A short context may have fewer answers than were asked for.
            count = top_k or 1 if "answer" in ranked else len(first["top"])
            columns |= _ranks(chunk, ranked, count)
        outputs = []
        for name in first.get("outputs", ()) if "outputs" not in kept else ():
            outputs.append(column := unused_name(name, columns, "output_"))
            columns[column] = [row["outputs"][name] for row in chunk]
        yield _Columns(columns, kept, outputs)


def _ranks(chunk: list[Prediction], keys: Sequence[str], count: int) -> dict[str, list[Any]]:
    columns = {}
    for rank in range(count):
        entries: list[Prediction] = [
            row["top"][rank] if rank < len(row["top"]) else {} for row in chunk
        ]
        for key in keys:
            columns[f"{key}_{rank + 1}" if rank else key] = [entry.get(key) for entry in entries]
    return columns


def _write_table(stream: IO[str], chunks: Iterable[_Columns], separator: str) -> None:
    writer = csv.writer(stream, delimiter=separator)
    for index, columns in enumerate(chunks):
        if not index:
            writer.writerow(map(as_cell, columns.cells))
        written = (
            map(_as_kept_cell if name in columns.kept else as_cell, cells)
            for name, cells in columns.cells.items()
        )
        writer.writerows(zip(*written, strict=True))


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
    return json.dumps(_plain(value), ensure_ascii=False)


def _as_kept_cell(value: Any) -> Any:
    """A number keeps all its digits, and a negative one that was read as text is no formula."""
    value = _plain(value)
    is_number = isinstance(value, float) or (isinstance(value, str) and _NEGATIVE.fullmatch(value))
    return value if is_number else as_cell(value)


def _write_parquet(stream: IO[bytes], chunks: Iterable[_Columns]) -> None:
    arrow = import_arrow()
    batches = _record_batches(arrow, chunks)
    first, waiting = next(batches), []
    with arrow.parquet.ParquetWriter(stream, first.schema) as writer:
        for batch in chain([first], batches, [None]):
            waiting += [] if batch is None else [batch]
            if waiting and (batch is None or sum(own.nbytes for own in waiting) > _ROW_GROUP_BYTES):
                writer.write_table(arrow.Table.from_batches(waiting))
                waiting = []


def _record_batches(arrow: Any, chunks: Iterable[_Columns]) -> Iterator[Any]:
    types: dict[str, Any] = {}
    for columns in chunks:
        arrays = {}
        for name, cells in columns.cells.items():
            if name in columns.kept:
                arrays[name] = _kept_column(arrow, name, cells, types.get(name))
            elif name in columns.outputs:
                arrays[name] = _output_column(arrow, cells)
            else:
                arrays[name] = _column(arrow, name, cells)
            types[name] = arrays[name].type
        yield arrow.record_batch(arrays)


def _kept_column(arrow: Any, name: str, cells: list[Any], earlier: Any) -> Any:
    """The first chunk decides the type. Where it is empty or mixed, the column holds texts."""
    if earlier != arrow.string():
        try:
            found = arrow.array(cells)
            if earlier is not None:
                return found.cast(earlier)
            if found.type not in (arrow.null(), arrow.string()):
                return found
        except (arrow.ArrowException, OverflowError, UnicodeError):
            if earlier is not None:
                raise InputError(
                    f"The column {name!r} starts with {earlier} values and later holds others, "
                    "which Parquet cannot mix.",
                    "Give it one type, or write a .jsonl or .csv file.",
                ) from None
    texts = (c if c is None or isinstance(c, str) else json.dumps(c) for c in map(_plain, cells))
    return arrow.array([c and c.encode(errors="backslashreplace") for c in texts], arrow.string())


def _output_column(arrow: Any, cells: list[Any]) -> Any:
    """A tensor becomes nested lists of its own type, and a map becomes a struct."""
    if isinstance(first := cells[0], dict):
        return arrow.array(cells)
    if isinstance(first, list):
        parts = _output_column(arrow, list(chain.from_iterable(cells)))
        return arrow.ListArray.from_arrays([0, *accumulate(map(len, cells))], parts)
    kind = arrow.float32() if first.dtype == "float16" else arrow.from_numpy_dtype(first.dtype)
    for _ in range(first.ndim):
        kind = arrow.list_(kind)
    return arrow.array([own.tolist() for own in cells], kind)


def _column(arrow: Any, name: str, cells: list[Any]) -> Any:
    """The types are fixed, as one chunk's empty cells would say nothing of the next one's."""
    text, whole, real, many = arrow.string(), arrow.int64(), arrow.float64(), arrow.list_
    simple = {"score": real, "value": real, "similarity": real, "start": whole, "end": whole}
    entity = arrow.struct(
        {"entity": text, "word": text, "start": whole, "end": whole, "score": real}
    )
    kind = name.removeprefix("pair_").partition("_")[0]
    if kind == "entities":
        rows = [[{"entity": own.get("entity_group"), **own} for own in row] for row in cells]
        return arrow.array(rows, many(entity))
    if kind in ("embedding", "states"):
        vector = many(arrow.float32())
        return (
            arrow.array(cells, vector)
            if kind == "embedding"
            else arrow.array(list(map(list, cells)), many(vector))
        )
    if kind == "values" and cells[0].dtype.kind == "U":
        return arrow.array([own.ravel().tolist() for own in cells], many(text))
    if kind == "values":
        return arrow.array([own.ravel().astype(float) for own in cells], many(real))
    if kind in simple:
        return arrow.array(cells, simple[kind])
    # A file's name need not be valid Unicode.
    return arrow.array([c and c.encode(errors="backslashreplace") for c in cells], text)
