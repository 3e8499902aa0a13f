"""Building a small ONNX graph node by node, and including one graph in another."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import as_labels

OPSETS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}
_IR_VERSION = 10

# For each output of an estimator or a step, the name of the tensor that holds it.
Outputs = dict[str, str]


class GraphBuilder:
    """Collects nodes and constants. Its methods take and return the names of tensors."""

    def __init__(self, inputs: Tensors) -> None:
        """`inputs` are samples that give each input's type and shape. The first axis is free."""
        self._inputs = inputs
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def _new_name(self, stem: str) -> str:
        return f"{stem}.{len(self._nodes)}.{len(self._constants)}"

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name, array = self._new_name("constant"), np.asarray(value, dtype)
        array = array.astype(object) if array.dtype.kind == "U" else array
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def op(self, kind: str, *inputs: ArrayLike, **attributes: Any) -> str:
        """Add a node. An input that is not a name is a constant: 1 is int64, and 1.0 is float64."""
        return self._node(kind, inputs, 1, attributes)[0]

    def _node(
        self, kind: str, inputs: Iterable[ArrayLike], count: int, attributes: Mapping[str, Any]
    ) -> list[str]:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        outputs = [f"{self._new_name(kind)}.{index}" for index in range(count)]
        self._nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs

    def cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self.op("Cast", tensor, to=_onnx_type(dtype))

    def columns(self, tensor: str, indices: Sequence[int] | int) -> str:
        return self.op("Gather", tensor, np.asarray(indices, np.int64), axis=1)

    def concat(self, tensors: Sequence[str]) -> str:
        return self.op("Concat", *tensors, axis=1) if len(tensors) > 1 else tensors[0]

    def sum(self, tensors: Iterable[str]) -> str:
        """Add the tensors from first to last, so that the rounding is predictable."""
        return reduce(partial(self.op, "Add"), tensors)

    def smallest(self, tensor: str, count: ArrayLike) -> list[str]:
        """Return each row's smallest values and their indices. Equal values keep their order."""
        return self._node("TopK", [tensor, count], 2, {"largest": 0})

    def lookup(self, texts: str, table: Mapping[str, Any], default: int | str) -> str:
        """Replace each text by its value in `table`, which has the same type as `default`."""
        kind = "string" if isinstance(default, str) else "int64"
        values = {f"values_{kind}s": list(table.values()), f"default_{kind}": default}
        return self.op(
            "LabelEncoder", texts, domain="ai.onnx.ml", keys_strings=list(table), **values
        )

    def best_class(self, classes: NDArray[Any], scores: str) -> str:
        """Return the label of the class with the highest score in each row."""
        return self.op("Gather", as_labels(classes), self.op("ArgMax", scores, axis=1, keepdims=0))

    def include(self, model: onnx.ModelProto, inputs: Mapping[str, str]) -> Outputs:
        """Add the nodes of another graph, connecting its inputs to these tensors."""
        prefix = f"{self._new_name('part')}/"
        graph = onnx.compose.add_prefix_graph(model.graph, prefix)
        names = {prefix + inner: outer for inner, outer in inputs.items()}
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            if node.op_type == "Identity":
                names[node.output[0]] = node.input[0]
            else:
                self._nodes.append(node)
        self._constants += graph.initializer
        return {o.name.removeprefix(prefix): names.get(o.name, o.name) for o in graph.output}

    def to_loop_body(
        self,
        outer: "GraphBuilder",
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.GraphProto:
        """Return the graph as the body of a loop in `outer`, with names that are unused there."""
        graph = helper.make_graph(self._nodes, "body", inputs, outputs, self._constants)
        return onnx.compose.add_prefix_graph(graph, f"{outer._new_name('body')}/")

    def to_model(self, outputs: Outputs, samples: Tensors | None = None) -> onnx.ModelProto:
        """Return the finished model. `samples` give the type and the shape of each output."""
        computed = {name for node in self._nodes for name in node.output}
        names = {inner: name for name, inner in outputs.items() if inner in computed}
        for node in self._nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        copies = [
            helper.make_node("Identity", [inner], [name])
            for name, inner in outputs.items()
            if inner not in computed
        ]
        untyped = list(map(helper.make_empty_tensor_value_info, outputs))
        results = _value_infos(samples) if samples else untyped
        nodes, needed = _dependencies([*self._nodes, *copies], outputs)
        constants = [constant for constant in self._constants if constant.name in needed]
        graph = helper.make_graph(
            nodes, "estimator", _value_infos(self._inputs), results, constants
        )
        domains = {"", *(node.domain for node in nodes)}
        opsets = [helper.make_opsetid(name, OPSETS[name]) for name in OPSETS if name in domains]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _dependencies(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return the nodes and tensors that the outputs depend on. A member's label is often unused."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(node.input)
    return kept[::-1], needed


def _onnx_type(dtype: DTypeLike) -> int:
    is_text = np.dtype(dtype).kind in "OU"
    return onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value_infos(samples: Tensors) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, _onnx_type(sample.dtype), ["batch", *sample.shape[1:]])
        for name, sample in samples.items()
    ]
