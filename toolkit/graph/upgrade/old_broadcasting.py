"""Rewriting the broadcasting of opsets before 7, which starts at a given axis, as NumPy's."""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from toolkit.graph.nodes import attribute, is_op, operand, operands
from toolkit.graph.writer import GraphWriter

NUMPY_BROADCASTING_OPSET = 7
BROADCASTING_OPERATORS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Gemm", "PRelu"),
    *("And", "Or", "Xor", "Equal", "Greater", "Less"),
)


def align_operands(model: ir.Model) -> None:
    """Give each second operand the trailing axes of size 1 that line it up with the first."""
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    writer = GraphWriter(model)
    for node in list(model.graph.all_nodes()):
        if (axis := _first_axis(node)) is None:
            continue
        whole, part = map(_rank, operands(node))
        if whole is None or part is None:
            raise RuntimeError(f"the shapes at its {node.op_type} operator are not known")
        if axes := list(range(part, whole - (axis + whole if axis < 0 else axis))):
            aligned = writer.before(node).add("Unsqueeze", operand(node, 1), axes=axes)
            node.replace_input_with(1, aligned)


def _first_axis(node: ir.Node) -> int | None:
    """Return the axis of the first operand at which the second starts, unless they end together."""
    if not is_op(node, *BROADCASTING_OPERATORS):
        return None
    if node.op_type == "PRelu":
        # A list of slopes has one for each channel.
        return 1 if _rank(operand(node, 1)) == 1 else None
    return node.attributes.get_int("axis") if attribute(node, "broadcast", 0) else None


def _rank(value: ir.Value) -> int | None:
    shape = value.shape if value.const_value is None else value.const_value.shape
    return None if shape is None else shape.rank()
