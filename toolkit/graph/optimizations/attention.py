"""An exact saving: each attention, however it was exported, becomes one ONNX `Attention` node.

Exporters differ in how they shuffle heads about, so the shuffles are not matched by pattern. The
model is run, and the values that reach a softmax are compared with what the projections gave.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto

from toolkit.backends import Tensors
from toolkit.graph.index import Graph, attribute, is_op
from toolkit.graph.layers import Layer, find_layers
from toolkit.graph.subgraphs import Shapes, shapes_in, values_in

OPSET = 23

_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_NO_OPS = ("Cast", "Dropout", "Identity")


@dataclass(frozen=True)
class _Outline:
    """What the graph's wiring alone says."""

    # Query, key and value: the layer behind each, and the tensor that is split into heads.
    layers: tuple[Layer, ...]
    split: tuple[str, ...]
    # What lies between the scores and the softmax: scalar factors, then a mask.
    factors: tuple[NodeProto, ...]
    mask: tuple[NodeProto, str] | None
    context: str
    merged: str


@dataclass(frozen=True)
class _Found:
    outline: _Outline
    heads: int
    width: int
    scale: float
    # Where each of the three starts among its layer's outputs, as one layer may make them all.
    offsets: tuple[int, ...]


def fuse_attention(model: onnx.ModelProto, inputs: Tensors) -> int:
    """Rewrite a model of opset 23 or later in place. Returns how many were fused."""
    graph = Graph(model)
    shapes, layers = shapes_in(graph, inputs), {each.result: each for each in find_layers(graph)}
    softmaxes = (node for node in graph.nodes if is_op(node, "Softmax"))
    outlines = list(filter(None, (_outline(graph, shapes, layers, node) for node in softmaxes)))
    names = [
        name
        for o in outlines
        for name in (*o.split, o.context, o.merged, *(each.result for each in o.layers))
    ]
    names += [factor.input[1] for outline in outlines for factor in outline.factors]
    values = values_in(graph, inputs, names)
    found = {o.merged: fit for o in outlines if (fit := _confirmed(o, values))}
    masks: dict[tuple[str, int], str] = {}
    for node in graph.nodes:
        if node.output[0] in found:
            _emit(graph, shapes, found[node.output[0]], masks)
        else:
            graph.keep(node)
    graph.finish()
    return len(found)


def _outline(
    graph: Graph, shapes: Shapes, layers: dict[str, Layer], softmax: NodeProto
) -> _Outline | None:
    scores = shapes[softmax.input[0]]
    if len(scores) != 4 or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    node, mask, factors = graph.producers.get(softmax.input[0]), None, []
    if node and is_op(node, "Where") and _is_scalar(shapes, node.input[1]):
        mask, node = (node, node.input[0]), graph.producers.get(node.input[2])
    elif node and is_op(node, "Add"):
        other, own = sorted(node.input, key=lambda name: shapes[name] == scores)
        mask, node = (node, other), graph.producers.get(own)
    # A bias for each head would have to be pruned along with the heads.
    if mask and shapes[mask[1]][-3:-2] not in ((), (1,)):
        return None
    while node and is_op(node, "Mul", "Div") and _is_scalar(shapes, node.input[1]):
        factors.append(node)
        node = graph.producers.get(node.input[0])
    mixer = _weighting_product(graph, softmax.output[0])
    if not (node and is_op(node, "MatMul") and mixer):
        return None

    merged = mixer.output[0]
    while len(shapes[merged]) != 3 and (reader := _data_reader(graph, merged)):
        if not is_op(reader, "Transpose", "Reshape", "Identity"):
            return None
        merged = reader.output[0]
    split = (node.input[0], node.input[1], mixer.input[1])
    behind = [_layer_behind(graph, shapes, layers, name) for name in split]
    if None in behind or any(shapes[name][:2] != scores[:2] for name in split):
        return None
    sources = tuple(filter(None, behind))
    return _Outline(sources, split, tuple(factors), mask, mixer.output[0], merged)


def _is_scalar(shapes: Shapes, name: str) -> bool:
    return set(shapes[name]) <= {1}


def _data_reader(graph: Graph, name: str) -> NodeProto | None:
    readers = [node for node in graph.consumers[name] if not is_op(node, "Shape", "IsNaN")]
    return readers[0] if len(readers) == 1 else None


def _weighting_product(graph: Graph, name: str) -> NodeProto | None:
    while node := _data_reader(graph, name):
        if is_op(node, "MatMul"):
            return node if node.input[0] == name else None
        guards_nan = is_op(node, "Where") and is_op(graph.producers.get(node.input[0]), "IsNaN")
        if not (guards_nan or is_op(node, *_NO_OPS)):
            break
        name = node.output[0]
    return None


