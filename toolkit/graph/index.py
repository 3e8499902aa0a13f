"""Looking things up in an ONNX graph, and rewriting it node by node."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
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
        yield from _inner_nodes(node)


def _inner_nodes(node: NodeProto) -> Iterator[NodeProto]:
    for item in node.attribute:
        for body in [item.g] if item.HasField("g") else item.graphs:
            yield from all_nodes(body)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and what its loop or branch bodies read."""
    return [name for own in (node, *_inner_nodes(node)) for name in own.input if name]


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in ("", "ai.onnx")


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    others = [item for item in node.attribute if item.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _needed(
    nodes: Sequence[NodeProto], wanted: Iterable[str], given: Container[str]
) -> list[NodeProto]:
    missing, found = {name for name in wanted if name not in given}, []
    for node in reversed(nodes):
        if not missing.isdisjoint(node.output):
            found.append(node)
            missing.update(name for name in reads(node) if name not in given)
    return found[::-1]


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
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self._constants: dict[str, onnx.TensorProto] = {
            tensor.name: tensor for tensor in model.graph.initializer
        }
        self._names = {*self._constants, *(value.name for value in model.graph.input)}
        self._emitted: list[NodeProto] = []
        for node in (own for outer in self.nodes for own in (outer, *_inner_nodes(outer))):
            self._names.update([node.name, *node.output])
            for name in node.input:
                self.consumers[name].append(node)

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def only_reader(self, name: str) -> NodeProto | None:
        readers = self.consumers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def between(self, given: Container[str], wanted: Iterable[str]) -> list[NodeProto]:
        """The nodes that it takes to compute `wanted` from `given`, in order."""
        return _needed(self.nodes, wanted, given)

    def tensor(self, name: str) -> onnx.TensorProto:
        return self._constants[name]

    def set_constant(self, name: str, value: ArrayLike) -> None:
        self._constants[name].CopyFrom(numpy_helper.from_array(np.asarray(value), name))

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
        self._constants[name] = self.model.graph.initializer[-1]
        return name

    def emit(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        name = self.fresh(f"{output}.{op_type}")
        self._emitted.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def keep(self, node: NodeProto) -> None:
        self._emitted.append(node)

    def finish(self) -> None:
        """Whatever no output depends on is left out."""
        graph = self.model.graph
        del graph.node[:], graph.value_info[:]
        graph.node.extend(_needed(self._emitted, self.outputs, ()))
        used = self.outputs | {name for node in all_nodes(graph) for name in node.input}
        unused = {tensor.name for tensor in graph.initializer} - used
        for items in (graph.initializer, graph.input):
            for index in reversed(range(len(items))):
                if items[index].name in unused:
                    del items[index]
