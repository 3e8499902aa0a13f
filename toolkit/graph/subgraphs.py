"""Running part of a graph, to see the tensors inside it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from toolkit.backends import Settings, Tensors
from toolkit.backends.onnxruntime import open_session
from toolkit.graph.index import Graph, reads
from toolkit.hardware import default_threads, detect

Shapes = Mapping[str, tuple[int, ...]]


@cache
def _settings() -> Settings:
    return Settings(default_threads(detect()), briefly=True)


class Part:
    """Computes `wanted` from tensors that are named and typed like `given`."""

    def __init__(
        self,
        graph: Graph,
        given: Tensors,
        wanted: Iterable[str],
        constants: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        """`constants` stand in for the graph's own."""
        self._wanted = list(dict.fromkeys(wanted))
        nodes = graph.between(given, self._wanted)
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        self._inputs = [name for name in read if name in given]
        source, changed = graph.model, constants or {}
        model = onnx.ModelProto(
            ir_version=source.ir_version,
            opset_import=source.opset_import,
            functions=source.functions,
        )
        body = model.graph
        body.name = "part"
        body.node.extend(nodes)
        for name in filter(graph.is_constant, read):
            own = numpy_helper.from_array(changed[name], name) if name in changed else None
            body.initializer.append(own or graph.tensor(name))
        for name in self._inputs:
            kind = helper.np_dtype_to_tensor_dtype(given[name].dtype)
            body.input.append(helper.make_tensor_value_info(name, kind, None))
        body.output.extend(onnx.ValueInfoProto(name=n) for n in self._wanted if n not in given)
        self._session = open_session(model.SerializeToString(), _settings()) if nodes else None

    def __call__(self, given: Tensors) -> dict[str, NDArray[Any]]:
        made = self._session.infer({n: given[n] for n in self._inputs}) if self._session else {}
        return {name: made[name] if name in made else given[name] for name in self._wanted}


def values_in(graph: Graph, inputs: Tensors, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    known = {name: graph.constant(name) for name in names if graph.is_constant(name)}
    return known | Part(graph, inputs, (name for name in names if name not in known))(inputs)


def shapes_in(graph: Graph, inputs: Tensors) -> Shapes:
    """Every tensor's shape on these inputs. Running finds what shape inference gives up on."""
    values = {**inputs, **Part(graph, inputs, graph.producers)(inputs)}
    shapes = {name: value.shape for name, value in values.items() if hasattr(value, "shape")}
    return shapes | {tensor.name: tuple(tensor.dims) for tensor in graph.model.graph.initializer}
