"""int8 embedding tables, with a scale for each row. They make a model smaller, not faster."""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto

from toolkit.graph.index import Graph, attribute, is_op
from toolkit.graph.marks import has_mark

_MIN_VALUES, _MIN_WIDTH = 1 << 14, 16
# The rounding error as a share of the signal: 35 dB in the table, and 20 dB in every column.
_MAX_ERROR, _MAX_COLUMN_ERROR = 10**-3.5, 10**-2


def is_table_lookup(graph: Graph, node: NodeProto) -> bool:
    """Whether it reads rows of a large table that nothing else reads in another way."""
    name = node.input[0] if is_op(node, "Gather") else ""
    if not graph.is_constant(name) or name in graph.outputs:
        return False
    table = graph.tensor(name)
    if table.data_type != onnx.TensorProto.FLOAT or len(table.dims) != 2:
        return False
    rows, width = table.dims
    return bool(rows * width >= _MIN_VALUES and width >= _MIN_WIDTH) and all(
        is_op(own, "Gather") and attribute(own, "axis", 0) == 0 and not has_mark(own, "float")
        for own in graph.consumers[name]
    )


def quantize_tables(model: onnx.ModelProto) -> int:
    """Rewrite `model` in place. Returns how many tables are now int8."""
    graph = Graph(model)
    stored: dict[str, tuple[str, str] | None] = {}
    for node in graph.nodes:
        if not is_table_lookup(graph, node):
            graph.keep(node)
            continue
        (name, ids), result = node.input, node.output[0]
        if name not in stored:
            stored[name] = _stored(graph, name)
        if (constants := stored[name]) is None:
            graph.keep(node)
            continue
        rows = graph.emit("Gather", [constants[0], ids], graph.fresh(f"{result}.int8"))
        rows = graph.emit("Cast", [rows], graph.fresh(f"{result}.float"), to=1)
        scales = graph.emit("Gather", [constants[1], ids], graph.fresh(f"{result}.scale"))
        graph.emit("Mul", [rows, scales], result)
    count = sum(map(bool, stored.values()))
    if count:
        graph.finish()
    return count


def _stored(graph: Graph, name: str) -> tuple[str, str] | None:
    """The names of the table's integers and scales, or None if rounding would spoil it."""
    table: NDArray[np.float32] = graph.constant(name)
    peaks = np.maximum(table.max(axis=1), -table.min(axis=1))[:, None]
    if not np.isfinite(peaks).all():
        return None
    scales = np.maximum(peaks / np.float32(127), np.float32(1e-30))
    integers = np.rint(table / scales).astype(np.int8)
    errors = table - integers * scales
    noise, signal = (np.einsum("ij,ij->j", own, own) for own in (errors, table))
    if noise.sum() > _MAX_ERROR * signal.sum() or (noise > _MAX_COLUMN_ERROR * signal).any():
        return None
    return graph.add_constant(f"{name}.int", integers), graph.add_constant(f"{name}.scale", scales)
