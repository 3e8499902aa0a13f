"""int8 layers with fixed activation scales, written as Quantize/Dequantize pairs."""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto

from toolkit.compression.quantization.per_row import is_int8_product
from toolkit.compression.quantization.ranges import Clipping, RangeRule, Ranges
from toolkit.compression.quantization.saturation import floor_of
from toolkit.compression.quantization.weights import Rounded, RoundedWeights, round_weights
from toolkit.graph.index import Graph, attribute
from toolkit.graph.layers import find_layers
from toolkit.graph.marks import has_mark

_CLAMPS = ("Relu", "Clip")
# These only move or pick values, so their result keeps their input's scale.
_LAYOUT = ("Gather", "Reshape", "Slice", "Split", "Transpose")
_REARRANGING = ("DepthToSpace", "Reshape", "Transpose")
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MEANS = ("GlobalAveragePool", "ReduceMean")
_MAX_BIAS = 2**28
_SMALL_SHARE = 0.1


def is_int8_conv(graph: Graph, node: NodeProto) -> bool:
    if node.op_type != "Conv" or graph.float_weights(node) is None or has_mark(node, "float"):
        return False
    return all(not name or graph.is_constant(name) for name in node.input[2:])


def _after_clamp(graph: Graph, name: str) -> str:
    """A clamp is free once quantized, and what it cuts off needs no share of the 256 levels."""
    reader = graph.only_reader(name)
    return str(reader.output[0]) if reader and reader.op_type in _CLAMPS else name


def _read_by_layers(graph: Graph) -> tuple[set[str], set[str]]:
    """The tensors that any later layer depends on, and those that an int8 convolution reads.

    The second may pass through nodes that only join or move values.
    """
    inner: set[str] = set()
    read: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op_type in _WEIGHTED or not inner.isdisjoint(node.output):
            inner.update(node.input if node.op_type != "Shape" else ())
        if is_int8_conv(graph, node):
            read.add(node.input[0])
        elif not read.isdisjoint(node.output):
            if node.op_type in ("Add", "Concat"):
                read.update(node.input)
            elif node.op_type in (*_LAYOUT, *_CLAMPS, "MaxPool"):
                read.add(node.input[0])
    return inner, read


def _is_small_last_layer(graph: Graph, node: NodeProto) -> bool:
    """Whether it has few of the weights, and its result is only rearranged to make an output.

    Rounding that result would show in the answer, and OpenVINO is slow to undo it afterwards.
    ONNX Runtime then runs the layer in float, which is why it must be small.
    """
    name = node.output[0]
    while name not in graph.outputs:
        reader = graph.only_reader(name)
        if not reader or reader.op_type not in _REARRANGING:
            return False
        name = reader.output[0]
    shapes = (graph.float_weights(own) for own in graph.nodes if own.op_type == "Conv")
    total = sum(math.prod(shape) for shape in shapes if shape)
    return graph.constant(node.input[1]).size < _SMALL_SHARE * total


def _plan(graph: Graph) -> dict[str, str]:
    """Each tensor to hold in int8, and the tensor whose range sets its scale.

    A concatenation has one scale only if a convolution reads it, so a detector's boxes and scores
    never share one.
    """
    plan: dict[str, str] = {}
    inner, read = _read_by_layers(graph)
    for node in graph.nodes:
        is_wanted = node.output[0] in {"Add": inner, "Concat": read}.get(node.op_type, ())
        moves = node.op_type == "MaxPool" and len(node.output) == 1
        moves = moves or (node.op_type in _LAYOUT and node.output[0] in read)
        if is_int8_conv(graph, node):
            plan.setdefault(node.input[0], node.input[0])
            if node.output[0] not in inner and _is_small_last_layer(graph, node):
                continue
        elif moves and node.input[0] in plan:
            plan |= dict.fromkeys(node.output, plan[node.input[0]])
            continue
        elif not (is_wanted and all(name in plan for name in node.input)):
            continue
        result = _after_clamp(graph, node.output[0])
        plan[result] = result
    return plan


