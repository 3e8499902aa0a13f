"""Rewriting the broadcasting of opsets before 7, which starts at a given axis, as NumPy's."""

import onnx
from onnx import NodeProto

from toolkit.graph.editing import (
    STANDARD_DOMAINS,
    NodeWriter,
    attributes_of,
    graphs_in,
    set_nodes,
)

NUMPY_BROADCASTING_OPSET = 7
BROADCASTING_OPERATORS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Gemm", "PRelu"),
    *("And", "Or", "Xor", "Equal", "Greater", "Less"),
)


def align_operands(model: onnx.ModelProto) -> None:
    """Give each second operand the trailing axes of size 1 that line it up with the first."""
    ranks, writer = _ranks(model), NodeWriter(model)
    for graph in graphs_in(model.graph):
        for node in graph.node:
            if (axis := _first_axis(node, ranks)) is not None:
                if not ranks.keys() >= set(node.input):
                    raise RuntimeError(f"the shapes at its {node.op_type} operator are not known")
                whole, part = (ranks[name] for name in node.input)
                if axes := list(range(part, whole - (axis + whole if axis < 0 else axis))):
                    node.input[1] = writer.add("Unsqueeze", node.input[1], axes=axes)
            writer.nodes.append(node)
        set_nodes(graph, writer.take())


def _first_axis(node: NodeProto, ranks: dict[str, int]) -> int | None:
    """Return the axis of the first operand at which the second starts, unless they end together."""
    if node.domain not in STANDARD_DOMAINS or node.op_type not in BROADCASTING_OPERATORS:
        return None
    if node.op_type == "PRelu":
        # A list of slopes has one for each channel.
        return 1 if ranks.get(node.input[1]) == 1 else None
    given = attributes_of(node)
    return given.get("axis") if given.get("broadcast") else None


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    ranks: dict[str, int] = {}
    for graph in graphs_in(onnx.shape_inference.infer_shapes(model).graph):
        ranks |= {tensor.name: len(tensor.dims) for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.type.tensor_type.HasField("shape"):
                ranks[value.name] = len(value.type.tensor_type.shape.dim)
    return ranks
