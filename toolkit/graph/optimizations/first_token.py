"""An exact saving: a classifier reads only the first token, so compute no others at the end.

After the last attention, every step treats each token alone, and so does that attention's query.
Whatever feeds only the pick of token 0 is run on that token.
"""

import onnx
from onnx import NodeProto

from toolkit.backends import Tensors
from toolkit.graph.index import Graph, attribute, is_op
from toolkit.graph.subgraphs import Shapes, shapes_in

_ELEMENTWISE = {"Add", "Div", "Erf", "Gelu", "Mul", "Pow", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh"}
_MASK = 3


def keep_first_token(model: onnx.ModelProto, inputs: Tensors) -> int:
    """Rewrite `model` in place. Returns how many more matrix products now see one token."""
    graph = Graph(model)
    if not any(_picks_first(graph, node) for node in graph.nodes):
        return 0
    shapes = shapes_in(graph, inputs)
    narrowed = _first_token_only(graph, shapes)
    wide = {name for name in narrowed if shapes[name][1] > 1}
    products = sum(n.op_type == "MatMul" and n.output[0] in wide for n in graph.nodes)
    if not products:
        return 0

    zero, one = graph.add_constant("first.zero", [0]), graph.add_constant("first.one", [1])
    tokens = graph.add_constant("first.axis", [-2])
    firsts: dict[str, str] = {}
    for node in graph.nodes:
        for index in _token_inputs(graph, node) if node.output[0] in wide else ():
            if (name := node.input[index]) not in narrowed:
                if name not in firsts:
                    first = graph.fresh(f"{name}.first")
                    firsts[name] = graph.emit("Slice", [name, zero, one, tokens], first)
                node.input[index] = firsts[name]
        graph.keep(node)
    graph.finish()
    return products


def _first_token_only(graph: Graph, shapes: Shapes) -> set[str]:
    """The tensors that could be computed for the first token alone."""
    narrowed: set[str] = set()

    def wants_first(reader: NodeProto, name: str) -> bool:
        if _picks_first(graph, reader):
            return True
        places = {index for index, own in enumerate(reader.input) if own == name}
        return reader.output[0] in narrowed and places <= set(_token_inputs(graph, reader))

    for node in reversed(graph.nodes):
        result = node.output[0]
        readers = graph.consumers[result]
        if (
            readers
            and result not in graph.outputs
            and all(wants_first(reader, result) for reader in readers)
            and _is_tokenwise(graph, node, shapes)
        ):
            narrowed.add(result)
    return narrowed


def _picks_first(graph: Graph, node: NodeProto) -> bool:
    if not is_op(node, "Gather", "Slice") or not all(map(graph.is_constant, node.input[1:])):
        return False
    arguments = [graph.constant(name).ravel().tolist() for name in node.input[1:]]
    if node.op_type == "Slice":
        return arguments[:2] == [[0], [1]] and arguments[2:] in ([[1]], [[-2]], [[1], [1]])
    return attribute(node, "axis", 0) == 1 and not any(arguments[0])


def _token_inputs(graph: Graph, node: NodeProto) -> list[int]:
    """The inputs of which a node needs only the tokens that it gives."""
    places = (0, _MASK) if node.op_type == "Attention" else range(len(node.input))
    named = (index for index in places if index < len(node.input) and node.input[index])
    return [i for i in named if i == _MASK or not graph.is_constant(node.input[i])]


def _is_tokenwise(graph: Graph, node: NodeProto, shapes: Shapes) -> bool:
    """Whether `node` maps batch x tokens x features to the same, one token at a time."""
    if node.domain or len(node.output) > 1 or len(shapes.get(node.output[0], ())) != 3:
        return False
    if node.op_type == "Attention":
        return len(node.input) <= _MASK + 1 and not attribute(node, "is_causal", 0)
    constants = [name for name in node.input if graph.is_constant(name)]
    if {len(shapes.get(node.input[index], ())) for index in _token_inputs(graph, node)} != {3}:
        return False
    if node.op_type == "MatMul":
        return len(graph.float_weights(node) or ()) == 2
    if node.op_type == "LayerNormalization":
        return attribute(node, "axis", -1) in (-1, 2)
    if node.op_type == "ReduceMean":
        axes = graph.constant(constants[0]).tolist() if constants else attribute(node, "axes", [])
        return axes in ([-1], [2]) and bool(attribute(node, "keepdims", 1))
    return node.op_type in _ELEMENTWISE and all(len(shapes[name]) < 2 for name in constants)
