"""What a graph says about the values that its inputs should hold."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit.graph.nodes import attribute, name_of, operands

# The attributes in which an operator lists the texts that it knows.
_TEXT_LISTS = ("cats_strings", "keys_strings", "pool_strings", "classes_strings")


def expected_values(model: ir.Model) -> dict[str, NDArray[Any]]:
    """For each input where the graph shows them, return values that the model expects there.

    These are the rows of the smallest table that it indexes, the texts that it is looked up among,
    or the constant that a scalar setting is compared with.
    """
    found: dict[str, NDArray[Any]] = {}
    for value in model.graph.inputs:
        tables = [own.shape.numpy() for own in _constants_beside(value, "Gather", 1)]
        compared = _constants_beside(value, "Equal", 2)
        if value.dtype == ir.DataType.STRING:
            if texts := _known_texts(value):
                found[name_of(value)] = np.array(texts)
        elif row_counts := [shape[0] for shape in tables if shape]:
            found[name_of(value)] = np.arange(min(row_counts))
        elif compared and all(size == 1 for size in value.shape or ()):
            found[name_of(value)] = compared[0].numpy().ravel()
    return found


def _constants_beside(value: ir.Value, op_type: str, inputs: int) -> list[ir.TensorProtocol]:
    """Return the constants among the first `inputs` inputs of the value's consumers of one type."""
    nodes = (node for node in value.consumers() if node.op_type == op_type)
    others = (other for node in nodes for other in operands(node)[:inputs])
    return [own for own in map(ir.convenience.get_const_tensor, others) if own is not None]


def _known_texts(value: ir.Value) -> list[str]:
    """Return the texts of the nearest operator after `value` that lists any."""
    waiting = list(value.consumers())
    for node in waiting:
        for name in _TEXT_LISTS:
            if texts := attribute(node, name, ()):
                return list(texts)
        waiting += [own for own in node.successors() if own not in waiting]
    return []
