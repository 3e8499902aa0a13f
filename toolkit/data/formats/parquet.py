"""Reading Parquet files, a few rows at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from toolkit.data.byte_streams import import_reader
from toolkit.data.tables import CHUNK_ROWS, Table
from toolkit.data.text_files import NoRows, open_binary, starts_with
from toolkit.errors import InputError, first_words

SUFFIXES = (".parquet", ".pq")


def is_parquet(path: Path) -> bool:
    return starts_with(path, b"PAR1\x15") or path.suffix.lower() in SUFFIXES


def import_arrow() -> Any:
    import_reader("pyarrow.parquet", "Parquet")
    return import_reader("pyarrow", "Parquet")


def tables(path: Path) -> Iterator[Table]:
    arrow, stream, seen = import_arrow(), open_binary(path), 0
    try:
        # Without these options, pyarrow would hold a whole row group and read ahead.
        with stream, arrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(CHUNK_ROWS, use_threads=False):
                rows = range(seen + 1, seen + len(batch) + 1)
                seen += len(batch)
                if rows:
                    column = partial(_column, path, batch)
                    yield Table(path, tuple(batch.schema.names), column, rows, "row")
    except (OSError, UnicodeError, arrow.ArrowException) as error:
        raise _damaged(path, error) from error
    if not seen:
        raise NoRows(f"{path} has no rows.", "Check that it is the right file.")


def _column(path: Path, batch: Any, index: int) -> list[Any]:
    try:
        cells = batch.column(index).to_pylist()
        # Some writers store texts without saying that they are texts.
        return [cell.decode() if isinstance(cell, bytes) else cell for cell in cells]
    except UnicodeError as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is damaged, or is not Parquet: {first_words(error).rstrip('.')}.",
        "Write it again.",
    )
