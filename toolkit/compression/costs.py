"""What a graph costs: operations and parameters, counted; and time, modelled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
from onnx import NodeProto

from toolkit.compression.pruning.groups import Group
from toolkit.graph.index import Graph, attribute, is_op
from toolkit.graph.subgraphs import Shapes

# Time, in units of one int8 operation in a large matrix product. Every value that a layer reads or
# writes is also scaled, rounded and moved; weights come from memory; attention stays in float.
_VALUE_IN_CONV, _VALUE_IN_PRODUCT = 60, 200
_WEIGHT = 10
_ATTENTION = 3


@dataclass(frozen=True)
class Term:
    """A cost that shrinks in step with each of `groups`, and vanishes with any of `needs`."""

    flops: float
    time: float
    groups: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()


def node_flops(node: NodeProto, shapes: Shapes) -> int:
    """A multiplication and an addition count as two."""
    if not is_op(node, "Attention", "Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"):
        return 0
    first, second, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
    if node.op_type == "Attention":
        return 2 * (math.prod(first) + math.prod(result)) * second[-2]
    if node.op_type.startswith("Conv"):
        places = result if node.op_type == "Conv" else first
        return 2 * math.prod(places) * math.prod(second[1:])
    return 2 * math.prod(result) * first[0 if attribute(node, "transA", 0) else -1]


def count_flops(graph: Graph, shapes: Shapes) -> int:
    return sum(node_flops(node, shapes) for node in graph.nodes)


def count_parameters(model: onnx.ModelProto) -> int:
    floats = (t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT)
    return sum(math.prod(tensor.dims) for tensor in floats)


def cost_terms(graph: Graph, shapes: Shapes, groups: Sequence[Group]) -> Iterator[Term]:
    inside = {name: group.name for group in groups for name in group.between}
    writes = {layer.node.output[0]: group.name for group in groups for layer in group.producers}
    reads = {layer.node.output[0]: group.name for group in groups for layer in group.consumers}
    for node in graph.nodes:
        name, flops = node.output[0], node_flops(node, shapes)
        if not flops:
            continue
        if name in inside:
            yield Term(flops, _ATTENTION * flops, (inside[name],))
            continue
        read, written = (tuple(filter(None, [side.get(name)])) for side in (reads, writes))
        source, weights, result = (math.prod(shapes[own]) for own in (*node.input[:2], name))
        value = _VALUE_IN_CONV if node.op_type == "Conv" else _VALUE_IN_PRODUCT
        yield Term(flops, flops + _WEIGHT * weights, read + written)
        yield Term(0, value * source / len(graph.consumers[node.input[0]]), read, written)
        yield Term(0, value * result, written, read)
