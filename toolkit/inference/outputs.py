"""Writing predictions as they come: JSON, JSON Lines, CSV, TSV or Parquet."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

from toolkit.data.parquet import import_arrow
from toolkit.errors import InputError
from toolkit.files import check_parents, staged, strict_json
from toolkit.tasks.base import Prediction

SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")

_Chunks = Iterable[list[Prediction]]
_ROW_GROUP_BYTES = 2**23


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
    """With lists for arrays."""
    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in prediction.items()}


def _write_json(stream: IO[str], predictions: Iterable[Prediction], is_document: bool) -> None:
    stream.write('{"schema": 1, "predictions": [\n' * is_document)
    for index, prediction in enumerate(predictions):
        stream.write("," * (is_document and index > 0) + strict_json(plain(prediction)) + "\n")
    stream.write("]}\n" * is_document)


def _flat(chunks: _Chunks, top_k: int | None) -> Iterator[dict[str, list[Any]]]:
    """As columns. The runners-up are in label_2, score_2 and so on."""
    for chunk in chunks:
        first = chunk[0]
        ranked = [key for key in first["top"][0] if key != "index"] if "top" in first else []
        own = [key for key in first if key not in (*ranked, "top", "index")]
        columns = {key: [row[key] for row in chunk] for key in own}
        # A short context may have fewer answers than were asked for.
        ranks = top_k or 1 if "answer" in first else len(first.get("top", ()))
        for rank in range(ranks):
            entries: list[Prediction] = [
                row["top"][rank] if rank < len(row["top"]) else {} for row in chunk
            ]
            for key in ranked:
                columns[key + f"_{rank + 1}" * bool(rank)] = [entry.get(key) for entry in entries]
        yield columns


def _write_table(stream: IO[str], chunks: Iterable[dict[str, list[Any]]], separator: str) -> None:
    writer = csv.writer(stream, delimiter=separator)
    for index, columns in enumerate(chunks):
        if not index:
            writer.writerow(columns)
        writer.writerows(zip(*(map(as_cell, cells) for cells in columns.values()), strict=True))


def as_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run a cell that starts like a formula.
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None or isinstance(value, int):
        return value
    return json.dumps(value if isinstance(value, list) else value.tolist(), ensure_ascii=False)


def _write_parquet(stream: IO[bytes], chunks: Iterable[dict[str, list[Any]]]) -> None:
    arrow = import_arrow()
    batches = (
        arrow.record_batch({name: _column(arrow, name, cells) for name, cells in columns.items()})
        for columns in chunks
    )
    first, waiting = next(batches), []
    with arrow.parquet.ParquetWriter(stream, first.schema) as writer:
        for batch in chain([first], batches, [None]):
            waiting += [] if batch is None else [batch]
            if waiting and (batch is None or sum(own.nbytes for own in waiting) > _ROW_GROUP_BYTES):
                writer.write_table(arrow.Table.from_batches(waiting))
                waiting = []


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
    if kind == "values":
        return arrow.array([own.ravel().astype(float) for own in cells], many(real))
    if kind in simple:
        return arrow.array(cells, simple[kind])
    # A file's name need not be valid Unicode.
    return arrow.array([c and c.encode(errors="backslashreplace") for c in cells], text)
