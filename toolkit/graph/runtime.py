"""Running a graph, or a part of one, on ONNX Runtime without saving it first."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors
from toolkit.backends.onnxruntime import session_options
from toolkit.graph.detached import detach_weights, whole_graph
from toolkit.graph.nodes import constant, name_of, nodes_between, values_read
from toolkit.graph.storage import Tensor
from toolkit.hardware import default_threads, detect

_TRACED_SHAPE = "toolkit.traced_shape"


@cache
def exact_settings() -> Settings:
    """Return settings under which int8 sums cannot overflow, whatever this CPU is."""
    return Settings(default_threads(detect()), exact_int8=True)


class GraphSession:
    """An ONNX Runtime session that reads a model's large weights from where they are in memory."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        weights: Mapping[str, Tensor],
        options: Any,
        disabled_optimizers: Sequence[str] = (),
    ) -> None:
        # ONNX Runtime does not keep these arrays alive by itself.
        self._weights = list(map(_ort_value, weights.values()))
        if weights:
            options.add_external_initializers(list(weights), self._weights)
        self._session = onnxruntime.InferenceSession(
            proto.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=disabled_optimizers,
        )
        self._outputs = [value.name for value in proto.graph.output]

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))


def _ort_value(tensor: Tensor) -> Any:
    # As unsigned integers, types that NumPy lacks pass too.
    array = tensor.numpy()
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(tensor.dtype))


def open_model(model: ir.Model, more_outputs: Sequence[str] = ()) -> GraphSession:
    """Open a whole model as a Bundle of it would run, with any inner tensors as outputs too."""
    proto, weights = detach_weights(model, whole_graph(model, more_outputs), {})
    return GraphSession(proto, weights, session_options(exact_settings()))


class Subgraph:
    """Computes the tensors named `wanted` from tensors that are named and typed like `given`."""

    def __init__(
        self,
        model: ir.Model,
        given: Tensors,
        wanted: Iterable[str],
        overrides: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        """`overrides` take the place of the initializers with their names."""
        self._wanted = list(dict.fromkeys(wanted))
        nodes = nodes_between(model.graph, given, self._wanted)
        read = dict.fromkeys(name_of(value) for node in nodes for value in values_read(node))
        self._inputs = [name for name in read if name in given]
        # ONNX infers wrong shapes for some operators on an image with no rank, and for Attention
        # on an inner tensor that has a rank but no sizes.
        ranks = {own.name: [None] * len(own.shape) for own in model.graph.inputs if own.shape}
        view = ir.GraphView(
            [
                ir.val(name, ir.DataType.from_numpy(given[name].dtype), ranks.get(name))
                for name in self._inputs
            ],
            [ir.Value(name=name) for name in self._wanted if name not in given],
            nodes=nodes,
            name="subgraph",
            opset_imports=model.opset_imports,
        )
        tensors = {
            name: ir.Tensor(np.ascontiguousarray(own)) for name, own in (overrides or {}).items()
        }
        proto, weights = detach_weights(model, view, tensors)
        del proto.graph.value_info[:]
        options = session_options(replace(exact_settings(), exact_int8=False, briefly=True))
        self._session = GraphSession(proto, weights, options) if nodes else None

    def __call__(self, given: Tensors) -> dict[str, NDArray[Any]]:
        made = self._session.infer({n: given[n] for n in self._inputs}) if self._session else {}
        return {name: made[name] if name in made else given[name] for name in self._wanted}


def evaluate(
    model: ir.Model, inputs: Tensors, values: Sequence[ir.Value]
) -> dict[ir.Value, NDArray[Any]]:
    """Run the model on these inputs, and return the arrays that `values` hold."""
    computed = [name_of(value) for value in values if not value.is_initializer()]
    arrays = Subgraph(model, inputs, computed)(inputs)
    return {v: constant(v) if v.is_initializer() else arrays[name_of(v)] for v in values}


def trace_shapes(model: ir.Model, inputs: Tensors) -> None:
    """Run the model, and note each tensor's shape for `shape_of`. Clones inherit the notes.

    Running finds the shapes that shape inference gives up on.
    """
    made = (value for node in model.graph for value in node.outputs if value.name)
    given = (value for value in model.graph.inputs if value.name in inputs)
    for value, array in evaluate(model, inputs, [*given, *made]).items():
        value.meta[_TRACED_SHAPE] = getattr(array, "shape", ())


def shape_of(value: ir.Value) -> tuple[int, ...]:
    """Return an initializer's shape, or the shape that `trace_shapes` last saw for a tensor."""
    if value.const_value is not None:
        return tuple(value.const_value.shape.numpy())
    return tuple(value.meta.get(_TRACED_SHAPE, ()))
