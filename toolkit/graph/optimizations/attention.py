"""Attention fusion: each attention, however it was exported, becomes one ONNX `Attention` node.

Exporters differ in how they split and merge heads, so those nodes are not matched by pattern. The
model is run, and the values that reach a softmax are compared with what the projections gave.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.graph.layers import Layer, find_layers
from toolkit.graph.nodes import attribute, constant, is_op, operand, operands
from toolkit.graph.runtime import evaluate, shape_of, trace_shapes
from toolkit.graph.writer import GraphWriter, clean_up

OPSET = 23
# The position of the mask among an Attention node's inputs.
MASK_INPUT = 3

_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_NO_OPS = ("Cast", "Dropout", "Identity")


@dataclass(frozen=True)
class _Candidate:
    """Nodes that are wired like an attention."""

    # For query, key and value: the projection, and its result once split into heads.
    layers: tuple[Layer, ...]
    split: tuple[ir.Value, ...]
    # What lies between the scores and the softmax: scalar factors, then a mask.
    factors: tuple[ir.Node, ...]
    mask: tuple[ir.Node, ir.Value] | None
    # The result, before and after its heads are merged.
    context: ir.Value
    merged: ir.Value

    def values_to_compare(self) -> list[ir.Value]:
        projected = (layer.result for layer in self.layers)
        factors = (operand(node, 1) for node in self.factors)
        return [*self.split, self.context, self.merged, *projected, *factors]


@dataclass(frozen=True)
class _Attention:
    """A candidate that computes an attention, as its values show."""

    nodes: _Candidate
    heads: int
    width: int
    scale: float
    # Where query, key and value start among their layers' outputs, as one layer may make them all.
    offsets: tuple[int, ...]


def fuse_attention(model: ir.Model, inputs: Tensors) -> int:
    """Fuse the attentions in a model of opset 23 or later, and return their number."""
    trace_shapes(model, inputs)
    layers = {layer.result: layer for layer in find_layers(model)}
    softmaxes = (node for node in model.graph if is_op(node, "Softmax"))
    candidates = [own for node in softmaxes if (own := _candidate_around(node, layers))]
    arrays = evaluate(model, inputs, [v for own in candidates for v in own.values_to_compare()])
    found = {own.merged: match for own in candidates if (match := _confirmed(own, arrays))}
    writer, masks = GraphWriter(model), dict[tuple[ir.Value, int], ir.Value]()
    for node in list(model.graph):
        if match := found.get(node.outputs[0]):
            _write_attention(writer.before(node), match, masks)
    clean_up(model)
    return len(found)


def is_per_head(mask: ir.Value) -> bool:
    """Whether a mask or a bias differs between heads, so that it would be pruned with them."""
    return shape_of(mask)[-3:-2] not in ((), (1,))


def _candidate_around(softmax: ir.Node, layers: Mapping[ir.Value, Layer]) -> _Candidate | None:
    scores = shape_of(operand(softmax, 0))
    if len(scores) != 4 or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    node, mask, factors = operand(softmax, 0).producer(), None, []
    if is_op(node, "Where") and _is_scalar(operand(node, 1)):
        mask, node = (node, operand(node, 0)), operand(node, 2).producer()
    elif is_op(node, "Add"):
        added, unmasked = sorted(operands(node), key=lambda value: shape_of(value) == scores)
        mask, node = (node, added), unmasked.producer()
    if mask and is_per_head(mask[1]):
        return None
    while node and _is_scaling(node):
        factors.append(node)
        node = operand(node, 0).producer()
    weighted_sum = _matmul_weighted_by(softmax.outputs[0])
    if not (is_op(node, "MatMul") and weighted_sum):
        return None

    merged = context = weighted_sum.outputs[0]
    while len(shape_of(merged)) != 3 and (consumer := _data_consumer(merged)):
        if not is_op(consumer, "Transpose", "Reshape", "Identity"):
            return None
        merged = consumer.outputs[0]
    split = (*operands(node), operand(weighted_sum, 1))
    projections = tuple(layer for value in split if (layer := _projection_of(value, layers)))
    if len(projections) < 3 or any(shape_of(value)[:2] != scores[:2] for value in split):
        return None
    return _Candidate(projections, split, tuple(factors), mask, context, merged)


def _is_scalar(value: ir.Value) -> bool:
    return set(shape_of(value)) <= {1}


def _is_scaling(node: ir.Node) -> bool:
    return is_op(node, "Mul", "Div") and _is_scalar(operand(node, 1))


def _data_consumer(value: ir.Value) -> ir.Node | None:
    nodes = [use.node for use in value.uses() if not is_op(use.node, "Shape", "IsNaN")]
    return nodes[0] if len(nodes) == 1 else None


def _matmul_weighted_by(weights: ir.Value) -> ir.Node | None:
    while node := _data_consumer(weights):
        if is_op(node, "MatMul"):
            return node if node.inputs[0] is weights else None
        guards_nan = is_op(node, "Where") and is_op(operand(node, 0).producer(), "IsNaN")
        if not (guards_nan or is_op(node, *_NO_OPS)):
            break
        weights = node.outputs[0]
    return None


def _projection_of(value: ir.Value, layers: Mapping[ir.Value, Layer]) -> Layer | None:
    """Return the layer whose result is only scaled and rearranged to give `value`."""
    while value not in layers:
        node = value.producer()
        if not node or not (_is_scaling(node) or is_op(node, *_MOVES)):
            return None
        value = operand(node, 0)
    layer = layers[value]
    return layer if len(shape_of(value)) == 3 and layer.node.op_type == "MatMul" else None


def _confirmed(nodes: _Candidate, arrays: Mapping[ir.Value, NDArray[Any]]) -> _Attention | None:
    def merge(heads: NDArray[Any]) -> NDArray[Any]:
        return heads.transpose(0, 2, 1, 3).reshape(len(heads), heads.shape[2], -1)

    query, key, value = (arrays[own] for own in nodes.split)
    if not np.array_equal(merge(arrays[nodes.context]), arrays[nodes.merged]):
        return None
    matches = [
        match
        for layer, heads in zip(nodes.layers, (query, key.swapaxes(2, 3), value), strict=True)
        if (match := _find_columns(arrays[layer.result], merge(heads)))
    ]
    if len(matches) < 3 or query.shape[3] != value.shape[3]:
        return None
    offsets, (query_scale, key_scale, value_scale) = zip(*matches, strict=True)
    scale = query_scale * key_scale
    for factor in nodes.factors:
        scale *= arrays[operand(factor, 1)].item() ** (1 if factor.op_type == "Mul" else -1)
    if abs(value_scale - 1) > 1e-5 or not scale > 0:
        return None
    return _Attention(nodes, query.shape[1], query.shape[1] * query.shape[3], scale, offsets)


def _find_columns(projected: NDArray[Any], merged: NDArray[Any]) -> tuple[int, float] | None:
    """Return the offset and the factor at which `merged` is a run of `projected`'s columns."""
    width = merged.shape[-1]
    for offset in range(0, projected.shape[-1] - width + 1, width):
        run = projected[..., offset : offset + width].astype(np.float64)
        if run.shape == merged.shape and run.any():
            factor = float(np.vdot(run, merged) / np.vdot(run, run))
            if np.allclose(factor * run, merged, rtol=1e-5, atol=1e-9):
                return offset, factor
    return None


