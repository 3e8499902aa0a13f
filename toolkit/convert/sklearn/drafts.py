"""Writing a small ONNX graph by hand, and joining such graphs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from toolkit.backends import Tensors

OPSETS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}
_IR_VERSION = 10


def onnx_type(dtype: DTypeLike) -> int:
    is_text = np.dtype(dtype).kind in "OU"
    return onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Draft:
    def __init__(self, inputs: Tensors) -> None:
        """`inputs` are samples. Their first axis is free."""
        self._inputs = inputs
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def _fresh(self, stem: str) -> str:
        return f"{stem}.{len(self._nodes)}.{len(self._constants)}"

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name, array = self._fresh("constant"), np.asarray(value, dtype)
        array = array.astype(object) if array.dtype.kind == "U" else array
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def number(self, value: float) -> str:
        return self.constant(value, np.float64)

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.add_several(1, kind, *inputs, **attributes)[0]

    def add_several(self, outputs: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        names = [f"{self._fresh(kind)}.{at}" for at in range(outputs)]
        self._nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def cast(self, name: str, dtype: DTypeLike) -> str:
        return self.add("Cast", name, to=onnx_type(dtype))

    def picked(self, name: str, columns: Sequence[int] | int) -> str:
        return self.add("Gather", name, self.constant(columns, np.int64), axis=1)

    def joined(self, names: Sequence[str]) -> str:
        return self.add("Concat", *names, axis=1) if names[1:] else names[0]

    def include(self, model: onnx.ModelProto, fed: Mapping[str, str]) -> dict[str, str]:
        """Add another graph, fed with these tensors. Returns where its outputs are."""
        prefix = f"{self._fresh('part')}/"
        graph = onnx.compose.add_prefix_graph(model.graph, prefix)
        names = {prefix + own: name for own, name in fed.items()}
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            if node.op_type == "Identity":
                names[node.output[0]] = node.input[0]
            else:
                self._nodes.append(node)
        self._constants += graph.initializer
        return {o.name.removeprefix(prefix): names.get(o.name, o.name) for o in graph.output}

    def subgraph(
        self,
        outer: "Draft",
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.GraphProto:
        """This draft as the body of a loop in `outer`, with names that clash with none there."""
        graph = helper.make_graph(self._nodes, "body", inputs, outputs, self._constants)
        return onnx.compose.add_prefix_graph(graph, f"{outer._fresh('body')}/")

    def finished(self, outputs: Mapping[str, str], like: Tensors | None = None) -> onnx.ModelProto:
        """`like` has a sample of each output, for its type and shape."""
        made = {name for node in self._nodes for name in node.output}
        names = {inner: name for name, inner in outputs.items() if inner in made}
        for node in self._nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        copies = [
            helper.make_node("Identity", [i], [n]) for n, i in outputs.items() if i not in made
        ]
        ends = _values(like) if like else [helper.make_empty_tensor_value_info(n) for n in outputs]
        nodes, needed = _leading_to([*self._nodes, *copies], outputs)
        constants = [own for own in self._constants if own.name in needed]
        graph = helper.make_graph(nodes, "estimator", _values(self._inputs), ends, constants)
        domains = {"", *(node.domain for node in nodes)}
        opsets = [helper.make_opsetid(name, own) for name, own in OPSETS.items() if name in domains]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _leading_to(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes and the tensors that the outputs depend on. A member's label is often unused."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(node.input)
    return kept[::-1], needed


def _values(samples: Tensors) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, onnx_type(own.dtype), ["batch", *own.shape[1:]])
        for name, own in samples.items()
    ]