def _layer_behind(
    graph: Graph, shapes: Shapes, layers: dict[str, Layer], name: str
) -> Layer | None:
    while name not in layers:
        node = graph.producers.get(name)
        scales = node and is_op(node, "Mul", "Div") and _is_scalar(shapes, node.input[1])
        if not node or not (scales or is_op(node, *_MOVES)):
            return None
        name = node.input[0]
    return (
        layers[name] if len(shapes[name]) == 3 and layers[name].node.op_type == "MatMul" else None
    )


def _confirmed(outline: _Outline, values: Tensors) -> _Found | None:
    def merge(heads: NDArray[Any]) -> NDArray[Any]:
        return heads.transpose(0, 2, 1, 3).reshape(len(heads), heads.shape[2], -1)

    query, key, value = (values[name] for name in outline.split)
    if not np.array_equal(merge(values[outline.context]), values[outline.merged]):
        return None
    matches = [
        _match(values[layer.result], merge(heads))
        for layer, heads in zip(outline.layers, (query, key.swapaxes(2, 3), value), strict=True)
    ]
    offsets, scales = ([match[side] for match in matches if match] for side in (0, 1))
    if len(scales) < 3 or abs(scales[2] - 1) > 1e-5 or query.shape[3] != value.shape[3]:
        return None
    scale = scales[0] * scales[1]
    for factor in outline.factors:
        scale *= values[factor.input[1]].item() ** (1 if factor.op_type == "Mul" else -1)
    heads, size = query.shape[1], query.shape[3]
    return (
        _Found(outline, heads, heads * size, scale, tuple(map(int, offsets))) if scale > 0 else None
    )


def _match(projected: NDArray[Any], merged: NDArray[Any]) -> tuple[int, float] | None:
    """The offset and the factor at which `merged` is a run of `projected`'s columns."""
    width = merged.shape[-1]
    for offset in range(0, projected.shape[-1] - width + 1, width):
        run = projected[..., offset : offset + width].astype(np.float64)
        if run.shape == merged.shape and run.any():
            factor = float(np.vdot(run, merged) / np.vdot(run, run))
            if np.allclose(factor * run, merged, rtol=1e-5, atol=1e-9):
                return offset, factor
    return None


def _emit(graph: Graph, shapes: Shapes, found: _Found, masks: dict[tuple[str, int], str]) -> None:
    outline = found.outline
    inputs = [
        _columns(graph, layer, offset, found.width)
        for layer, offset in zip(outline.layers, found.offsets, strict=True)
    ]
    if outline.mask:
        node, name = outline.mask
        # Attentions that share a mask and a number of queries can share its widened form.
        key = name, shapes[outline.merged][1]
        if key not in masks:
            masks[key] = _full_mask(graph, node, name, inputs[0])
        inputs.append(masks[key])
    counts = {"q_num_heads": found.heads, "kv_num_heads": found.heads}
    graph.emit("Attention", inputs, outline.merged, scale=found.scale, **counts)


def _columns(graph: Graph, layer: Layer, offset: int, width: int) -> str:
    """A run of a layer's outputs, from a layer of its own if that makes others too."""
    if layer.outputs == width:
        return layer.result
    run = slice(offset, offset + width)
    weights = graph.add_constant(f"{layer.result}.weight", layer.matrix(graph)[run].T)
    bias = graph.add_constant(f"{layer.result}.bias", layer.offsets(graph)[run])
    product = graph.emit("MatMul", [layer.source, weights], graph.fresh(f"{layer.result}.product"))
    return graph.emit("Add", [product, bias], graph.fresh(f"{layer.result}.part"))


def _full_mask(graph: Graph, node: NodeProto, name: str, query: str) -> str:
    """An additive mask with a row for each query, as ONNX Runtime does not broadcast those."""
    if node.op_type == "Where":
        zero = graph.add_constant("mask.zero", np.float32(0))
        name = graph.emit("Where", [name, node.input[1], zero], graph.fresh("mask.sum"))
    length = graph.emit("Shape", [query], graph.fresh("mask.length"), start=1, end=2)
    before, after = (graph.add_constant("mask.ones", [1] * count) for count in (2, 1))
    shape = graph.emit("Concat", [before, length, after], graph.fresh("mask.shape"), axis=0)
    return graph.emit("Expand", [name, shape], graph.fresh("mask.full"))
