"""Making a float16 model compute in float32, which CPUs run faster and the quantizer takes."""

import numpy as np
import onnx_ir as ir

from toolkit.graph.nodes import name_of
from toolkit.graph.storage import Tensor, lift_weights_if_large, replace_tensors, tensors_in
from toolkit.graph.upgrade.functions import inline_functions
from toolkit.graph.writer import GraphWriter, forget_inferred_types

_FLOAT, _FLOAT16, _BFLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_HALVES = (_FLOAT16, _BFLOAT16)
# The attributes whose value is an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type")


def widen_to_float32(model: ir.Model) -> bool:
    """Turn every 16-bit float inside the model into float32, and say whether there was any.

    Inputs and outputs in float16 keep that type, through a Cast each. Those in bfloat16 become
    float32, as NumPy has no such type to call the model with.
    """
    graph = model.graph
    if has_half_tensors := any(tensor.dtype in _HALVES for tensor in tensors_in(model)):
        inline_functions(model)
    attributes = [
        (node, name)
        for node in graph.all_nodes()
        for name in _TYPE_ATTRIBUTES
        if name in node.attributes and node.attributes[name].value in _HALVES
    ]
    if not (has_half_tensors or attributes or any(v.dtype in _HALVES for v in graph.inputs)):
        return False
    replace_tensors(model, _widened)
    for node, name in attributes:
        node.attributes.add(ir.AttrInt64(name, _FLOAT))
    for own in model.graphs():
        forget_inferred_types(own)
        for value in (*own.inputs, *own.outputs):
            if value.dtype == _BFLOAT16 or (value.dtype == _FLOAT16 and own is not graph):
                value.dtype = _FLOAT
    _cast_inputs_and_outputs(model)
    lift_weights_if_large(model)
    return True


def _widened(tensor: Tensor) -> Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32)) if tensor.dtype in _HALVES else tensor


def _cast_inputs_and_outputs(model: ir.Model) -> None:
    graph, writer, half = model.graph, GraphWriter(model), ir.TensorType(_FLOAT16)
    writer.before(graph[0])
    for value in graph.inputs:
        if value.type == half:
            uses = value.uses()
            cast = writer.add("Cast", value, name=f"{value.name}.float32", to=_FLOAT)
            for node, index in uses:
                node.replace_input_with(index, cast)
    writer.at_end(graph)
    for index, value in enumerate(graph.outputs):
        if value.type == half and not value.is_graph_input():
            graph.outputs[index] = cast = writer.add("Cast", value, to=_FLOAT16)
            cast.name, cast.type, cast.shape = value.name, value.type, value.shape
            value.name = writer.unique_name(f"{name_of(value)}.float32")
            value.type = value.shape = None
