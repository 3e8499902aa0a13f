"""Upgrading a model of an old opset, with standard operators in place of the retired ones."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from toolkit.graph.detached import convert_opset
from toolkit.graph.nodes import attribute, is_op, operand, operands, optional_operand
from toolkit.graph.properties import opset
from toolkit.graph.upgrade.functions import inline_functions
from toolkit.graph.upgrade.old_broadcasting import (
    BROADCASTING_OPERATORS,
    NUMPY_BROADCASTING_OPSET,
    align_operands,
)
from toolkit.graph.writer import GraphWriter

# Quantization needs this opset for a scale in each channel.
MIN_OPSET = 13

# The replacements below are written in this opset.
_REPLACEMENT_OPSET = 11
# ONNX's version converter passes over the nodes of a domain that it does not know.
_SET_ASIDE = "toolkit.retired"
_TO_THE_END = np.iinfo(np.int64).max


def upgraded(source: ir.Model) -> ir.Model:
    """Return a copy of the model in `MIN_OPSET`. ONNX's converter may raise a RuntimeError."""
    model, version = source.clone(), opset(source)
    # The converter would leave a model's own functions in their old opset.
    inline_functions(model)
    if "" not in model.opset_imports:
        model.opset_imports[""] = MIN_OPSET
        return model
    if version < NUMPY_BROADCASTING_OPSET:
        align_operands(model)
    for node in model.graph.all_nodes():
        if _is_retired(node, version):
            node.domain = _SET_ASIDE
    model.opset_imports[_SET_ASIDE] = 1
    if version < _REPLACEMENT_OPSET:
        model = convert_opset(model, _REPLACEMENT_OPSET)
    writer = GraphWriter(model)
    for node in list(model.graph.all_nodes()):
        if node.domain == _SET_ASIDE and node.graph is not None:
            writer.replace(node.outputs[0], _REPLACEMENTS[node.op_type](writer.before(node), node))
            node.graph.remove(node, safe=True)
    del model.opset_imports[_SET_ASIDE]
    return convert_opset(model, MIN_OPSET)


def _is_retired(node: ir.Node, version: int) -> bool:
    """Whether the operator is gone, or is in a form that ONNX's converter does not upgrade."""
    if is_op(node, *BROADCASTING_OPERATORS):
        return version < NUMPY_BROADCASTING_OPSET
    if is_op(node, "BatchNormalization"):
        return attribute(node, "spatial", 1) == 0 and len(node.outputs) == 1
    if is_op(node, "Resize"):
        return version < _REPLACEMENT_OPSET
    return is_op(node, *_REPLACEMENTS)


def _floats(writer: GraphWriter, values: ArrayLike) -> ir.Value:
    return writer.constant_node(np.asarray(values, np.float32))


def _scaled(writer: GraphWriter, node: ir.Node, factor: str = "scale") -> ir.Value:
    """Multiply the node's input by its attribute named `factor`."""
    return writer.add("Mul", operand(node, 0), _floats(writer, attribute(node, factor, 1)))


def _image_scaler(writer: GraphWriter, node: ir.Node) -> ir.Value:
    scaled = _scaled(writer, node)
    if bias := attribute(node, "bias", ()):
        return writer.add("Add", scaled, _floats(writer, np.reshape(bias, (-1, 1, 1))))
    return scaled


def _affine(writer: GraphWriter, node: ir.Node) -> ir.Value:
    scaled = _scaled(writer, node, "alpha")
    return writer.add("Add", scaled, _floats(writer, attribute(node, "beta", 0)))


def _scaled_activation(writer: GraphWriter, node: ir.Node) -> ir.Value:
    """Write alpha * f(beta * x)."""
    function = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
    inner = writer.add(function, _scaled(writer, node, "beta"))
    return writer.add("Mul", inner, _floats(writer, attribute(node, "alpha", 1)))


def _crop(writer: GraphWriter, node: ir.Node) -> ir.Value:
    left, top, right, bottom = attribute(node, "border", (0, 0, 0, 0))
    ends = [-bottom or _TO_THE_END, -right or _TO_THE_END]
    if size := attribute(node, "scale", ()):
        ends = [top + size[0], left + size[1]]
    bounds = map(writer.constant_node, ([top, left], ends, [2, 3]))
    return writer.add("Slice", operand(node, 0), *bounds)


def _normalization(writer: GraphWriter, node: ir.Node) -> ir.Value:
    """Before opset 9, MeanVarianceNormalization takes its axes from `across_channels`."""
    usual = [0, 1, 2, 3] if attribute(node, "across_channels", 0) else [0, 2, 3]
    x, axes = operand(node, 0), attribute(node, "axes", usual)
    centred = writer.add("Sub", x, writer.add("ReduceMean", x, axes=axes))
    if not attribute(node, "normalize_variance", 1):
        return centred
    variance = writer.add("ReduceMean", writer.add("Mul", centred, centred), axes=axes)
    deviation = writer.add("Add", writer.add("Sqrt", variance), _floats(writer, 1e-9))
    return writer.add("Div", centred, deviation)


def _batch_normalization(writer: GraphWriter, node: ir.Node) -> ir.Value:
    """With `spatial=0`, the statistics may be for each position. MXNet writes it even if not."""
    x, scale, bias, mean, variance = operands(node)
    epsilon, known = attribute(node, "epsilon", 1e-5), ir.convenience.get_const_tensor(scale)
    if known is None or known.shape.rank() == 1:
        return writer.add("BatchNormalization", *node.inputs, epsilon=epsilon)
    deviation = writer.add("Sqrt", writer.add("Add", variance, _floats(writer, epsilon)))
    scaled = writer.add("Mul", writer.add("Sub", x, mean), writer.add("Div", scale, deviation))
    return writer.add("Add", scaled, bias)


def _without_legacy_attributes(writer: GraphWriter, node: ir.Node) -> ir.Value:
    """Copy the node. `align_operands` has done what the attributes of broadcasting asked for."""
    legacy = ("broadcast", "axis", "consumed_inputs")
    kept = {name: own.value for name, own in node.attributes.items() if name not in legacy}
    return writer.add(node.op_type, *node.inputs, **kept)


def _resize(writer: GraphWriter, node: ir.Node) -> ir.Value:
    """Upsample and the first Resize place their samples otherwise than later defaults do."""
    if scales := optional_operand(node, 1):
        known = ir.convenience.get_const_tensor(scales)
        shrinks = known is not None and known.numpy().min() < 1
    else:
        sides = [1, 1, attribute(node, "height_scale", 1), attribute(node, "width_scale", 1)]
        scales, shrinks = _floats(writer, attribute(node, "scales", sides)), False
    return writer.add(
        "Resize",
        operand(node, 0),
        _floats(writer, []),
        scales,
        mode="linear" if "linear" in attribute(node, "mode", "").lower() else "nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if shrinks else "floor",
    )


_REPLACEMENTS: dict[str, Callable[[GraphWriter, ir.Node], ir.Value]] = {
    **dict.fromkeys(BROADCASTING_OPERATORS, _without_legacy_attributes),
    "Affine": _affine,
    "BatchNormalization": _batch_normalization,
    "Crop": _crop,
    "DynamicSlice": lambda writer, node: writer.add("Slice", *node.inputs),
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _normalization,
    "ParametricSoftplus": _scaled_activation,
    "Resize": _resize,
    "Scale": _scaled,
    "ScaledTanh": _scaled_activation,
    "ThresholdedRelu": _without_legacy_attributes,
    "Upsample": _resize,
}
