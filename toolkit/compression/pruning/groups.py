"""Dependency analysis: which channels can go, and which tensors must then shrink together.

A layer's output channels are followed through every node that treats channels apart, to the
layers that read them. Sums join the channels of several layers into one group. A group that meets
any other node, or is an output of the model, stays whole. The graph's shapes must have been traced.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from toolkit.graph.layers import Layer, find_layers
from toolkit.graph.nodes import attribute, constant, is_op, only_consumer, operand, operands
from toolkit.graph.optimizations.attention import MASK_INPUT, is_per_head
from toolkit.graph.runtime import shape_of

# Scaling a channel before these scales it after them.
_HOMOGENEOUS = ("Dropout", "Identity", "LeakyRelu", "Relu")
_UNARY = (
    *("Abs", "Cast", "Celu", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish"),
    *("Mish", "Neg", "Selu", "Sigmoid", "Softplus", "Sqrt", "Swish", "Tanh"),
)
_BINARY = ("Add", "Div", "Max", "Min", "Mul", "PRelu", "Pow", "Sub")
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")

# A tensor, and the axis on which it has a group's channels.
_Channels = tuple[ir.Value, int]


@dataclass(eq=False)
class Group:
    """Channels that can only be removed from all of these layers and tensors at once."""

    width: int
    producers: list[Layer] = field(default_factory=list)
    consumers: list[Layer] = field(default_factory=list)
    # Each tensor that has these channels, and their axis in it.
    tensors: dict[ir.Value, int] = field(default_factory=dict)
    # The nodes between the producers and the consumers.
    between: set[ir.Node] = field(default_factory=set)
    # Their constants that have a value for each channel: the node, the input's index, and the axis.
    constants: list[tuple[ir.Node, int, int]] = field(default_factory=list)
    # How many channels go together, as those of one attention head do.
    unit: int = 1
    # Whether a channel can be scaled in the producers, and back in the consumers.
    is_homogeneous: bool = True

    @property
    def name(self) -> str:
        return self.producers[0].name

    @property
    def units(self) -> int:
        return self.width // self.unit

    @property
    def kind(self) -> str:
        return "heads" if self.unit > 1 else "channels" if self.producers[0].is_conv else "neurons"


class Residual(NamedTuple):
    """The sum that alone reads a layer's result, and which input is its other term."""

    node: ir.Node
    other_input: int


def find_groups(model: ir.Model, *, depthwise: bool = False) -> list[Group]:
    """Return the groups in graph order. With `depthwise`, such convolutions separate groups."""
    layers = find_layers(model, depthwise=depthwise)
    order = {layer: index for index, layer in enumerate(layers)}
    by_result = {layer.result: layer for layer in layers}
    by_node = {layer.node: layer for layer in layers}
    groups, seen = [], set[ir.Value]()
    for layer in layers:
        if layer.result not in seen:
            group = Group(layer.outputs)
            is_closed = _flood(group, layer, by_result, by_node)
            seen.update(group.tensors)
            group.producers.sort(key=order.__getitem__)
            group.consumers.sort(key=order.__getitem__)
            if is_closed and group.consumers:
                groups.append(group)
    return groups


def residual_of(layer: Layer) -> Residual | None:
    node = only_consumer(layer.result)
    if not is_op(node, "Add"):
        return None
    index = 1 - node.inputs.index(layer.result)
    other = operand(node, index)
    is_alike = not other.is_initializer() and shape_of(other) == shape_of(layer.result)
    return Residual(node, index) if is_alike else None


def _channel_axis(layer: Layer, value: ir.Value) -> int:
    return 1 if layer.is_conv else len(shape_of(value)) - 1


