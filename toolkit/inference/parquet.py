"""Writing predictions as Parquet, with the column types that their task declares."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from typing import IO, Any, get_args, get_origin, get_type_hints, is_typeddict

import numpy as np
from numpy.typing import NDArray

from toolkit.data.formats.parquet import import_arrow
from toolkit.errors import InputError
from toolkit.inference.prediction_tables import PredictionTable, plain

_ROW_GROUP_BYTES = 2**23


def write_parquet(stream: IO[bytes], chunks: Iterable[PredictionTable], output_type: type) -> None:
    """Write the chunks. The types come from the task's TypedDict, as empty cells show none."""
    arrow = import_arrow()
    batches = _record_batches(arrow, chunks, get_type_hints(output_type))
    first, waiting = next(batches), []
    with arrow.parquet.ParquetWriter(stream, first.schema) as writer:
        for batch in chain([first], batches, [None]):
            waiting += [] if batch is None else [batch]
            if waiting and (batch is None or sum(own.nbytes for own in waiting) > _ROW_GROUP_BYTES):
                writer.write_table(arrow.Table.from_batches(waiting))
                waiting = []


def _record_batches(
    arrow: Any, chunks: Iterable[PredictionTable], declared: dict[str, Any]
) -> Iterator[Any]:
    types: dict[str, Any] = {}
    for columns in chunks:
        arrays = {}
        for name, cells in columns.cells.items():
            if name in columns.kept:
                arrays[name] = _kept_column(arrow, name, cells, types.get(name))
            elif name in columns.outputs:
                arrays[name] = _output_column(arrow, cells)
            else:
                annotation = declared.get(name) or declared.get(re.sub(r"_\d+$", "", name), str)
                arrays[name] = _typed_column(arrow, cells, annotation)
            if blank := columns.blank_rows(name):
                rows = [None if row in blank else row for row in range(len(cells))]
                arrays[name] = arrays[name].take(arrow.array(rows))
            types[name] = arrays[name].type
        yield arrow.record_batch(arrays)


def _kept_column(arrow: Any, name: str, cells: list[Any], earlier: Any) -> Any:
    """Convert a kept column to the type of its first chunk, or to text if that is mixed."""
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
    texts = (c if c is None or isinstance(c, str) else json.dumps(c) for c in map(plain, cells))
    return arrow.array([c and c.encode(errors="backslashreplace") for c in texts], arrow.string())


def _output_column(arrow: Any, cells: list[Any]) -> Any:
    """Convert a raw output. A tensor becomes nested lists, and a map becomes a struct."""
    if isinstance(first := cells[0], dict):
        return arrow.array(cells)
    if isinstance(first, list):
        parts = _output_column(arrow, list(chain.from_iterable(cells)))
        return arrow.ListArray.from_arrays([0, *accumulate(map(len, cells))], parts)
    kind = arrow.float32() if first.dtype == "float16" else arrow.from_numpy_dtype(first.dtype)
    for _ in range(first.ndim):
        kind = arrow.list_(kind)
    return arrow.array([own.tolist() for own in cells], kind)


def _typed_column(arrow: Any, cells: list[Any], annotation: Any) -> Any:
    if annotation is str:
        # A file's name need not be valid Unicode.
        encoded = [cell and cell.encode(errors="backslashreplace") for cell in cells]
        return arrow.array(encoded, arrow.string())
    if annotation == NDArray[np.float32]:
        kind = arrow.float32()
        for _ in range(cells[0].ndim):
            kind = arrow.list_(kind)
        return arrow.array(cells if cells[0].ndim == 1 else list(map(list, cells)), kind)
    if annotation == NDArray[Any]:
        if cells[0].dtype.kind == "U":
            return arrow.array([own.ravel().tolist() for own in cells], arrow.list_(arrow.string()))
        flat = [cell.ravel().astype(float) for cell in cells]
        return arrow.array(flat, arrow.list_(arrow.float64()))
    if get_origin(annotation) is list and is_typeddict(item := get_args(annotation)[0]):
        # `Annotated[str, "other"]` says that a record may have the field under that other key.
        fields = get_type_hints(item, include_extras=True).items()
        aliases = {name: key for name, own in fields for key in getattr(own, "__metadata__", ())}
        cells = [[{n: own.get(k) for n, k in aliases.items()} | own for own in c] for c in cells]
    return arrow.array(cells, _arrow_type(arrow, annotation))


def _arrow_type(arrow: Any, annotation: Any) -> Any:
    if get_origin(annotation) is list:
        return arrow.list_(_arrow_type(arrow, get_args(annotation)[0]))
    if is_typeddict(annotation):
        fields = get_type_hints(annotation).items()
        return arrow.struct({name: _arrow_type(arrow, own) for name, own in fields})
    return arrow.from_numpy_dtype(np.dtype(annotation))
