"""Activations that give the same result for every input under some value.

A tensor that only such an activation reads needs none of its 256 levels below that value. In a
YOLO model, those values are often most of the range.
"""

import math

from onnx import NodeProto

from toolkit.graph.index import Graph, attribute

# Under -6, SiLU and Mish are within 0.015 of zero.
_SILU = -6.0
_FLOORS = {"HardSwish": -3.0, "Mish": _SILU, "Gelu": -4.0}


def floor_of(graph: Graph, name: str) -> float:
    """The value under which the tensor's readers tell no values apart, or minus infinity."""
    readers = sorted(graph.consumers[name], key=lambda node: node.op_type == "Mul")
    if name in graph.outputs or len(readers) not in (1, 2):
        return -math.inf
    if len(readers) == 1:
        return _FLOORS.get(readers[0].op_type, -math.inf)
    # Exporters write these activations as the input times a gate.
    first, product = readers
    gate = _chain(graph, first, product)
    if product.op_type != "Mul" or not gate:
        return -math.inf
    match [node.op_type for node in gate]:
        case ["Sigmoid"] | ["Softplus", "Tanh"]:
            return _SILU
        case ["HardSigmoid"] if (slope := attribute(first, "alpha", 0.2)) > 0:
            return float(-attribute(first, "beta", 0.5) / slope)
        case ["Add", "Clip"] | ["Add", "Clip", "Div" | "Mul"] if _scalar(graph, gate[1]) == 0:
            is_plain = all(_scalar(graph, node) is not None for node in gate)
            return -(_scalar(graph, first) or 0) if is_plain else -math.inf
    return -math.inf


def _chain(graph: Graph, first: NodeProto, last: NodeProto) -> list[NodeProto]:
    """The nodes from `first` until `last`, if nothing else reads their results."""
    nodes = [first]
    while len(nodes) <= 3:
        if not (reader := graph.only_reader(nodes[-1].output[0])):
            break
        if reader is last:
            return nodes
        nodes.append(reader)
    return []


def _scalar(graph: Graph, node: NodeProto) -> float | None:
    """The node's second input, if that is one constant number."""
    if len(node.input) < 2 or not graph.is_constant(node.input[1]):
        return None
    value = graph.constant(node.input[1])
    return float(value.item()) if value.size == 1 else None
