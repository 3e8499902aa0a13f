"""Walking a model's graphs, the bodies of loops and branches too, and writing new nodes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

STANDARD_DOMAINS = ("", "ai.onnx")


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield every graph, each body before the graph that holds it."""
    for node in graph.node:
        for item in node.attribute:
            for body in [item.g] if item.HasField("g") else item.graphs:
                yield from graphs_in(body)
    yield graph


def nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for own in graphs_in(graph) for node in own.node)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def standard_opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=1)


def constants_in(graph: GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers and the values of the Constant nodes, by their names."""
    found = {tensor.name: tensor for own in graphs_in(graph) for tensor in own.initializer}
    for node in nodes_in(graph):
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            found[node.output[0]] = node.attribute[0].t
    return found


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Replace the graph's nodes with `nodes`, which may include its present ones."""
    copies = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


class NodeWriter:
    """Collects new nodes, and gives their outputs names that the model does not use yet."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes: list[NodeProto] = []
        self._graph = model.graph
        self._names = {name for node in nodes_in(model.graph) for name in node.output}
        for graph in graphs_in(model.graph):
            self._names.update(value.name for value in graph.input)
            self._names.update(tensor.name for tensor in graph.initializer)

    def fresh(self, stem: str) -> str:
        name, copy = stem, 1
        while name in self._names:
            name, copy = f"{stem}_{copy}", copy + 1
        self._names.add(name)
        return name

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        output = output or self.fresh(f"toolkit.{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, value: ArrayLike) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def value_of(self, name: str) -> NDArray[Any] | None:
        """Return the value of one of the model's tensors, if it is a constant."""
        tensor = constants_in(self._graph).get(name)
        return None if tensor is None else numpy_helper.to_array(tensor)

    def take(self) -> list[NodeProto]:
        """Hand over the nodes that were added since the last call."""
        nodes, self.nodes = self.nodes, []
        return nodes
