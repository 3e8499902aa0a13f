"""Upgrading a model of an old opset, with standard operators in place of the retired ones."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import NodeProto, helper, version_converter

from toolkit.graph.editing import (
    STANDARD_DOMAINS,
    NodeWriter,
    attributes_of,
    graphs_in,
    nodes_in,
    set_nodes,
    standard_opset,
)
from toolkit.graph.upgrade.old_broadcasting import (
    BROADCASTING_OPERATORS,
    NUMPY_BROADCASTING_OPSET,
    align_operands,
)

# Quantization needs this opset for a scale in each channel.
MIN_OPSET = 13

# The replacements below are written in this opset.
_REPLACEMENT_OPSET = 11
# ONNX's version converter passes over the nodes of a domain that it does not know.
_SET_ASIDE = "toolkit.retired"
_TO_THE_END = np.iinfo(np.int64).max

_Attributes = Mapping[str, Any]


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of the model in `MIN_OPSET`. ONNX's converter may raise a RuntimeError."""
    version = standard_opset(model)
    original, model = model, onnx.ModelProto()
    model.CopyFrom(original)
    if all(entry.domain not in STANDARD_DOMAINS for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", MIN_OPSET))
        return model
    if version < NUMPY_BROADCASTING_OPSET:
        align_operands(model)
    for node in nodes_in(model.graph):
        if node.domain in STANDARD_DOMAINS and _is_retired(node, version):
            node.domain = _SET_ASIDE
    model.opset_import.append(helper.make_opsetid(_SET_ASIDE, 1))
    if version < _REPLACEMENT_OPSET:
        model = version_converter.convert_version(model, _REPLACEMENT_OPSET)
    _replace_retired(model)
    return version_converter.convert_version(model, MIN_OPSET)


def _is_retired(node: NodeProto, version: int) -> bool:
    """Whether the operator is gone, or is in a form that ONNX's converter does not upgrade."""
    if node.op_type in BROADCASTING_OPERATORS:
        return version < NUMPY_BROADCASTING_OPSET
    if node.op_type == "BatchNormalization":
        return attributes_of(node).get("spatial") == 0 and len(node.output) == 1
    if node.op_type == "Resize":
        return version < _REPLACEMENT_OPSET
    return node.op_type in _REPLACEMENTS


def _replace_retired(model: onnx.ModelProto) -> None:
    writer = NodeWriter(model)
    for graph in graphs_in(model.graph):
        if all(node.domain != _SET_ASIDE for node in graph.node):
            continue
        for node in graph.node:
            if node.domain == _SET_ASIDE:
                _REPLACEMENTS[node.op_type](writer, node, attributes_of(node))
                writer.nodes[-1].output[:] = node.output
            else:
                writer.nodes.append(node)
        set_nodes(graph, writer.take())
    del model.opset_import[[entry.domain for entry in model.opset_import].index(_SET_ASIDE)]


def _floats(writer: NodeWriter, values: ArrayLike) -> str:
    return writer.constant(np.asarray(values, np.float32))


def _indices(writer: NodeWriter, values: ArrayLike) -> str:
    return writer.constant(np.asarray(values, np.int64))


def _times(writer: NodeWriter, name: str, factor: float) -> str:
    return writer.add("Mul", name, _floats(writer, factor))


def _image_scaler(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    scaled = _times(writer, node.input[0], given.get("scale", 1))
    if given.get("bias"):
        writer.add("Add", scaled, _floats(writer, np.reshape(given["bias"], (-1, 1, 1))))


def _affine(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    scaled = _times(writer, node.input[0], given.get("alpha", 1))
    writer.add("Add", scaled, _floats(writer, given.get("beta", 0)))


def _scale(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    _times(writer, node.input[0], given.get("scale", 1))


def _scaled_activation(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    """Write alpha * f(beta * x)."""
    function = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
    inner = writer.add(function, _times(writer, node.input[0], given.get("beta", 1)))
    _times(writer, inner, given.get("alpha", 1))


def _thresholded_relu(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    writer.add("ThresholdedRelu", node.input[0], alpha=given.get("alpha", 1.0))


def _crop(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    left, top, right, bottom = given.get("border", (0, 0, 0, 0))
    ends = [-bottom or _TO_THE_END, -right or _TO_THE_END]
    if size := given.get("scale"):
        ends = [top + size[0], left + size[1]]
    bounds = (_indices(writer, own) for own in ([top, left], ends, [2, 3]))
    writer.add("Slice", node.input[0], *bounds)


def _dynamic_slice(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    writer.add("Slice", *node.input)


def _normalization(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    """Before opset 9, MeanVarianceNormalization takes its axes from `across_channels`."""
    axes = given.get("axes", [0, 1, 2, 3] if given.get("across_channels") else [0, 2, 3])
    centred = writer.add("Sub", node.input[0], writer.add("ReduceMean", node.input[0], axes=axes))
    if given.get("normalize_variance", 1):
        variance = writer.add("ReduceMean", writer.add("Mul", centred, centred), axes=axes)
        deviation = writer.add("Add", writer.add("Sqrt", variance), _floats(writer, 1e-9))
        writer.add("Div", centred, deviation)


def _batch_normalization(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    """With `spatial=0`, the statistics may be for each position. MXNet writes it even if not."""
    x, scale, bias, mean, variance = node.input
    epsilon, known = given.get("epsilon", 1e-5), writer.value_of(scale)
    if known is None or known.ndim == 1:
        writer.add("BatchNormalization", *node.input, epsilon=epsilon)
        return
    deviation = writer.add("Sqrt", writer.add("Add", variance, _floats(writer, epsilon)))
    scaled = writer.add("Mul", writer.add("Sub", x, mean), writer.add("Div", scale, deviation))
    writer.add("Add", scaled, bias)


def _broadcasting(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    """`align_operands` has done what the attributes of broadcasting asked for."""
    gone = ("broadcast", "axis", "consumed_inputs")
    writer.add(node.op_type, *node.input, **{k: v for k, v in given.items() if k not in gone})


def _resize(writer: NodeWriter, node: NodeProto, given: _Attributes) -> None:
    """Upsample and the first Resize place their samples otherwise than later defaults do."""
    if len(node.input) > 1:
        scales, known = node.input[1], writer.value_of(node.input[1])
        shrinks = known is not None and known.min() < 1
    else:
        sides = [1, 1, given.get("height_scale", 1), given.get("width_scale", 1)]
        scales, shrinks = _floats(writer, given.get("scales", sides)), False
    writer.add(
        "Resize",
        node.input[0],
        _floats(writer, []),
        scales,
        mode="linear" if b"linear" in given.get("mode", b"").lower() else "nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if shrinks else "floor",
    )


_REPLACEMENTS: dict[str, Callable[[NodeWriter, NodeProto, _Attributes], None]] = {
    **dict.fromkeys(BROADCASTING_OPERATORS, _broadcasting),
    "Affine": _affine,
    "BatchNormalization": _batch_normalization,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _normalization,
    "ParametricSoftplus": _scaled_activation,
    "Resize": _resize,
    "Scale": _scale,
    "ScaledTanh": _scaled_activation,
    "ThresholdedRelu": _thresholded_relu,
    "Upsample": _resize,
}
