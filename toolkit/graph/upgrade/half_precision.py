"""Making a float16 model compute in float32, which CPUs run faster and the quantizer takes."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, TensorProto, numpy_helper

from toolkit.graph.editing import NodeWriter, graphs_in, nodes_in, set_nodes

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# The attributes whose value is an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type")


def half_precision_bytes(model: onnx.ModelProto) -> int:
    """Return the size of the 16-bit weights, which is what `widen` adds to the model."""
    return sum(2 * math.prod(tensor.dims) for tensor in _half_tensors(model.graph))


def widen(model: onnx.ModelProto) -> bool:
    """Turn every 16-bit float inside the model into float32, and say whether there was any.

    Inputs and outputs in float16 keep that type, through a Cast each. Those in bfloat16 become
    float32, as NumPy has no such type to call the model with.
    """
    graph = model.graph
    tensors, attributes = list(_half_tensors(graph)), list(_half_attributes(graph))
    if not (tensors or attributes or any(map(_is_half, graph.input))):
        return False
    for tensor in tensors:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for item in attributes:
        item.i = TensorProto.FLOAT
    for own in graphs_in(graph):
        del own.value_info[:]
        for value in () if own is graph else (*own.input, *own.output):
            held = value.type
            held = held.sequence_type.elem_type if held.HasField("sequence_type") else held
            if held.tensor_type.elem_type in _HALVES:
                held.tensor_type.elem_type = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    _cast_at_the_ends(model)
    return True


def _cast_at_the_ends(model: onnx.ModelProto) -> None:
    graph, writer = model.graph, NodeWriter(model)
    inputs = [value for value in graph.input if _is_half(value)]
    outputs = [value for value in graph.output if _is_half(value)]
    inner = {value.name: writer.fresh(f"{value.name}.float32") for value in (*inputs, *outputs)}
    for node in nodes_in(graph):
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for own in graphs_in(graph):
        for named in (*own.initializer, *(() if own is graph else (*own.input, *own.output))):
            named.name = inner.get(named.name, named.name)
    for value in inputs:
        writer.add("Cast", value.name, output=inner[value.name], to=TensorProto.FLOAT)
    writer.nodes.extend(graph.node)
    for value in outputs:
        if all(value.name != given.name for given in inputs):
            kind = value.type.tensor_type.elem_type
            writer.add("Cast", inner[value.name], output=value.name, to=kind)
    set_nodes(graph, writer.take())


def _is_half(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in _HALVES


def _half_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for own in graphs_in(graph):
        held = (item.t for node in own.node for item in node.attribute if item.HasField("t"))
        yield from (tensor for tensor in (*own.initializer, *held) if tensor.data_type in _HALVES)


def _half_attributes(graph: GraphProto) -> Iterator[AttributeProto]:
    items = (item for node in nodes_in(graph) for item in node.attribute)
    return (item for item in items if item.name in _TYPE_ATTRIBUTES and item.i in _HALVES)
