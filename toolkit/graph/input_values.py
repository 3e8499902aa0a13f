"""What a graph says about the values that its inputs should hold."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, numpy_helper

from toolkit.graph.editing import constants_in, nodes_in

# The attributes in which an operator lists the texts that it knows.
_TEXT_LISTS = ("cats_strings", "keys_strings", "pool_strings", "classes_strings")


def expected_values(model: onnx.ModelProto) -> dict[str, NDArray[Any]]:
    """For each input where the graph shows them, return values that the model expects there.

    These are the rows of the smallest table that it indexes, the texts that it is looked up among,
    or the constant that a scalar setting is compared with.
    """
    graph, readers = model.graph, defaultdict[str, list[NodeProto]](list)
    constants = constants_in(graph)
    for node in nodes_in(graph):
        for name in node.input:
            readers[name].append(node)
    found: dict[str, NDArray[Any]] = {}
    for value in graph.input:
        name, tensor = value.name, value.type.tensor_type
        others = [
            (node.op_type, own == node.input[0], constants[own])
            for node in readers[name]
            for own in node.input
            if own in constants
        ]
        tables = [t.dims[0] for op, is_first, t in others if op == "Gather" and is_first and t.dims]
        compared = [own for op, _, own in others if op == "Equal"]
        if tensor.elem_type == TensorProto.STRING:
            if texts := _known_texts(name, readers):
                found[name] = np.array(texts)
        elif tables:
            found[name] = np.arange(min(tables))
        elif compared and all(size.dim_value == 1 for size in tensor.shape.dim):
            found[name] = numpy_helper.to_array(compared[0]).ravel()
    return found


def _known_texts(name: str, readers: dict[str, list[NodeProto]]) -> list[str]:
    """Return the texts of the nearest operator after `name` that lists any."""
    waiting, seen = [name], {name}
    while waiting:
        for node in readers[waiting.pop(0)]:
            for item in node.attribute:
                if item.name in _TEXT_LISTS and item.strings:
                    return [text.decode(errors="replace") for text in item.strings]
            waiting += [own for own in node.output if own not in seen]
            seen.update(node.output)
    return []
