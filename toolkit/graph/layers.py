"""Convolutions and matrix products seen alike: a matrix, a bias, and rows of inputs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from onnx import NodeProto

from toolkit.graph.index import Graph, attribute, is_op

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Layer:
    node: NodeProto
    # The weights' shape with the outputs first, then the inputs, then any kernel window.
    shape: tuple[int, ...]
    bias: str | None
    # The output once the bias is added. It names the layer.
    result: str

    @property
    def source(self) -> str:
        return str(self.node.input[0])

    @property
    def weights(self) -> str:
        return str(self.node.input[1])

    @property
    def outputs(self) -> int:
        return self.shape[0]

    @property
    def window(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_conv(self) -> bool:
        return bool(self.node.op_type == "Conv")

    @property
    def is_depthwise(self) -> bool:
        return bool(attribute(self.node, "group", 1) > 1)

    @property
    def _is_transposed(self) -> bool:
        return not self.is_conv and not attribute(self.node, "transB", 0)

    def matrix(self, graph: Graph) -> Floats:
        """A row for each output; a column for each input channel and place in the window."""
        stored = graph.constant(self.weights)
        return stored.T if self._is_transposed else stored.reshape(self.outputs, -1)

    def offsets(self, graph: Graph) -> Floats:
        return graph.constant(self.bias) if self.bias else np.zeros(self.outputs, np.float32)

    def constants(self, matrix: Floats, offsets: Floats) -> dict[str, Floats]:
        """These values, in the form in which the graph holds them."""
        assert self.bias
        stored = matrix.T if self._is_transposed else matrix
        stored = stored.reshape(len(matrix), -1, *self.shape[2:]) if self.is_conv else stored
        return {self.weights: stored.astype(np.float32), self.bias: offsets.astype(np.float32)}

    def write(self, graph: Graph, matrix: Floats, offsets: Floats) -> None:
        for name, value in self.constants(matrix, offsets).items():
            graph.set_constant(name, value)

    def row_count(self, result_shape: tuple[int, ...]) -> int:
        return math.prod(result_shape) // result_shape[1 if self.is_conv else -1]

    def result_rows(self, result: Floats, rows: Indices) -> Floats:
        if not self.is_conv:
            return result.reshape(-1, result.shape[-1])[rows]
        places = np.unravel_index(rows, (len(result), *result.shape[2:]))
        return np.moveaxis(result, 1, -1)[places]

    def source_rows(self, source: Floats, rows: Indices) -> Floats:
        """What the matrix multiplies to give those rows of the result."""
        if not self.is_conv:
            return source.reshape(-1, source.shape[-1])[rows]
        kernel, rank = self.shape[2:], len(self.shape) - 2
        pads = attribute(self.node, "pads", [0] * 2 * rank)
        strides, gaps = (attribute(self.node, n, [1] * rank) for n in ("strides", "dilations"))
        if any(pads):
            source = np.pad(source, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
        windows = sliding_window_view(source, spans, tuple(range(2, 2 + rank)))
        steps = [slice(None, None, step) for step in (1, 1, *strides, *gaps)]
        windows = windows[tuple(steps)]
        places = np.unravel_index(rows, (len(source), *windows.shape[2 : 2 + rank]))
        patches: Floats = np.moveaxis(windows, 1, 1 + rank)[places]
        return patches.reshape(len(rows), -1)


def find_layers(graph: Graph, *, depthwise: bool = False) -> list[Layer]:
    """In the graph's order. Of grouped convolutions, only `depthwise` ones can be among them."""
    return list(filter(None, (_as_layer(graph, node, depthwise) for node in graph.nodes)))


def _as_layer(graph: Graph, node: NodeProto, depthwise: bool) -> Layer | None:
    shape = graph.float_weights(node) if is_op(node, "Conv", "Gemm", "MatMul") else None
    if shape is None or graph.is_constant(node.input[0]):
        return None
    bias, result = (node.input[2] if len(node.input) > 2 else ""), node.output[0]
    if node.op_type == "Conv":
        is_plain = attribute(node, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
        is_plain = is_plain and attribute(node, "group", 1) == 1
        is_plain = is_plain or (depthwise and (attribute(node, "group", 1), 1) == shape[:2])
    else:
        settings = [attribute(node, *pair) for pair in (("alpha", 1), ("beta", 1), ("transA", 0))]
        is_plain = len(shape) == 2 and settings == [1, 1, 0]
        shape = shape if attribute(node, "transB", 0) else shape[::-1]

    def is_bias(name: str) -> bool:
        return graph.is_constant(name) and tuple(graph.tensor(name).dims) == shape[:1]

    reader = graph.only_reader(result) if node.op_type == "MatMul" else None
    if reader and is_op(reader, "Add") and (bias := next(filter(is_bias, reader.input), "")):
        result = reader.output[0]
    return (
        Layer(node, shape, bias or None, result)
        if is_plain and (not bias or is_bias(bias))
        else None
    )


def own_parameters(model: onnx.ModelProto) -> None:
    """Give each layer a bias, and constants that no other node reads, so that they can change."""
    graph = Graph(model)
    layers = {layer.node.output[0]: layer for layer in find_layers(graph, depthwise=True)}

    def unshare(node: NodeProto, name: str) -> None:
        if len(graph.consumers[name]) > 1:
            node.input[list(node.input).index(name)] = graph.add_constant(
                name, graph.constant(name)
            )

    for node in graph.nodes:
        layer = layers.get(node.output[0])
        graph.keep(node)
        if layer is None:
            continue
        unshare(node, layer.weights)
        if layer.bias:
            unshare(graph.producers[layer.result], layer.bias)
            continue
        bias = graph.add_constant(f"{layer.result}.bias", layer.offsets(graph))
        if node.op_type == "MatMul":
            node.output[0] = graph.fresh(f"{layer.result}.product")
            graph.emit("Add", [node.output[0], bias], layer.result)
        else:
            node.input[2:] = [bias]
    graph.finish()
