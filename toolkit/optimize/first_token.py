"""An exact saving: a classifier reads only the first token, so compute no others at the end.

After the last attention, every step treats each token alone. Whatever feeds only the pick of
token 0 is run on that token.
"""

import onnx
from onnx import NodeProto

from toolkit.optimize.graph import Graph, attribute

_ELEMENTWISE = {"Add", "Div", "Erf", "Gelu", "Mul", "Pow", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh"}


def keep_first_token(model: onnx.ModelProto) -> int:
    """Rewrite `model` in place. Returns how many matrix products now see one token."""
    graph = Graph(model)
    picks = [node for node in graph.nodes if _picks_first(graph, node)]
    if not picks:
        return 0
    ranks = _ranks(model)
    # The nodes, by first output, that need no token but the first of their inputs.
    content = {node.output[0] for node in picks if ranks.get(node.input[0]) == 3}
    narrowed: set[str] = set()
    for node in reversed(graph.nodes):
        result = node.output[0]
        readers = graph.consumers[result]
        if (
            readers
            and result not in graph.outputs
            and all(reader.output[0] in content for reader in readers)
            and _is_tokenwise(graph, node, ranks)
        ):
            content.add(result)
            narrowed.add(result)
    products = sum(n.op_type == "MatMul" and n.output[0] in narrowed for n in graph.nodes)
    if not products:
        return 0

    zero, one = graph.add_constant("first.zero", [0]), graph.add_constant("first.one", [1])
    firsts: dict[str, str] = {}
    for node in graph.nodes:
        for index, name in enumerate(node.input if node.output[0] in narrowed else ()):
            if name and name not in narrowed and not graph.is_constant(name):
                if name not in firsts:
                    first = graph.fresh(f"{name}.first")
                    firsts[name] = graph.emit("Slice", [name, zero, one, one], first)
                node.input[index] = firsts[name]
        graph.keep(node)
    graph.finish()
    del model.graph.value_info[:]
    return products


def _picks_first(graph: Graph, node: NodeProto) -> bool:
    if node.op_type != "Gather" or attribute(node, "axis", 0) != 1:
        return False
    return graph.is_constant(node.input[1]) and not graph.constant(node.input[1]).any()


def _is_tokenwise(graph: Graph, node: NodeProto, ranks: dict[str, int]) -> bool:
    """Whether `node` maps batch x tokens x features to the same, one token at a time."""
    constants = [name for name in node.input if graph.is_constant(name)]
    others = [name for name in node.input if name and name not in constants]
    if node.domain or len(node.output) > 1 or {ranks.get(name) for name in others} != {3}:
        return False
    if node.op_type == "MatMul":
        return len(graph.float_weights(node) or ()) == 2
    if node.op_type == "LayerNormalization":
        return attribute(node, "axis", -1) in (-1, 2)
    if node.op_type == "ReduceMean":
        axes = graph.constant(constants[0]).tolist() if constants else attribute(node, "axes", [])
        return axes in ([-1], [2]) and bool(attribute(node, "keepdims", 1))
    return node.op_type in _ELEMENTWISE and all(graph.constant(c).ndim < 2 for c in constants)


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {
        value.name: len(value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
    }
