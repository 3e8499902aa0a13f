"""Replacing an operator that an older opset lacks by the operators that define it."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from toolkit.graph.nodes import attribute, operand, optional_operand
from toolkit.graph.properties import opset
from toolkit.graph.writer import GraphWriter

_BODIES = "toolkit.expanded"
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")
_PLAIN_ATTENTION = {"scale", "q_num_heads", "kv_num_heads"}


def expand(model: ir.Model, nodes: list[ir.Node]) -> bool:
    """Replace those of the nodes that can be replaced, and return whether there were any.

    The model's types must have been inferred. What is written is valid in its present opset.
    """
    writer, version, is_changed = GraphWriter(model), opset(model), False
    for index, node in enumerate(nodes):
        if result := _written_out(writer.before(node), node, version):
            writer.replace(node.outputs[0], result)
            assert node.graph is not None
            node.graph.remove(node, safe=True)
            is_changed = True
        elif body := _definition(node, version):
            body.domain, body.name = _BODIES, f"{node.op_type}{index}"
            del body.opset_import[:]
            function = ir.serde.deserialize_function(body)
            model.functions[function.identifier()] = function
            node.domain, node.op_type = body.domain, body.name
            is_changed = True
    InlinePass(lambda function: function.domain == _BODIES)(model)
    return is_changed


def _definition(node: ir.Node, version: int) -> onnx.FunctionProto | None:
    """Return ONNX's definition of a node in other operators, if it has one."""
    if node.domain:
        return None
    schema = onnx.defs.get_schema(node.op_type, version)
    for name, own in schema.attributes.items():
        if own.default_value.name and name not in node.attributes:
            node.attributes.add(ir.serde.deserialize_attribute(own.default_value))
    # These methods have no type annotations.
    fixed, dependent = (
        [own for own in getattr(schema, name) if own <= version]
        for name in ("function_opset_versions", "context_dependent_function_opset_versions")
    )
    if fixed:
        body = schema.get_function_with_opset_version(max(fixed))  # type: ignore[attr-defined]
    elif dependent:
        types = [
            ir.serde.serialize_value(value).type if value else onnx.TypeProto()
            for value in node.inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(dependent),
            ir.serde.serialize_node(node).SerializeToString(),
            [own.SerializeToString() for own in types],
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    # A definition lists the optional outputs too, but computes only those that the node has.
    del function.output[len(node.outputs) :]
    computed = {name for inner in function.node for name in inner.output}
    return function if computed and computed.issuperset(function.output) else None


def _written_out(writer: GraphWriter, node: ir.Node, version: int) -> ir.Value | None:
    """Write a transformer's usual operators in the short forms that runtimes recognize and fuse."""
    if node.domain or len(node.outputs) > 1 or operand(node, 0).dtype != ir.DataType.FLOAT:
        return None
    if node.op_type == "Gelu" and attribute(node, "approximate", "none") == "none":
        return _gelu(writer, operand(node, 0))
    if node.op_type in _NORMALIZATIONS and (axis := attribute(node, "axis", -1)) < 0:
        return _normalize(writer, node, list(range(axis, 0)), version)
    if node.op_type == "Attention" and _is_plain_attention(node):
        return _attention(writer, node, version)
    return None


def _gelu(writer: GraphWriter, source: ir.Value) -> ir.Value:
    error = writer.add("Erf", writer.add("Div", source, np.float32(math.sqrt(2))))
    doubled = writer.add("Mul", source, writer.add("Add", error, np.float32(1)))
    return writer.add("Mul", doubled, np.float32(0.5))


def _reduce(
    writer: GraphWriter, op_type: str, source: ir.Value, axes: list[int], version: int
) -> ir.Value:
    if version >= 18:
        return writer.add(op_type, source, axes)
    return writer.add(op_type, source, axes=axes)


def _normalize(writer: GraphWriter, node: ir.Node, axes: list[int], version: int) -> ir.Value:
    source, epsilon = operand(node, 0), np.float32(attribute(node, "epsilon", 1e-5))
    if node.op_type == "LayerNormalization":
        source = writer.add("Sub", source, _reduce(writer, "ReduceMean", source, axes, version))
    squares = writer.add("Pow", source, np.float32(2))
    variance = _reduce(writer, "ReduceMean", squares, axes, version)
    normal = writer.add("Div", source, writer.add("Sqrt", writer.add("Add", variance, epsilon)))
    scaled, bias = writer.add("Mul", normal, operand(node, 1)), optional_operand(node, 2)
    return writer.add("Add", scaled, bias) if bias else scaled


def _is_plain_attention(node: ir.Node) -> bool:
    """Whether a node is as attention fusion writes it: merged heads, and any mask is added."""
    mask = optional_operand(node, 3)
    return (
        node.attributes.keys() == _PLAIN_ATTENTION
        and attribute(node, "q_num_heads", 0) == attribute(node, "kv_num_heads", 0)
        and len(operand(node, 0).shape or ()) != 4
        and len(node.inputs) <= 4
        and (mask is None or mask.dtype == ir.DataType.FLOAT)
    )


def _attention(writer: GraphWriter, node: ir.Node, version: int) -> ir.Value:
    def heads(source: ir.Value, order: list[int]) -> ir.Value:
        split = writer.add("Reshape", source, [0, 0, attribute(node, "q_num_heads", 1), -1])
        return writer.add("Transpose", split, perm=order)

    query, key = heads(operand(node, 0), [0, 2, 1, 3]), heads(operand(node, 1), [0, 2, 3, 1])
    scores = writer.add("MatMul", query, key)
    scores = writer.add("Mul", scores, np.float32(attribute(node, "scale", 1.0)))
    if mask := optional_operand(node, 3):
        # A query whose keys are all at minus infinity would give NaN, where Attention gives zeros.
        scores = writer.add("Add", scores, writer.add("Max", mask, np.finfo(np.float32).min))
    weights = writer.add("Softmax", scores, axis=-1)
    context = writer.add("MatMul", weights, heads(operand(node, 2), [0, 2, 1, 3]))
    if mask:
        best = _reduce(writer, "ReduceMax", mask, [-1], version)
        has_keys = writer.add("Greater", best, np.float32(-np.inf))
        context = writer.add("Mul", context, writer.add("Cast", has_keys, to=ir.DataType.FLOAT))
    return writer.add("Reshape", writer.add("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, -1])
