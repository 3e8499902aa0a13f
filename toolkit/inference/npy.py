"""Writing embeddings as one NumPy array, a chunk at a time."""

from collections.abc import Iterable
from typing import IO

import numpy as np

from toolkit.errors import InputError
from toolkit.tasks import Prediction


def write_npy(stream: IO[bytes], chunks: Iterable[list[Prediction]]) -> None:
    """Write a float32 row for each input. A skipped input's row is NaN."""
    count = width = 0
    for chunk in chunks:
        if not width:
            first = next(row for row in chunk if row.get("error") is None)
            if "embedding" not in first or "pair" in first or hasattr(first, "kept"):
                raise InputError(
                    "A .npy file holds one embedding for each input, and nothing else.",
                    "Write these predictions to a .parquet or .jsonl file.",
                )
            _write_header(stream, count, width := len(first["embedding"]))
        rows = [[np.nan] * width if row["embedding"] is None else row["embedding"] for row in chunk]
        stream.write(np.array(rows, "<f4").tobytes())
        count += len(chunk)
    # NumPy pads the header, so that the number of rows can grow without moving the values.
    stream.seek(0)
    _write_header(stream, count, width)


def _write_header(stream: IO[bytes], count: int, width: int) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
    np.lib.format.write_array_header_1_0(stream, header)