def tensors_to_calibrate(model: onnx.ModelProto) -> list[str]:
    return list(dict.fromkeys(_plan(Graph(model)).values()))


def int8_tensors(model: onnx.ModelProto) -> list[str]:
    """Those that are held in int8. Any of them may need its own range if a layer stays in float."""
    return list(_plan(Graph(model)))


def _reaching_outputs(graph: Graph, but_through: Container[str]) -> set[str]:
    found = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op_type not in but_through and not found.isdisjoint(node.output):
            found.update(node.input)
    return found


def range_rules(model: onnx.ModelProto) -> dict[str, RangeRule]:
    """How the range of each tensor to calibrate is chosen."""
    graph = Graph(model)
    plan = _plan(graph)
    # What reaches an output with no layer in between may hold a detector's rare high scores.
    results = _reaching_outputs(graph, (*_WEIGHTED, "Shape"))
    # A classifier averages over positions. In other models, a rare peak may be the answer.
    unaveraged = _reaching_outputs(graph, (*_MEANS, "Shape"))
    found: dict[str, Clipping] = {
        name: "outliers" if name in results else "sparing" if name in unaveraged else "free"
        for name in plan.values()
    }
    for node in graph.nodes:
        if has_mark(node, "unclipped") and node.op_type == "Conv":
            for name in (node.input[0], _after_clamp(graph, node.output[0])):
                if name in plan:
                    found[plan[name]] = "none"
    return {name: RangeRule(own, floor_of(graph, name)) for name, own in found.items()}


@dataclass(frozen=True)
class Grid:
    """The constants that say how a tensor is held in int8."""

    scale: str
    zero: str
    # Whether a Mul of ours makes the tensor, with a gain for each channel.
    has_gains: bool = False
    rule: RangeRule = field(default_factory=RangeRule)

    @classmethod
    def beside(cls, graph: Graph, name: str) -> "Grid":
        scale = graph.add_constant(f"{name}.scale", np.float32(1))
        return cls(scale, graph.add_constant(f"{name}.zero", np.uint8(0)))

    def round_trip(self, graph: Graph, name: str) -> str:
        params = [self.scale, self.zero]
        held = graph.emit("QuantizeLinear", [name, *params], graph.fresh(f"{name}.int8"))
        return graph.emit("DequantizeLinear", [held, *params], graph.fresh(f"{name}.dq"))

    def span(self, graph: Graph, low: float, high: float) -> None:
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max((high - low) / 255, 1e-8)
        graph.set_constant(self.scale, np.float32(scale))
        graph.set_constant(self.zero, np.uint8(round(-low / scale)))


def quantize_convolutions(model: onnx.ModelProto, ranges: Ranges, weight_bits: int) -> int:
    """Rewrite `model` in place. Returns how many convolutions are now int8."""
    grids, graph = hold_activations(model), Graph(model)
    for name, grid in grids.items():
        grid.span(graph, *ranges[name])
    return store_weights(model, weight_bits, {})


def hold_activations(model: onnx.ModelProto) -> dict[str, Grid]:
    """Pass tensors through int8. Returns the grids, yet to be spanned, in the graph's order."""
    graph = Graph(model)
    plan, rules = _plan(graph), range_rules(model)
    grids: dict[str, Grid] = {}
    restored: dict[str, str] = {}

    def hold_in_int8(name: str) -> None:
        if plan[name] == name:
            grids[name] = replace(Grid.beside(graph, name), rule=rules[name])
        restored[name] = grids[plan[name]].round_trip(graph, name)

    def for_float_layer(name: str) -> str:
        maker = graph.producers.get(name)
        if maker and maker.op_type in _CLAMPS:
            maker = graph.producers.get(maker.input[0])
        is_joined = maker is not None and maker.op_type in ("Add", "Concat", "MaxPool", *_LAYOUT)
        is_made_in_int8 = maker is not None and (
            is_int8_conv(graph, maker) or (is_joined and maker.input[0] in plan)
        )
        if name not in restored or not is_made_in_int8:
            return name
        # ONNX Runtime quantizes a layer by itself if it lies right between Dequantize and Quantize.
        return graph.emit("Sum", [restored[name]], graph.fresh(f"{name}.float"))

    for value in model.graph.input:
        if value.name in plan:
            hold_in_int8(value.name)
    for node in graph.nodes:
        if has_mark(node, "float") and node.op_type in _WEIGHTED:
            node.input[0] = for_float_layer(node.input[0])
        else:
            node.input[:] = [restored.get(name, name) for name in node.input]
        graph.keep(node)
        for name in node.output:
            if name in plan and graph.consumers[name]:
                hold_in_int8(name)
    graph.finish()
    return grids


