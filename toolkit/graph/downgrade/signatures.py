"""Giving a node the inputs and the attributes that its operator had in an older opset."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.defs import OpSchema

from toolkit.graph.nodes import attribute, operand, optional_operand
from toolkit.graph.writer import GraphWriter

# The values that an attribute gained, and the opset in which it did.
_NEWER_VALUES = {
    ("Pad", "wrap"): 19,
    ("Resize", "half_pixel_symmetric"): 19,
    **{(name, how): 18 for name in ("ScatterElements", "ScatterND") for how in ("max", "min")},
}
# These concern only types that the older opset lacks, and the types are checked separately.
_ABOUT_NEWER_TYPES = ("saturate", "round_mode")
_GRID_SAMPLE_MODES = {"linear": "bilinear", "cubic": "bicubic"}


class TooNew(Exception):
    """A node has no form in the older opset. The message names the operator and what it uses."""


def adapt(writer: GraphWriter, node: ir.Node, now: OpSchema, old: OpSchema) -> None:
    """Rewrite a node of the schema `now` for the schema `old`, or raise TooNew."""
    _check_types(node, old)
    if rewrite := _REWRITES.get("Reduce" if node.op_type.startswith("Reduce") else node.op_type):
        rewrite(writer.before(node), node, old)
    for name, own in list(node.attributes.items()):
        if name not in old.attributes:
            if not _changes_nothing(own, now):
                raise TooNew(f"{node.op_type} with {name}")
            del node.attributes[name]
        elif own.type == ir.AttributeType.STRING:
            since = _NEWER_VALUES.get((node.op_type, own.value), 0)
            if since > old.since_version:
                raise TooNew(f"{node.op_type} with {name}={own.value}")
    for index in range(old.max_input, len(node.inputs)):
        if node.inputs[index] is not None:
            raise TooNew(f"{node.op_type} with {now.inputs[index].name}")
    node.resize_inputs(min(len(node.inputs), old.max_input))


def _check_types(node: ir.Node, old: OpSchema) -> None:
    constraints = {own.type_param_str: own.allowed_type_strs for own in old.type_constraints}
    for values, parameters in ((node.inputs, old.inputs), (node.outputs, old.outputs)):
        for value, parameter in zip(values, parameters, strict=False):
            if value is None or value.type is None or not value.dtype:
                continue
            kind, outer = f"tensor({value.dtype.name.lower()})", value.type
            if isinstance(outer, ir.SequenceType):
                kind = f"seq({kind})"
            allowed = constraints.get(parameter.type_str, [parameter.type_str])
            if not isinstance(outer, ir.OptionalType) and kind not in allowed:
                words = "a sequence" if kind.startswith("seq") else value.dtype.name.lower()
                raise TooNew(f"{node.op_type} on {words}")


def _changes_nothing(own: ir.Attr, schema: OpSchema) -> bool:
    """Whether an attribute has the value at which the operator does what it did without it."""
    if own.name == "dilations":
        return set(own.value) <= {1}
    default = schema.attributes[own.name].default_value
    is_default = bool(default.name) and ir.serde.deserialize_attribute(default).value == own.value
    return is_default or own.name in _ABOUT_NEWER_TYPES


def _constant(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def _move_to_attribute(node: ir.Node, index: int, name: str) -> None:
    if value := optional_operand(node, index):
        if (array := _constant(value)) is None:
            raise TooNew(f"{node.op_type} with computed {name}")
        node.replace_input_with(index, None)
        if array.size:
            node.attributes.add(ir.convenience.convert_attribute(name, array.tolist()))


def _reduce(writer: GraphWriter, node: ir.Node, old: OpSchema) -> None:
    if "axes" in old.attributes:
        _move_to_attribute(node, 1, "axes")
        if "axes" in node.attributes:
            node.attributes.pop("noop_with_empty_axes", None)


def _dft(writer: GraphWriter, node: ir.Node, old: OpSchema) -> None:
    if "axis" in old.attributes:
        node.attributes.add(ir.AttrInt64("axis", -2))
        _move_to_attribute(node, 2, "axis")


def _grid_sample(writer: GraphWriter, node: ir.Node, old: OpSchema) -> None:
    if old.since_version < 20:
        mode = attribute(node, "mode", "linear")
        node.attributes.add(ir.AttrString("mode", _GRID_SAMPLE_MODES.get(mode, mode)))
        if len(operand(node, 0).shape or "NCHW") != 4:
            raise TooNew("GridSample on other than images")


def _quantize(writer: GraphWriter, node: ir.Node, old: OpSchema) -> None:
    # The zero point's type says the same.
    if "output_dtype" not in old.attributes and optional_operand(node, 2):
        node.attributes.pop("output_dtype", None)


def _reshape(writer: GraphWriter, node: ir.Node, old: OpSchema) -> None:
    # PyTorch sets `allowzero` on every Reshape, but it matters only for empty tensors.
    shape = _constant(operand(node, 1))
    if "allowzero" not in old.attributes and (shape is None or shape.all()):
        node.attributes.pop("allowzero", None)


def _roi_align(writer: GraphWriter, node: ir.Node, old: OpSchema) -> None:
    # The older operator does not do what the newer one does by default.
    name = "coordinate_transformation_mode"
    if name not in old.attributes:
        if attribute(node, name, "half_pixel") == "half_pixel":
            raise TooNew(f"RoiAlign with {name}=half_pixel")
        del node.attributes[name]


def _shape(writer: GraphWriter, node: ir.Node, old: OpSchema) -> None:
    start, end = attribute(node, "start", 0), attribute(node, "end", np.iinfo(np.int64).max)
    if "start" not in old.attributes and node.attributes:
        node.attributes.clear()
        part = writer.after(node).add("Slice", node.outputs[0], [start], [end])
        writer.replace(node.outputs[0], part)
        node.outputs[0].shape = None


def _split(writer: GraphWriter, node: ir.Node, old: OpSchema) -> None:
    """Give the sizes of the parts, as the older operator cannot make the last one smaller."""
    if "num_outputs" in old.attributes or not node.attributes.pop("num_outputs", None):
        return
    count, shape = len(node.outputs), writer.add("Shape", operand(node, 0))
    length = writer.add("Gather", shape, [attribute(node, "axis", 0)])
    size = writer.add("Div", writer.add("Add", length, [count - 1]), [count])
    rest = writer.add("Sub", length, writer.add("Mul", size, [count - 1]))
    node.resize_inputs(2)
    node.replace_input_with(1, writer.add("Concat", *[size] * (count - 1), rest, axis=0))


_REWRITES = {
    "DFT": _dft,
    "GridSample": _grid_sample,
    "QuantizeLinear": _quantize,
    "Reduce": _reduce,
    "Reshape": _reshape,
    "RoiAlign": _roi_align,
    "Shape": _shape,
    "Split": _split,
}
