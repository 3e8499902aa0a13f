"""The first-token optimization: a classifier reads only token 0, so its last steps skip the others.

After the last attention, every step treats each token alone, and so does that attention's query.
Whatever feeds only the selection of token 0 is run on that token.
"""

import onnx_ir as ir

from toolkit.backends import Tensors
from toolkit.graph.nodes import attribute, constant, float_weights, is_op, operand, operands
from toolkit.graph.optimizations.attention import MASK_INPUT
from toolkit.graph.runtime import shape_of, trace_shapes
from toolkit.graph.writer import GraphWriter, clean_up

_ELEMENTWISE = {"Add", "Div", "Erf", "Gelu", "Mul", "Pow", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh"}


def keep_first_token(model: ir.Model, inputs: Tensors) -> int:
    """Slice out the first token as early as possible. Return how many matmuls that shrinks."""
    if not any(map(_picks_first, model.graph)):
        return 0
    trace_shapes(model, inputs)
    narrowed = _needed_for_first_token_only(model.graph)
    nodes = [n for n in model.graph if n.outputs[0] in narrowed and shape_of(n.outputs[0])[1] > 1]
    if not (matmuls := sum(node.op_type == "MatMul" for node in nodes)):
        return 0

    writer, firsts = GraphWriter(model), dict[ir.Value, ir.Value]()
    bounds = {"first.zero": [0], "first.one": [1], "first.axis": [-2]}
    arguments = [writer.initializer(name, array) for name, array in bounds.items()]
    for node in nodes:
        for index in _token_inputs(node):
            if (value := operand(node, index)) in narrowed:
                continue
            if value not in firsts:
                name = f"{value.name}.first"
                firsts[value] = writer.before(node).add("Slice", value, *arguments, name=name)
            node.replace_input_with(index, firsts[value])
    clean_up(model)
    return matmuls


def _needed_for_first_token_only(graph: ir.Graph) -> set[ir.Value]:
    narrowed: set[ir.Value] = set()

    def wants_first(node: ir.Node, index: int) -> bool:
        return _picks_first(node) or (node.outputs[0] in narrowed and index in _token_inputs(node))

    for node in reversed(graph):
        result = node.outputs[0]
        if (
            result.uses()
            and not result.is_graph_output()
            and all(wants_first(*use) for use in result.uses())
            and _is_tokenwise(node)
        ):
            narrowed.add(result)
    return narrowed


def _picks_first(node: ir.Node) -> bool:
    settings = node.inputs[1:]
    if not is_op(node, "Gather", "Slice") or not all(v and v.is_initializer() for v in settings):
        return False
    arguments = [constant(value).ravel().tolist() for value in operands(node, 1)]
    if node.op_type == "Slice":
        return arguments[:2] == [[0], [1]] and arguments[2:] in ([[1]], [[-2]], [[1], [1]])
    return attribute(node, "axis", 0) == 1 and not any(arguments[0])


def _token_inputs(node: ir.Node) -> list[int]:
    """Return the positions of the inputs of which a node needs only the tokens that it outputs."""
    return [
        index
        for index, value in enumerate(node.inputs)
        if value
        and (index == MASK_INPUT or not value.is_initializer())
        and (index in (0, MASK_INPUT) or node.op_type != "Attention")
    ]


def _is_tokenwise(node: ir.Node) -> bool:
    """Whether `node` maps batch x tokens x features to the same, one token at a time."""
    if node.domain or len(node.outputs) > 1 or len(shape_of(node.outputs[0])) != 3:
        return False
    if node.op_type == "Attention":
        return len(node.inputs) <= MASK_INPUT + 1 and not attribute(node, "is_causal", 0)
    if {len(shape_of(operand(node, index))) for index in _token_inputs(node)} != {3}:
        return False
    constants = [constant(value) for value in operands(node) if value.is_initializer()]
    if node.op_type == "MatMul":
        return len(float_weights(node) or ()) == 2
    if node.op_type == "LayerNormalization":
        return attribute(node, "axis", -1) in (-1, 2)
    if node.op_type == "ReduceMean":
        axes = constants[0].tolist() if constants else list(attribute(node, "axes", ()))
        return axes in ([-1], [2]) and bool(attribute(node, "keepdims", 1))
    return node.op_type in _ELEMENTWISE and all(array.ndim < 2 for array in constants)
