"""Passing a model of any size through protobuf, with its large weights left behind as arrays."""

import copy
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from toolkit.errors import InputError
from toolkit.graph.nodes import name_of, values_read
from toolkit.graph.storage import MIN_EXTERNAL_BYTES, Tensor, from_proto, tensors_in

# The most that one protobuf message can hold.
MAX_MESSAGE_BYTES = 2**31 - 1
# Shape inference may need the values of an int64 tensor, unless it is as large as a table.
_MAX_INLINE_INT64_BYTES = 1 << 20
# ONNX Runtime cannot take these from NumPy arrays, nor any type of under 8 bits.
_ALWAYS_INLINE = (ir.DataType.STRING, ir.DataType.COMPLEX128)


def whole_graph(model: ir.Model, more_outputs: Sequence[str] = ()) -> ir.GraphView:
    """Return a view of the main graph, in which the inner tensors `more_outputs` are outputs."""
    graph = model.graph
    known = {value.name for value in graph.outputs}
    outputs = [*graph.outputs, *(ir.Value(name=name) for name in more_outputs if name not in known)]
    return ir.GraphView(
        graph.inputs,
        outputs,
        nodes=graph,
        name=graph.name,
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
    )


def detach_weights(
    model: ir.Model, view: ir.GraphView, overrides: Mapping[str, Tensor]
) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """Serialize a view of the model, and return with it the weights that it marks as external.

    `overrides` take the place of the initializers with their names.
    """
    shell = copy.copy(model)
    shell.graph = view  # type: ignore[assignment]
    proto, detached = ir.serde.serialize_model(shell), {}
    read = [*(value for node in view for value in values_read(node)), *view.outputs]
    given = {value.name for value in view.inputs}
    for value in dict.fromkeys(read):
        if value.const_value is None or value.graph is not model.graph or value.name in given:
            continue
        name = name_of(value)
        tensor = overrides.get(name, value.const_value)
        if _can_detach(tensor) and not value.is_graph_output():
            detached[name] = tensor
            shape = ir.Shape(tensor.shape.numpy())
            tensor = ir.ExternalTensor("detached", 0, None, tensor.dtype, shape=shape, name=name)
        ir.serde.serialize_tensor_into(stored := proto.graph.initializer.add(), tensor)
        stored.name = name
    return proto, detached


def _can_detach(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    limit = _MAX_INLINE_INT64_BYTES if dtype == ir.DataType.INT64 else MIN_EXTERNAL_BYTES
    return dtype not in _ALWAYS_INLINE and dtype.bitwidth >= 8 and tensor.nbytes > limit


def check_detachable(model: ir.Model, name: str) -> None:
    """Refuse a model whose weights that cannot be detached are too large for protobuf."""
    inline = [tensor for tensor in tensors_in(model) if not _can_detach(tensor)]
    if (size := sum(tensor.nbytes for tensor in inline)) > MAX_MESSAGE_BYTES:
        dtype = max(inline, key=lambda tensor: tensor.nbytes).dtype
        raise InputError(
            f"{name} has {size / 1e9:.1f} GB of {dtype.name.lower()} weights, and toolkit reads at "
            "most 2 GiB of that type.",
            "Give the float model, or one whose 4-bit weights are in MatMulNBits operators.",
        )


def convert_opset(model: ir.Model, version: int) -> ir.Model:
    """Return a new model in another opset, which shares this one's weights."""
    proto, weights = detach_weights(model, whole_graph(model), {})
    converted = from_proto(onnx.version_converter.convert_version(proto, version))
    for name, value in converted.graph.initializers.items():
        value.const_value = weights.get(name, value.const_value)
    return converted