def _write_attention(
    writer: GraphWriter, found: _Attention, masks: dict[tuple[ir.Value, int], ir.Value]
) -> None:
    nodes, heads = found.nodes, found.heads
    inputs = [
        _project(writer, layer, slice(offset, offset + found.width))
        for layer, offset in zip(nodes.layers, found.offsets, strict=True)
    ]
    # A vision transformer has no padding, but its export still adds a mask of zeros.
    if nodes.mask and _only_element(nodes.mask[1]) != 0:
        # Attentions that share a mask and a number of queries can share its expanded form.
        key = nodes.mask[1], shape_of(nodes.merged)[1]
        if key not in masks:
            masks[key] = _expanded_mask(writer, *nodes.mask, inputs[0])
        inputs.append(masks[key])
    fused = writer.add(
        "Attention", *inputs, scale=found.scale, q_num_heads=heads, kv_num_heads=heads
    )
    writer.replace(nodes.merged, fused)


def _only_element(value: ir.Value) -> Any:
    """Return the number that fills a tensor whatever the inputs are, or None."""
    node = value.producer()
    if is_op(node, "Expand"):
        return _only_element(operand(node, 0))
    if is_op(node, "Where") and (condition := _only_element(operand(node, 0))) is not None:
        return _only_element(operand(node, 1 if condition else 2))
    elements = np.unique(constant(value)) if value.is_initializer() else np.empty(0)
    return elements[0] if len(elements) == 1 else None


def _project(writer: GraphWriter, layer: Layer, outputs: slice) -> ir.Value:
    """Return a run of a layer's outputs, from a new layer if this one makes others too."""
    if outputs == slice(0, layer.outputs):
        return layer.result
    weights = writer.initializer(f"{layer.name}.weight", layer.matrix()[outputs].T)
    bias = writer.initializer(f"{layer.name}.bias", layer.offsets()[outputs])
    product = writer.add("MatMul", layer.source, weights, name=f"{layer.name}.product")
    return writer.add("Add", product, bias, name=f"{layer.name}.part")


def _expanded_mask(writer: GraphWriter, node: ir.Node, mask: ir.Value, query: ir.Value) -> ir.Value:
    """Return an additive mask with a row for each query, as ONNX Runtime does not broadcast it."""
    if node.op_type == "Where":
        mask = writer.add("Where", mask, operand(node, 1), np.float32(0), name="mask.sum")
    length = writer.add("Shape", query, name="mask.length", start=1, end=2)
    shape = writer.add("Concat", [1, 1], length, [1], name="mask.shape", axis=0)
    return writer.add("Expand", mask, shape, name="mask.full")
