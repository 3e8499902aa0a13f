"""Finding the element type of each tensor in a graph, from the signatures of its operators.

ONNX's own inference can crash the process on a node that follows one of another domain.
"""

from collections.abc import Mapping
from functools import cache
from itertools import chain, repeat

import onnx
from onnx.defs import OpSchema

TYPE_NAMES = {kind: name.lower() for name, kind in onnx.TensorProto.DataType.items()}
# The types that a Constant's attributes `value_float`, `value_ints` and so on stand for.
_LITERALS = {"float": onnx.TensorProto.FLOAT, "int": onnx.TensorProto.INT64}


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """Return the types by the tensors' names, for those whose type can be told."""
    versions, types = {own.domain: own.version for own in model.opset_import}, dict[str, int]()

    def visit(graph: onnx.GraphProto) -> None:
        values = (*graph.input, *graph.value_info, *graph.output)
        types.update((own.name, kind) for own in values if (kind := own.type.tensor_type.elem_type))
        types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
        for node in graph.node:
            for body in (own.g for own in node.attribute if own.HasField("g")):
                visit(body)
            if schema := schema_of(node.op_type, versions.get(node.domain, 1), node.domain):
                types.update(_output_types(node, schema, types))

    visit(model.graph)
    return types


@cache
def schema_of(op_type: str, version: int, domain: str) -> OpSchema | None:
    """Return the standard operator of this name in an opset, if there is one."""
    named = op_type, version, domain
    return onnx.defs.get_schema(*named) if onnx.defs.has(*named) else None


def _output_types(
    node: onnx.NodeProto, schema: OpSchema, types: Mapping[str, int]
) -> dict[str, int]:
    """Return the element types of a node's outputs, as far as its operator's signature says."""
    attributes = {own.name: own for own in node.attribute}
    for body in (own.g for own in node.attribute if own.HasField("g")):
        pairs = zip(node.output[::-1], body.output[::-1], strict=False)
        return {name: types[inner.name] for name, inner in pairs if inner.name in types}
    if named := attributes.get("to") or attributes.get("dtype"):
        return dict.fromkeys(node.output, named.i)
    if node.op_type in ("Constant", "ConstantOfShape"):
        name = next(iter(attributes), "value_float").removeprefix("value").strip("_s")
        return {node.output[0]: _LITERALS.get(name) or node.attribute[0].t.data_type}
    bound = {f"tensor({name})": kind for kind, name in TYPE_NAMES.items()}
    for constraint in schema.type_constraints:
        if len(allowed := constraint.allowed_type_strs) == 1 and allowed[0] in bound:
            bound[constraint.type_param_str] = bound[allowed[0]]
    inputs = zip(node.input, schema.inputs, strict=False)
    bound |= {own.type_str: types[name] for name, own in inputs if name in types}
    # A last output that is variadic stands for all the rest.
    outputs = zip(node.output, chain(schema.outputs, repeat(schema.outputs[-1])), strict=False)
    return {name: bound[own.type_str] for name, own in outputs if name and own.type_str in bound}
