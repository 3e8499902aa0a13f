"""int8 embedding tables, with a scale for each row. They make a model smaller, not faster."""

import numpy as np
import onnx_ir as ir

from toolkit.compression.quantization.marks import has_mark
from toolkit.compression.quantization.weights import Rounded
from toolkit.graph.layers import Floats
from toolkit.graph.nodes import attribute, constant, float_shape, is_op, operand
from toolkit.graph.writer import GraphWriter, clean_up

_MIN_VALUES, _MIN_WIDTH = 1 << 14, 16
# The rounding error as a share of the signal: 35 dB in the table, and 20 dB in every column.
_MAX_ERROR, _MAX_COLUMN_ERROR = 10**-3.5, 10**-2
# One table can be most of a model, so it is rounded in blocks and never copied whole.
_BLOCK_VALUES = 1 << 18


def is_table_lookup(node: ir.Node) -> bool:
    """Whether the node reads rows of a large table that nothing reads in another way."""
    if not is_op(node, "Gather"):
        return False
    table = operand(node, 0)
    shape = float_shape(table) or ()
    if len(shape) != 2 or shape[0] * shape[1] < _MIN_VALUES or shape[1] < _MIN_WIDTH:
        return False
    return not table.is_graph_output() and all(
        is_op(own, "Gather") and attribute(own, "axis", 0) == 0 and not has_mark(own, "float")
        for own in table.consumers()
    )


def quantize_tables(model: ir.Model) -> int:
    """Quantize the embedding tables that can bear it, and return their number."""
    writer, count = GraphWriter(model), 0
    for table in dict.fromkeys(operand(node, 0) for node in model.graph if is_table_lookup(node)):
        if (rounded := _round_table(constant(table))) is None:
            continue
        integers = writer.initializer(f"{table.name}.int", rounded[0])
        scales = writer.initializer(f"{table.name}.scale", rounded[1])
        for node in filter(lambda own: own.graph is model.graph, table.consumers()):
            ids, result = operand(node, 1), node.outputs[0]
            rows = writer.before(node).add("Gather", integers, ids, name=f"{result.name}.int8")
            rows = writer.add("Cast", rows, name=f"{result.name}.float", to=ir.DataType.FLOAT)
            factors = writer.add("Gather", scales, ids, name=f"{result.name}.scale")
            writer.replace(result, writer.add("Mul", rows, factors))
        count += 1
    clean_up(model)
    return count


def _round_table(table: Floats) -> Rounded | None:
    """Return the table's integers and scales, or None if rounding would spoil it."""
    peaks = np.maximum(table.max(axis=1), -table.min(axis=1))[:, None]
    if not np.isfinite(peaks).all():
        return None
    scales = np.maximum(peaks / np.float32(127), np.float32(1e-30))
    integers = np.empty(table.shape, np.int8)
    noise, signal = np.zeros((2, table.shape[1]))
    step = max(_BLOCK_VALUES // table.shape[1], 1)
    for rows in (slice(start, start + step) for start in range(0, len(table), step)):
        integers[rows] = np.rint(table[rows] / scales[rows])
        errors = table[rows] - integers[rows] * scales[rows]
        noise += np.einsum("ij,ij->j", errors, errors)
        signal += np.einsum("ij,ij->j", table[rows], table[rows])
    if noise.sum() > _MAX_ERROR * signal.sum() or (noise > _MAX_COLUMN_ERROR * signal).any():
        return None
    return integers, scales
