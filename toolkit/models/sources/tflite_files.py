"""Telling whether a .tflite file is quantized, without LiteRT."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolkit.errors import InputError

# Where a table of the file's schema keeps each of these fields.
_MODEL_SUBGRAPHS, _SUBGRAPH_TENSORS, _TENSOR_QUANTIZATION, _QUANTIZATION_SCALES = 8, 4, 12, 8


def is_quantized(path: Path) -> bool:
    """Whether any tensor has a scale, as those of int8 weights and activations do."""
    from flatbuffers.table import Table

    data = path.read_bytes()
    try:
        if data[4:8] == b"TFL3":
            model = Table(data, Table(data, 0).Indirect(0))
            graphs = _tables(model, _MODEL_SUBGRAPHS)
            return any(_has_scale(own) for g in graphs for own in _tables(g, _SUBGRAPH_TENSORS))
    except (struct.error, TypeError):
        pass
    raise InputError(
        f"{path} is damaged or cut short, or is not a .tflite model.",
        "Convert or download it again.",
    )


def _tables(table: Any, field: int) -> Iterator[Any]:
    if offset := table.Offset(field):
        for index in range(table.VectorLen(offset)):
            yield type(table)(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index))


def _has_scale(tensor: Any) -> bool:
    if not (offset := tensor.Offset(_TENSOR_QUANTIZATION)):
        return False
    quantization = type(tensor)(tensor.Bytes, tensor.Indirect(tensor.Pos + offset))
    scales = quantization.Offset(_QUANTIZATION_SCALES)
    return bool(scales and quantization.VectorLen(scales))
