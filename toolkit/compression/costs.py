"""What a graph costs: its operations and parameters, and an estimate of its time.

The graph's shapes must have been traced.
"""

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from toolkit.compression.pruning.groups import Group
from toolkit.compression.pruning.plan import Cost
from toolkit.graph.nodes import attribute, is_op, operand
from toolkit.graph.runtime import shape_of

# Time, in units of one int8 operation in a large matmul. Every value that a layer reads or writes
# is also scaled, rounded and moved; weights come from memory; attention stays in float.
_VALUE_IN_CONV, _VALUE_IN_MATMUL = 60, 200
_WEIGHT = 10
_ATTENTION = 3


def node_flops(node: ir.Node) -> int:
    """Count a node's operations, with a multiplication and an addition as two."""
    if not is_op(node, "Attention", "Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"):
        return 0
    first, second, result = _shapes(node)
    if node.op_type == "Attention":
        return 2 * (math.prod(first) + math.prod(result)) * second[-2]
    if node.op_type.startswith("Conv"):
        places = result if node.op_type == "Conv" else first
        return 2 * math.prod(places) * math.prod(second[1:])
    return 2 * math.prod(result) * first[0 if attribute(node, "transA", 0) else -1]


def _shapes(node: ir.Node) -> list[tuple[int, ...]]:
    return [shape_of(value) for value in (operand(node, 0), operand(node, 1), node.outputs[0])]


def count_flops(model: ir.Model) -> int:
    return sum(map(node_flops, model.graph))


def count_parameters(model: ir.Model) -> int:
    tensors = model.graph.initializers.tensors()
    return sum(tensor.size for tensor in tensors if tensor.dtype == ir.DataType.FLOAT)


def costs_by_group(model: ir.Model, groups: Sequence[Group]) -> Iterator[Cost]:
    """Yield the parts of the model's cost, each with the groups that it shrinks with."""
    inside = {node: (group.name,) for group in groups for node in group.between}
    writes = {layer.node: (group.name,) for group in groups for layer in group.producers}
    reads = {layer.node: (group.name,) for group in groups for layer in group.consumers}
    for node in model.graph:
        if not (flops := node_flops(node)):
            continue
        if node in inside:
            yield Cost(flops, _ATTENTION * flops, inside[node])
            continue
        read, written = reads.get(node, ()), writes.get(node, ())
        source, weights, result = map(math.prod, _shapes(node))
        value = _VALUE_IN_CONV if node.op_type == "Conv" else _VALUE_IN_MATMUL
        yield Cost(flops, flops + _WEIGHT * weights, read + written)
        yield Cost(0, value * source / len(operand(node, 0).uses()), read, written)
        yield Cost(0, value * result, written, read)
