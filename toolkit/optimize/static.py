"""int8 convolutions with fixed activation scales, written as Quantize/Dequantize pairs."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import NodeProto

from toolkit.optimize.graph import Graph
from toolkit.optimize.weights import round_weights

Ranges = Mapping[str, tuple[float, float]]

_CLAMPS = ("Relu", "Clip")
_MAX_BIAS = 2**30


def _is_int8_conv(graph: Graph, node: NodeProto) -> bool:
    if node.op_type != "Conv" or graph.float_weights(node) is None:
        return False
    return all(not name or graph.is_constant(name) for name in node.input[2:])


def _after_clamp(graph: Graph, name: str) -> str:
    """A clamp is free once quantized, and what it cuts off needs no share of the 256 levels."""
    readers = graph.consumers[name]
    if len(readers) == 1 and readers[0].op_type in _CLAMPS and name not in graph.outputs:
        return str(readers[0].output[0])
    return name


def _plan(graph: Graph) -> dict[str, str]:
    """Each tensor to hold in int8, and the tensor whose range sets its scale."""
    plan: dict[str, str] = {}
    for node in graph.nodes:
        joins = node.op_type in ("Add", "Concat") and all(name in plan for name in node.input)
        if _is_int8_conv(graph, node):
            plan.setdefault(node.input[0], node.input[0])
        elif node.op_type == "MaxPool" and node.input[0] in plan and len(node.output) == 1:
            plan[node.output[0]] = plan[node.input[0]]
            continue
        elif not joins:
            continue
        result = _after_clamp(graph, node.output[0])
        plan[result] = result
    return plan


def tensors_to_calibrate(model: onnx.ModelProto) -> list[str]:
    return list(dict.fromkeys(_plan(Graph(model)).values()))


def scale_and_zero(low: float, high: float) -> tuple[np.float32, np.uint8]:
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max((high - low) / 255, 1e-8)
    return np.float32(scale), np.uint8(round(-low / scale))


def quantize_convolutions(model: onnx.ModelProto, ranges: Ranges, weight_bits: int) -> int:
    """Rewrite `model` in place. Returns how many convolutions are now int8."""
    graph = Graph(model)
    plan = _plan(graph)
    restored: dict[str, str] = {}

    def hold_in_int8(name: str) -> None:
        scale, zero = scale_and_zero(*ranges[plan[name]])
        params = [
            graph.add_constant(f"{name}.scale", scale),
            graph.add_constant(f"{name}.zero", zero),
        ]
        held = graph.emit("QuantizeLinear", [name, *params], graph.fresh(f"{name}.int8"))
        restored[name] = graph.emit("DequantizeLinear", [held, *params], graph.fresh(f"{name}.dq"))

    for value in model.graph.input:
        if value.name in plan:
            hold_in_int8(value.name)
    count = 0
    for node in graph.nodes:
        if _is_int8_conv(graph, node):
            input_scale, _ = scale_and_zero(*ranges[plan[node.input[0]]])
            _quantize_parameters(graph, node, input_scale, weight_bits)
            count += 1
        node.input[:] = [restored.get(name, name) for name in node.input]
        graph.keep(node)
        for name in node.output:
            if name in plan and graph.consumers[name]:
                hold_in_int8(name)
    graph.finish()
    return count


def _quantize_parameters(graph: Graph, conv: NodeProto, input_scale: np.float32, bits: int) -> None:
    weights = graph.constant(conv.input[1])
    has_bias = len(conv.input) > 2 and conv.input[2]
    bias = graph.constant(conv.input[2]) if has_bias else np.zeros(len(weights), np.float32)
    # A near-dead channel's scale can be so small that its bias would overflow 32 bits.
    integers, scales = round_weights(weights, bits, np.abs(bias) / (input_scale * _MAX_BIAS))
    bias_scales = scales * input_scale
    whole_bias = np.rint(bias.astype(np.float64) / bias_scales).astype(np.int32)
    del conv.input[1:]
    for role, values, steps in (("weight", integers, scales), ("bias", whole_bias, bias_scales)):
        stem = f"{conv.output[0]}.{role}"
        inputs = [
            graph.add_constant(f"{stem}.int", values),
            graph.add_constant(f"{stem}.scale", steps),
            graph.add_constant(f"{stem}.zero", np.zeros(len(values), values.dtype)),
        ]
        conv.input.append(graph.emit("DequantizeLinear", inputs, graph.fresh(stem), axis=0))
