"""Looking things up in an ONNX graph, and rewriting it node by node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, helper, numpy_helper


def opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def all_nodes(graph: onnx.GraphProto) -> Iterator[NodeProto]:
    """Every node, those in the bodies of loops and branches too."""
    for node in graph.node:
        yield node
        for item in node.attribute:
            for body in [item.g] if item.HasField("g") else item.graphs:
                yield from all_nodes(body)


class Graph:
    """An index of a model's nodes, and the list of nodes that will replace them.

    A pass walks `nodes`, and for each either calls `keep` or emits others in its place. `finish`
    writes the result into the model.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.nodes = [NodeProto.FromString(n.SerializeToString()) for n in model.graph.node]
        self.outputs = {value.name for value in model.graph.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._names = {*self._constants, *(value.name for value in model.graph.input)}
        self._emitted: list[NodeProto] = []
        for node in all_nodes(model.graph):
            self._names.update([node.name, *node.output])
            for name in node.input:
                self.consumers[name].append(node)

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def float_weights(self, node: NodeProto) -> tuple[int, ...] | None:
        """The shape of a standard node's second input, if that is a float32 constant."""
        tensor = self._constants.get(node.input[1]) if len(node.input) > 1 else None
        if node.domain or tensor is None or tensor.data_type != onnx.TensorProto.FLOAT:
            return None
        return tuple(tensor.dims)

    def constant(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._constants[name])

    def fresh(self, stem: str) -> str:
        name, copy = stem, 1
        while name in self._names:
            name, copy = f"{stem}_{copy}", copy + 1
        self._names.add(name)
        return name

    def add_constant(self, stem: str, value: ArrayLike) -> str:
        name = self.fresh(stem)
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def emit(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        name = self.fresh(f"{output}.{op_type}")
        self._emitted.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def keep(self, node: NodeProto) -> None:
        self._emitted.append(node)

    def finish(self) -> None:
        graph = self.model.graph
        del graph.node[:]
        graph.node.extend(self._emitted)
        used = self.outputs | {name for node in all_nodes(graph) for name in node.input}
        unused = {tensor.name for tensor in graph.initializer} - used
        for items in (graph.initializer, graph.input):
            for index in reversed(range(len(items))):
                if items[index].name in unused:
                    del items[index]
