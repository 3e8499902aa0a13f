"""Dependency analysis: which channels can go, and which tensors must then shrink together.

A layer's output channels are followed through every node that treats channels apart, to the
layers that read them. Sums join the channels of several layers into one group. A group that meets
any other node, or is an output of the model, stays whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from onnx import NodeProto

from toolkit.graph.index import Graph, attribute, is_op
from toolkit.graph.layers import Layer, find_layers
from toolkit.graph.subgraphs import Shapes

# Scaling a channel before these scales it after them.
_HOMOGENEOUS = ("Dropout", "Identity", "LeakyRelu", "Relu")
_UNARY = (
    *("Abs", "Cast", "Celu", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish"),
    *("Mish", "Neg", "Selu", "Sigmoid", "Softplus", "Sqrt", "Swish", "Tanh"),
)
_BINARY = ("Add", "Div", "Max", "Min", "Mul", "PRelu", "Pow", "Sub")
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")


@dataclass(eq=False)
class Group:
    width: int
    producers: list[Layer] = field(default_factory=list)
    consumers: list[Layer] = field(default_factory=list)
    # Each tensor that has these channels, and their axis in it.
    tensors: dict[str, int] = field(default_factory=dict)
    # The nodes between, by first output; and their constants that have a value for each channel.
    between: dict[str, NodeProto] = field(default_factory=dict)
    constants: list[tuple[NodeProto, int, int]] = field(default_factory=list)
    # The channels that go together: those of one attention head.
    unit: int = 1
    # Whether a channel can be scaled in the producers, and back in the consumers.
    is_homogeneous: bool = True

    @property
    def name(self) -> str:
        return self.producers[0].result

    @property
    def units(self) -> int:
        return self.width // self.unit


def find_groups(graph: Graph, shapes: Shapes, *, depthwise: bool = False) -> list[Group]:
    """In the order of their first producers. `depthwise` convolutions may end and start groups."""
    layers = find_layers(graph, depthwise=depthwise)
    order = {layer: index for index, layer in enumerate(layers)}
    tracer = _Tracer(graph, shapes, layers)
    groups, seen = [], set[str]()
    for layer in layers:
        if layer.result not in seen:
            group = Group(layer.outputs)
            is_closed = tracer.fill(group, layer.result, _channel_axis(layer, shapes[layer.result]))
            seen.update(group.tensors)
            group.producers.sort(key=order.__getitem__)
            group.consumers.sort(key=order.__getitem__)
            if is_closed and group.consumers:
                groups.append(group)
    return groups


def residual_of(graph: Graph, shapes: Shapes, layer: Layer) -> tuple[NodeProto, int] | None:
    """The sum that alone reads a layer's result, and the place of its other, equal-sized term."""
    node = graph.only_reader(layer.result)
    if not (node and is_op(node, "Add")):
        return None
    other = 1 - list(node.input).index(layer.result)
    name = node.input[other]
    return (
        (node, other)
        if not graph.is_constant(name) and shapes[name] == shapes[layer.result]
        else None
    )


def _channel_axis(layer: Layer, shape: tuple[int, ...]) -> int:
    return 1 if layer.is_conv else len(shape) - 1


class _Tracer:
    def __init__(self, graph: Graph, shapes: Shapes, layers: list[Layer]) -> None:
        self._graph, self._shapes = graph, shapes
        self._makers = {layer.result: layer for layer in layers}
        self._readers = {layer.node.output[0]: layer for layer in layers}

    def fill(self, group: Group, start: str, start_axis: int) -> bool:
        """Flood `group` from a tensor. Returns whether every path ended in a layer."""
        graph, pending = self._graph, [(start, start_axis)]
        while pending:
            name, axis = pending.pop()
            if name in group.tensors:
                if group.tensors[name] != axis:
                    return False
                continue
            group.tensors[name] = axis
            shape = self._shapes.get(name, ())
            if name in graph.outputs or name not in graph.producers:
                return False
            if shape[axis : axis + 1] != (group.width,):
                return False
            ends = [(graph.producers[name], self._makers.get(name), group.producers)]
            ends += [
                (n, self._readers.get(n.output[0]), group.consumers) for n in graph.consumers[name]
            ]
            for node, layer, found in ends:
                if layer:
                    if axis != _channel_axis(layer, shape):
                        return False
                    found.append(layer)
                elif node.output[0] not in group.between:
                    linked = list(self._through(group, node, name, axis))
                    if not linked:
                        return False
                    pending += linked
        return True

    def _through(
        self, group: Group, node: NodeProto, name: str, axis: int
    ) -> Iterator[tuple[str, int]]:
        """The node's tensors that have the channels too. None, if it mixes channels."""
        shapes, rank = self._shapes, len(self._shapes[name])
        if is_op(node, "Shape"):
            if axis not in range(rank)[attribute(node, "start", 0) : attribute(node, "end", rank)]:
                yield name, axis
            return
        source, result = node.input[0] if node.input else "", node.output[0]
        if len(node.output) > 1 or result not in shapes:
            return
        linked = [(source, axis), (result, axis)]
        if is_op(node, *_BINARY):
            linked = self._broadcast(group, node, axis - rank)
        elif is_op(node, "Attention"):
            heads = attribute(node, "q_num_heads", 0)
            per_head_mask = any(shapes[mask][-3:-2] not in ((), (1,)) for mask in node.input[3:4])
            if (rank, axis) != (3, 2) or heads != attribute(node, "kv_num_heads", 0):
                return
            if per_head_mask or node.input[4:] or group.unit > 1:
                return
            group.unit, group.is_homogeneous = group.width // heads, False
            linked = [(own, axis) for own in (*node.input[:3], result)]
        elif name not in (source, result):
            return
        elif is_op(node, *_UNARY):
            group.is_homogeneous = False
        elif axis == 1 and self._is_depthwise(node, group.width):
            group.constants += [
                (node, place, 0) for place, own in enumerate(node.input) if place and own
            ]
            group.is_homogeneous = False
        elif not is_op(node, *_HOMOGENEOUS) and not (axis == 1 and self._keeps_channels(node)):
            return
        group.between[result] = node
        yield from linked

    def _broadcast(self, group: Group, node: NodeProto, from_end: int) -> list[tuple[str, int]]:
        linked = []
        for place, name in [*enumerate(node.input), (-1, node.output[0])]:
            shape = self._shapes[name]
            axis = len(shape) + from_end
            if axis < 0 or shape[axis] == 1:
                continue
            if self._graph.is_constant(name):
                group.constants.append((node, place, axis))
            else:
                linked.append((name, axis))
        group.is_homogeneous &= (node.op_type, len(linked)) in (("Add", 3), ("PRelu", 2))
        return linked

    def _is_depthwise(self, node: NodeProto, width: int) -> bool:
        if not all(self._graph.is_constant(name) for name in node.input[1:] if name):
            return False
        is_conv = is_op(node, "Conv") and attribute(node, "group", 1) == width
        return is_conv or is_op(node, "BatchNormalization")

    def _keeps_channels(self, node: NodeProto) -> bool:
        """Whether it works only on the axes after the batch and the channels."""
        before, after = self._shapes[node.input[0]], self._shapes[node.output[0]]
        if is_op(node, "ReduceMean", "ReduceMax"):
            given = [self._graph.constant(n) for n in node.input[1:] if self._graph.is_constant(n)]
            axes = given[0].tolist() if given else attribute(node, "axes", [0])
            return all(own % len(before) > 1 for own in axes)
        if is_op(node, "Flatten", "Reshape", "Squeeze"):
            return after == before[:2] and set(before[2:]) <= {1}
        return is_op(node, *_POOLS)
