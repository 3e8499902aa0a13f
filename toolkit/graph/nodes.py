"""Small questions that passes ask about onnx-ir's nodes and values."""

from collections.abc import Container, Iterable
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray


def is_op(node: ir.Node | None, *op_types: str) -> TypeGuard[ir.Node]:
    """Whether the node is one of these standard operators."""
    return node is not None and node.op_type in op_types and not node.domain


def attribute(node: ir.Node, name: str, default: Any) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def name_of(value: ir.Value) -> str:
    return value.name or ""


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the node's operator requires."""
    if (value := optional_operand(node, index)) is None:
        raise ValueError(f"a {node.op_type} node has no input {index}")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node, start: int = 0) -> list[ir.Value]:
    """Return the node's inputs from `start` on, without the optional ones that are left out."""
    return [value for value in node.inputs[start:] if value is not None]


def values_read(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and all that its loop or branch bodies read."""
    values = operands(node)
    for own in node.attributes.values():
        if own.type == ir.AttributeType.GRAPH:
            values += [value for inner in own.as_graph() for value in values_read(inner)]
    return values


def only_consumer(value: ir.Value) -> ir.Node | None:
    """Return the node that reads a value, if it is read just once and is not an output."""
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def nodes_between(graph: ir.Graph, given: Container[str], wanted: Iterable[str]) -> list[ir.Node]:
    """Return the nodes that compute the tensors named `wanted` from those `given`, in order."""
    missing, found = {name for name in wanted if name not in given}, []
    for node in reversed(graph):
        if any(value.name in missing for value in node.outputs):
            found.append(node)
            missing.update(name for name in map(name_of, values_read(node)) if name not in given)
    return found[::-1]


def constant(value: ir.Value) -> NDArray[Any]:
    """Return an initializer's array. Clones of the model share it, so it must not be changed."""
    assert value.const_value is not None
    return value.const_value.numpy()


def set_constant(value: ir.Value, array: ArrayLike) -> None:
    value.const_value = ir.Tensor(np.asarray(array, order="C"))


def float_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """Return the shape of a float32 initializer, or None for any other value."""
    tensor = value.const_value if value else None
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    return tuple(tensor.shape.numpy())


def float_weights(node: ir.Node) -> tuple[int, ...] | None:
    """Return the shape of a standard node's second input, if that is a float32 initializer."""
    return None if node.domain else float_shape(optional_operand(node, 1))
