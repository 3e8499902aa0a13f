"""Activation functions that give the same result for every input under some value.

A tensor that only such a function reads needs none of its 256 levels below that value. In a YOLO
model, those values are often most of the range.
"""

import math

import onnx_ir as ir

from toolkit.graph.nodes import attribute, constant, only_consumer, optional_operand

# Under -6, SiLU and Mish are within 0.015 of zero.
_SILU = -6.0
_FLOORS = {"HardSwish": -3.0, "Mish": _SILU, "Gelu": -4.0}


def saturation_floor(value: ir.Value) -> float:
    """Return the number under which a tensor's consumers tell no values apart, or -inf."""
    consumers = sorted((use.node for use in value.uses()), key=lambda node: node.op_type == "Mul")
    if value.is_graph_output() or len(consumers) not in (1, 2):
        return -math.inf
    if len(consumers) == 1:
        return _FLOORS.get(consumers[0].op_type, -math.inf)
    # Exporters write these functions as the input times a gate.
    first, product = consumers
    gate = _chain(first, product) if product.op_type == "Mul" else []
    match [node.op_type for node in gate]:
        case ["Sigmoid"] | ["Softplus", "Tanh"]:
            return _SILU
        case ["HardSigmoid"] if (slope := attribute(first, "alpha", 0.2)) > 0:
            return float(-attribute(first, "beta", 0.5) / slope)
        case ["Add", "Clip"] | ["Add", "Clip", "Div" | "Mul"] if _scalar_operand(gate[1]) == 0:
            is_plain = all(_scalar_operand(node) is not None for node in gate)
            return -(_scalar_operand(first) or 0) if is_plain else -math.inf
    return -math.inf


def _chain(first: ir.Node, last: ir.Node) -> list[ir.Node]:
    """Return the few nodes from `first` until `last`, if nothing else reads their results."""
    nodes = [first]
    while len(nodes) <= 3 and (consumer := only_consumer(nodes[-1].outputs[0])):
        if consumer is last:
            return nodes
        nodes.append(consumer)
    return []


def _scalar_operand(node: ir.Node) -> float | None:
    """Return the node's second input, if that is one constant number."""
    value = optional_operand(node, 1)
    is_scalar = value and value.is_initializer() and constant(value).size == 1
    return float(constant(value).item()) if value and is_scalar else None
