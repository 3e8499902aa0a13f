"""Which activations of a convolutional model are held in int8, and how their ranges are chosen."""

import math
from collections.abc import Container

import onnx_ir as ir

from toolkit.compression.quantization.marks import has_mark
from toolkit.compression.quantization.ranges import Clipping, RangeRule
from toolkit.compression.quantization.saturation import saturation_floor
from toolkit.graph.nodes import constant, float_weights, name_of, only_consumer, operand, operands

CLAMPS = ("Relu", "Clip")
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# These only move or pick values, so their result keeps their input's scale.
_LAYOUT = ("Gather", "Reshape", "Slice", "Split", "Transpose")
_REARRANGING = ("DepthToSpace", "Reshape", "Transpose")
_MEANS = ("GlobalAveragePool", "ReduceMean")
_SMALL_SHARE = 0.1


def is_int8_conv(node: ir.Node) -> bool:
    if node.op_type != "Conv" or float_weights(node) is None or has_mark(node, "float"):
        return False
    return all(bias.is_initializer() for bias in operands(node, 2)) and not _decodes_boxes(node)


def _decodes_boxes(node: ir.Node) -> bool:
    """Whether a Conv takes the mean of a distribution over distances, as YOLOv8's last one does.

    It costs next to nothing, and in int8 it would move a box's side by up to two pixels.
    """
    source = operand(node, 0).producer()
    while source and source.op_type in _REARRANGING:
        source = operand(source, 0).producer()
    return bool(source and source.op_type == "Softmax" and constant(operand(node, 1)).shape[0] == 1)


def int8_activations(model: ir.Model) -> dict[ir.Value, ir.Value]:
    """Map each tensor to hold in int8 to the tensor whose range sets its scale.

    A concatenation has one scale only if a convolution reads it, so a detector's boxes and scores
    never share one.
    """
    plan: dict[ir.Value, ir.Value] = {}
    inner, read = _read_by_layers(model.graph)
    for node in model.graph:
        output = node.outputs[0]
        is_wanted = output in {"Add": inner, "Concat": read}.get(node.op_type, ())
        moves = node.op_type == "MaxPool" and len(node.outputs) == 1
        moves = moves or (node.op_type in _LAYOUT and output in read)
        if is_int8_conv(node):
            plan.setdefault(operand(node, 0), operand(node, 0))
            if output not in inner and _is_small_last_layer(model.graph, node):
                continue
        elif moves and operand(node, 0) in plan:
            plan |= dict.fromkeys(node.outputs, plan[operand(node, 0)])
            continue
        elif not (is_wanted and all(value in plan for value in node.inputs)):
            continue
        result = _after_clamp(output)
        plan[result] = result
    return plan


def range_rules(model: ir.Model) -> dict[str, RangeRule]:
    """Return how the range is chosen for each tensor to calibrate, by its name."""
    plan = int8_activations(model)
    # What reaches an output with no layer in between may hold a detector's rare high scores.
    results = _reaching_outputs(model.graph, (*WEIGHTED, "Shape"))
    # A classifier averages over positions. In other models, a rare peak may be the answer.
    unaveraged = _reaching_outputs(model.graph, (*_MEANS, "Shape"))
    found: dict[ir.Value, Clipping] = {
        value: "outliers" if value in results else "sparing" if value in unaveraged else "free"
        for value in plan.values()
    }
    for node in model.graph:
        if has_mark(node, "unclipped") and node.op_type == "Conv":
            for value in (operand(node, 0), _after_clamp(node.outputs[0])):
                if value in plan:
                    found[plan[value]] = "none"
    return {name_of(value): RangeRule(own, saturation_floor(value)) for value, own in found.items()}


def _after_clamp(value: ir.Value) -> ir.Value:
    """A clamp is free once quantized, and what it cuts off needs no share of the 256 levels."""
    consumer = only_consumer(value)
    return consumer.outputs[0] if consumer and consumer.op_type in CLAMPS else value


def _read_by_layers(graph: ir.Graph) -> tuple[set[ir.Value], set[ir.Value]]:
    """Return the tensors that any later layer depends on, and those that an int8 Conv reads.

    The second may pass through nodes that only join or move values.
    """
    inner: set[ir.Value] = set()
    read: set[ir.Value] = set()
    for node in reversed(graph):
        feeds_layer = node.op_type in WEIGHTED or not inner.isdisjoint(node.outputs)
        if feeds_layer and node.op_type != "Shape":
            inner.update(operands(node))
        if is_int8_conv(node):
            read.add(operand(node, 0))
        elif not read.isdisjoint(node.outputs):
            if node.op_type in ("Add", "Concat"):
                read.update(operands(node))
            elif node.op_type in (*_LAYOUT, *CLAMPS, "MaxPool"):
                read.add(operand(node, 0))
    return inner, read


def _is_small_last_layer(graph: ir.Graph, node: ir.Node) -> bool:
    """Whether a Conv has few of the weights, and its result is only rearranged to make an output.

    Rounding that result would show in the output, and OpenVINO is slow to undo it afterwards.
    ONNX Runtime then runs the layer in float, which is why it must be small.
    """
    value = node.outputs[0]
    while not value.is_graph_output():
        consumer = only_consumer(value)
        if not consumer or consumer.op_type not in _REARRANGING:
            return False
        value = consumer.outputs[0]
    shapes = (float_weights(own) for own in graph if own.op_type == "Conv")
    total = sum(math.prod(shape) for shape in shapes if shape)
    return constant(operand(node, 1)).size < _SMALL_SHARE * total


def _reaching_outputs(graph: ir.Graph, not_through: Container[str]) -> set[ir.Value]:
    found = set(graph.outputs)
    for node in reversed(graph):
        if node.op_type not in not_through and not found.isdisjoint(node.outputs):
            found.update(operands(node))
    return found
