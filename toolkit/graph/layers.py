"""One view of convolutions and matmuls: a weight matrix and a bias, applied to rows of inputs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from toolkit.graph.nodes import (
    attribute,
    constant,
    float_weights,
    is_op,
    name_of,
    only_consumer,
    operand,
    operands,
    optional_operand,
    set_constant,
)
from toolkit.graph.writer import GraphWriter, clean_up

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv, Gemm or MatMul node with float weights, together with its bias."""

    node: ir.Node
    # The weights' shape with the outputs first, then the inputs, then any kernel window.
    shape: tuple[int, ...]
    bias: ir.Value | None
    # The output once the bias is added.
    result: ir.Value

    @property
    def name(self) -> str:
        """The result's name, which identifies the layer in any clone of its model."""
        return name_of(self.result)

    @property
    def source(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def weights(self) -> ir.Value:
        return operand(self.node, 1)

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
        return self.node.op_type == "Conv"

    @property
    def is_depthwise(self) -> bool:
        return bool(attribute(self.node, "group", 1) > 1)

    @property
    def _is_transposed(self) -> bool:
        return not self.is_conv and not attribute(self.node, "transB", 0)

    def matrix(self) -> Floats:
        """Return the weights with a row for each output, and a column for each input value."""
        stored = constant(self.weights)
        return stored.T if self._is_transposed else stored.reshape(self.outputs, -1)

    def offsets(self) -> Floats:
        return constant(self.bias) if self.bias else np.zeros(self.outputs, np.float32)

    def as_stored(self, matrix: Floats, offsets: Floats) -> dict[ir.Value, Floats]:
        """Return new weights and a new bias in the layout that the layer's initializers have."""
        assert self.bias
        stored = matrix.T if self._is_transposed else matrix
        stored = stored.reshape(len(matrix), -1, *self.shape[2:]) if self.is_conv else stored
        return {self.weights: stored.astype(np.float32, "C"), self.bias: offsets.astype(np.float32)}

    def write(self, matrix: Floats, offsets: Floats) -> None:
        for value, array in self.as_stored(matrix, offsets).items():
            set_constant(value, array)

    def row_count(self, result_shape: tuple[int, ...]) -> int:
        return math.prod(result_shape) // result_shape[1 if self.is_conv else -1]

    def result_rows(self, result: Floats, rows: Indices) -> Floats:
        if not self.is_conv:
            return result.reshape(-1, result.shape[-1])[rows]
        places = np.unravel_index(rows, (len(result), *result.shape[2:]))
        return np.moveaxis(result, 1, -1)[places]

    def source_rows(self, source: Floats, rows: Indices) -> Floats:
        """Return what the matrix multiplies to give those rows of the result (im2col)."""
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


def find_layers(model: ir.Model, *, depthwise: bool = False) -> list[Layer]:
    """Return the layers in order. Grouped convolutions are left out, except `depthwise` ones."""
    return [layer for node in model.graph if (layer := as_layer(node, depthwise=depthwise))]


def as_layer(node: ir.Node, *, depthwise: bool = False) -> Layer | None:
    shape = float_weights(node) if node.op_type in ("Conv", "Gemm", "MatMul") else None
    if shape is None or operand(node, 0).is_initializer():
        return None
    if node.op_type == "Conv":
        groups = attribute(node, "group", 1)
        is_plain = groups == 1 and attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        is_plain = is_plain or (depthwise and (groups, 1) == shape[:2])
    else:
        settings = [attribute(node, *pair) for pair in (("alpha", 1), ("beta", 1), ("transA", 0))]
        is_plain = len(shape) == 2 and settings == [1, 1, 0]
        shape = shape if attribute(node, "transB", 0) else shape[::-1]

    def is_bias(value: ir.Value) -> bool:
        return value.is_initializer() and constant(value).shape == shape[:1]

    bias, result = optional_operand(node, 2), node.outputs[0]
    adder = only_consumer(result) if node.op_type == "MatMul" else None
    if is_op(adder, "Add") and (bias := next(filter(is_bias, operands(adder)), None)):
        result = adder.outputs[0]
    return Layer(node, shape, bias, result) if is_plain and (not bias or is_bias(bias)) else None


def give_layers_own_parameters(model: ir.Model) -> None:
    """Give each layer a bias, and initializers that no other node reads, so they can be changed."""
    writer = GraphWriter(model)

    def unshare(node: ir.Node | None, value: ir.Value) -> None:
        if node and len(value.uses()) > 1:
            copy = writer.initializer(name_of(value), constant(value))
            node.replace_input_with(node.inputs.index(value), copy)

    for layer in find_layers(model, depthwise=True):
        node = layer.node
        unshare(node, layer.weights)
        if layer.bias:
            unshare(layer.result.producer(), layer.bias)
            continue
        bias = writer.initializer(f"{layer.name}.bias", layer.offsets())
        if node.op_type == "MatMul":
            total = writer.after(node).add("Add", layer.result, bias)
            writer.replace(layer.result, total, old_suffix="product")
        else:
            node.resize_inputs(3)
            node.replace_input_with(2, bias)
    clean_up(model)
