"""int8 layers with fixed activation scales, written as Quantize/Dequantize (QDQ) pairs."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit.compression.quantization.marks import has_mark
from toolkit.compression.quantization.per_row import is_int8_matmul
from toolkit.compression.quantization.placement import (
    CLAMPS,
    WEIGHTED,
    int8_activations,
    is_int8_conv,
    range_rules,
)
from toolkit.compression.quantization.ranges import RangeRule
from toolkit.compression.quantization.weights import Rounded, RoundedWeights, round_weights
from toolkit.graph.layers import find_layers
from toolkit.graph.nodes import (
    attribute,
    constant,
    name_of,
    operand,
    optional_operand,
    set_constant,
)
from toolkit.graph.writer import GraphWriter, clean_up, replace_inputs

_MAX_BIAS = 2**28


@dataclass(frozen=True)
class QuantizationParameters:
    """The initializers that say how an activation is held in int8."""

    scale: ir.Value
    zero_point: ir.Value
    rule: RangeRule
    # Whether a Mul of ours makes the tensor, with a gain for each channel.
    has_gains: bool

    def set_range(self, low: float, high: float) -> None:
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max((high - low) / 255, 1e-8)
        set_constant(self.scale, np.float32(scale))
        set_constant(self.zero_point, np.uint8(round(-low / scale)))


def _new_parameters(
    writer: GraphWriter, value: ir.Value, rule: RangeRule, *, has_gains: bool = False
) -> QuantizationParameters:
    scale = writer.initializer(f"{value.name}.scale", np.float32(1))
    zero_point = writer.initializer(f"{value.name}.zero", np.uint8(0))
    return QuantizationParameters(scale, zero_point, rule, has_gains)


def _write_qdq(
    writer: GraphWriter, value: ir.Value, parameters: QuantizationParameters
) -> ir.Value:
    arguments = parameters.scale, parameters.zero_point
    quantized = writer.add("QuantizeLinear", value, *arguments, name=f"{value.name}.int8")
    return writer.add("DequantizeLinear", quantized, *arguments, name=f"{value.name}.dq")


def quantize_activations(model: ir.Model) -> dict[ir.Value, QuantizationParameters]:
    """Put QDQ pairs around the convolutions. Return their parameters, whose ranges are not set."""
    writer, plan, rules = GraphWriter(model), int8_activations(model), range_rules(model)
    nodes = list(model.graph)
    parameters: dict[ir.Value, QuantizationParameters] = {}
    dequantized: dict[ir.Value, ir.Value] = {}

    def quantize(value: ir.Value) -> None:
        if value not in plan or not value.uses():
            return
        if plan[value] is value:
            parameters[value] = _new_parameters(writer, value, rules[name_of(value)])
        dequantized[value] = _write_qdq(writer, value, parameters[plan[value]])

    writer.before(nodes[0])
    for value in model.graph.inputs:
        quantize(value)
    for node in nodes:
        if not (has_mark(node, "float") and node.op_type in WEIGHTED):
            replace_inputs(node, dequantized)
        elif (source := operand(node, 0)) in dequantized and _comes_from_int8_conv(source):
            # ONNX Runtime quantizes a layer that lies right between Dequantize and Quantize.
            copy = writer.before(node).add("Sum", dequantized[source], name=f"{source.name}.float")
            node.replace_input_with(0, copy)
        writer.after(node)
        for value in node.outputs:
            quantize(value)
    clean_up(model)
    return parameters


def _comes_from_int8_conv(value: ir.Value) -> bool:
    node = value.producer()
    if node and node.op_type in CLAMPS:
        node = operand(node, 0).producer()
    return node is not None and is_int8_conv(node)


def quantize_matmul_inputs(
    model: ir.Model, skip: Container[str]
) -> dict[ir.Value, QuantizationParameters]:
    """Put a QDQ pair before each matmul, unless its input is in `skip`. Other nodes read floats.

    Each input first passes a Mul by ones, whose gains can equalize its channels.
    """
    writer = GraphWriter(model)
    parameters: dict[ir.Value, QuantizationParameters] = {}
    dequantized: dict[ir.Value, ir.Value] = {}
    for layer in find_layers(model):
        source = layer.source
        if source.name in skip or not is_int8_matmul(layer.node):
            continue
        if source not in dequantized:
            gains = writer.initializer(f"{source.name}.gains", np.ones(layer.columns, np.float32))
            scaled = writer.before(layer.node).add("Mul", source, gains, name=f"{source.name}.even")
            parameters[scaled] = _new_parameters(writer, scaled, RangeRule(), has_gains=True)
            dequantized[source] = _write_qdq(writer, scaled, parameters[scaled])
        layer.node.replace_input_with(0, dequantized[source])
    return parameters


def input_scale(node: ir.Node) -> np.float32 | None:
    """Return the scale of a layer's input, if that is held in int8."""
    source = operand(node, 0).producer() if is_int8_conv(node) or is_int8_matmul(node) else None
    if not source or source.op_type != "DequantizeLinear":
        return None
    return np.float32(constant(operand(source, 1)).item())


def min_scales(bias: NDArray[Any], scale: np.float32) -> NDArray[Any]:
    """Return the smallest weight scales at which a nearly dead channel's bias fits 32 bits."""
    floors: NDArray[Any] = np.abs(bias) / (scale * _MAX_BIAS)
    return floors


def quantize_weights(model: ir.Model, bits: int, rounded: RoundedWeights) -> int:
    """Give integer weights to each layer whose input is held in int8, and return their number."""
    writer, count = GraphWriter(model), 0
    for node in list(model.graph):
        if (scale := input_scale(node)) is not None:
            _quantize_layer(writer.before(node), node, scale, bits, rounded.get(operand(node, 1)))
            count += 1
    clean_up(model)
    return count


def _quantize_layer(
    writer: GraphWriter, node: ir.Node, scale: np.float32, bits: int, rounded: Rounded | None
) -> None:
    def dequantized(role: str, values: NDArray[Any], steps: NDArray[Any], axis: int) -> ir.Value:
        stem = f"{node.outputs[0].name}.{role}"
        inputs = [
            writer.initializer(f"{stem}.int", values.T if axis else values),
            writer.initializer(f"{stem}.scale", steps),
            writer.initializer(f"{stem}.zero", np.zeros(len(values), values.dtype)),
        ]
        return writer.add("DequantizeLinear", *inputs, name=stem, axis=axis)

    axis = int(node.op_type != "Conv" and not attribute(node, "transB", 0))
    weights = constant(operand(node, 1)).T if axis else constant(operand(node, 1))
    given_bias = optional_operand(node, 2)
    bias = constant(given_bias) if given_bias else np.zeros(len(weights), np.float32)
    integers, scales = rounded or round_weights(weights, bits, min_scales(bias, scale))
    node.replace_input_with(1, dequantized("weight", integers.reshape(weights.shape), scales, axis))
    if node.op_type != "MatMul":
        whole = np.rint(bias.astype(np.float64) / (scales * scale)).astype(np.int32)
        node.resize_inputs(3)
        node.replace_input_with(2, dequantized("bias", whole, scales * scale, 0))