def hold_product_inputs(model: onnx.ModelProto, but: Container[str]) -> dict[str, Grid]:
    """The same for what matrix products read, `but` some. Other nodes go on reading floats.

    Each first passes a Mul by ones, whose gains can even out its channels.
    """
    graph = Graph(model)
    grids: dict[str, Grid] = {}
    restored: dict[str, str] = {}
    products = {each.node.output[0]: each for each in find_layers(graph)}
    for node in graph.nodes:
        if node.output[0] in products and node.input[0] not in but and is_int8_product(graph, node):
            if (name := node.input[0]) not in restored:
                ones = np.ones(products[node.output[0]].columns, np.float32)
                gains = graph.add_constant(f"{name}.gains", ones)
                even = graph.emit("Mul", [name, gains], graph.fresh(f"{name}.even"))
                grids[even] = replace(Grid.beside(graph, even), has_gains=True)
                restored[name] = grids[even].round_trip(graph, even)
            node.input[0] = restored[name]
        graph.keep(node)
    graph.finish()
    return grids


def input_scale(graph: Graph, node: NodeProto) -> np.float32 | None:
    """The scale of a layer's input, if that is held in int8."""
    source = graph.producers.get(node.input[0])
    if not source or source.op_type != "DequantizeLinear":
        return None
    is_int8 = is_int8_conv(graph, node) or is_int8_product(graph, node)
    return np.float32(graph.constant(source.input[1]).item()) if is_int8 else None


def min_scales(bias: NDArray[Any], scale: np.float32) -> NDArray[Any]:
    """A near-dead channel's scale can be so small that its bias would overflow 32 bits."""
    floors: NDArray[Any] = np.abs(bias) / (scale * _MAX_BIAS)
    return floors


def store_weights(model: onnx.ModelProto, weight_bits: int, rounded: RoundedWeights) -> int:
    """Give integer weights to each layer whose input is held. Returns how many there are."""
    graph, count = Graph(model), 0
    for node in graph.nodes:
        if (scale := input_scale(graph, node)) is not None:
            _quantize_parameters(graph, node, scale, weight_bits, rounded.get(node.input[1]))
            count += 1
        graph.keep(node)
    graph.finish()
    return count


def _quantize_parameters(
    graph: Graph, node: NodeProto, scale: np.float32, bits: int, rounded: Rounded | None
) -> None:
    def stored(role: str, values: NDArray[Any], steps: NDArray[Any], axis: int = 0) -> str:
        stem = f"{node.output[0]}.{role}"
        inputs = [
            graph.add_constant(f"{stem}.int", values.T if axis else values),
            graph.add_constant(f"{stem}.scale", steps),
            graph.add_constant(f"{stem}.zero", np.zeros(len(values), values.dtype)),
        ]
        return graph.emit("DequantizeLinear", inputs, graph.fresh(stem), axis=axis)

    axis = int(node.op_type != "Conv" and not attribute(node, "transB", 0))
    weights = graph.constant(node.input[1]).T if axis else graph.constant(node.input[1])
    has_bias = len(node.input) > 2 and node.input[2]
    bias = graph.constant(node.input[2]) if has_bias else np.zeros(len(weights), np.float32)
    integers, scales = rounded or round_weights(weights, bits, min_scales(bias, scale))
    node.input[1:] = [stored("weight", integers.reshape(weights.shape), scales, axis)]
    if node.op_type != "MatMul":
        whole = np.rint(bias.astype(np.float64) / (scales * scale)).astype(np.int32)
        node.input.append(stored("bias", whole, scales * scale))