def _flood(
    group: Group, start: Layer, by_result: dict[ir.Value, Layer], by_node: dict[ir.Node, Layer]
) -> bool:
    """Fill `group` outwards from a layer's result. Return whether every path ended in a layer."""
    pending = [(start.result, _channel_axis(start, start.result))]
    while pending:
        value, axis = pending.pop()
        if value in group.tensors:
            if group.tensors[value] != axis:
                return False
            continue
        group.tensors[value] = axis
        if value.is_graph_output() or (producer := value.producer()) is None:
            return False
        if shape_of(value)[axis : axis + 1] != (group.width,):
            return False
        neighbours = [(producer, by_result.get(value), group.producers)]
        neighbours += [(node, by_node.get(node), group.consumers) for node in value.consumers()]
        for node, layer, found in neighbours:
            if layer:
                if axis != _channel_axis(layer, value):
                    return False
                found.append(layer)
            elif node not in group.between:
                if not (linked := _pass_through(group, node, value, axis)):
                    return False
                pending += linked
    return True


def _pass_through(group: Group, node: ir.Node, value: ir.Value, axis: int) -> list[_Channels]:
    """Return the node's tensors that have the channels too, or none if it mixes channels."""
    rank, result = len(shape_of(value)), node.outputs[0]
    if is_op(node, "Shape"):
        axes_read = range(rank)[attribute(node, "start", 0) : attribute(node, "end", rank)]
        return [] if axis in axes_read else [(value, axis)]
    if len(node.outputs) > 1 or not shape_of(result) or not node.inputs:
        return []
    linked = [(operand(node, 0), axis), (result, axis)]
    if is_op(node, *_BINARY):
        linked = _broadcast(group, node, axis - rank)
    elif is_op(node, "Attention"):
        heads, masks = attribute(node, "q_num_heads", 0), operands(node, MASK_INPUT)
        if (rank, axis) != (3, 2) or heads != attribute(node, "kv_num_heads", 0):
            return []
        if any(map(is_per_head, masks)) or node.inputs[MASK_INPUT + 1 :] or group.unit > 1:
            return []
        group.unit, group.is_homogeneous = group.width // heads, False
        linked = [(own, axis) for own in (*operands(node)[:MASK_INPUT], result)]
    elif value not in (node.inputs[0], result):
        return []
    elif is_op(node, *_UNARY):
        group.is_homogeneous = False
    elif axis == 1 and _is_depthwise(node, group.width):
        group.constants += [(node, at, 0) for at, own in enumerate(node.inputs) if at and own]
        group.is_homogeneous = False
    elif not is_op(node, *_HOMOGENEOUS) and not (axis == 1 and _keeps_channels(node)):
        return []
    group.between.add(node)
    return linked


def _broadcast(group: Group, node: ir.Node, axis_from_end: int) -> list[_Channels]:
    linked = []
    for index, value in enumerate([*operands(node), node.outputs[0]]):
        shape = shape_of(value)
        axis = len(shape) + axis_from_end
        if axis < 0 or shape[axis] == 1:
            continue
        if value.is_initializer():
            group.constants.append((node, index, axis))
        else:
            linked.append((value, axis))
    group.is_homogeneous &= (node.op_type, len(linked)) in (("Add", 3), ("PRelu", 2))
    return linked


def _is_depthwise(node: ir.Node, width: int) -> bool:
    is_conv = is_op(node, "Conv") and attribute(node, "group", 1) == width
    has_constants = all(value.is_initializer() for value in operands(node, 1))
    return has_constants and (is_conv or is_op(node, "BatchNormalization"))


def _keeps_channels(node: ir.Node) -> bool:
    """Whether a node works only on the axes after the batch and the channels."""
    before, after = shape_of(operand(node, 0)), shape_of(node.outputs[0])
    if is_op(node, "ReduceMean", "ReduceMax"):
        given = [constant(value) for value in operands(node, 1) if value.is_initializer()]
        axes = given[0].tolist() if given else attribute(node, "axes", [0])
        return all(own % len(before) > 1 for own in axes)
    if is_op(node, "Flatten", "Reshape", "Squeeze"):
        return after == before[:2] and set(before[2:]) <= {1}
    return is_op(node, *_POOLS)
