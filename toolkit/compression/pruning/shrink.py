"""Cutting channels out of a graph's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from toolkit.compression.pruning.groups import Group
from toolkit.graph.index import Graph, attribute, set_attribute
from toolkit.graph.layers import Indices, Layer


@dataclass(frozen=True)
class Cut:
    """What stays of a group."""

    units: tuple[int, ...]
    # Where nothing does: the mean output of its one consumer, which takes that layer's place.
    mean: tuple[float, ...] = ()


def spread(units: Sequence[int] | Indices, size: int) -> Indices:
    """The indices that these units cover, if each covers `size` in a row."""
    return (np.asarray(units, np.intp)[:, None] * size + np.arange(size)).ravel()


def shrink(graph: Graph, groups: Sequence[Group], cuts: Mapping[str, Cut]) -> dict[str, Indices]:
    """Rewrite the graph's model. Returns the outputs that each narrowed layer keeps."""
    rows: dict[str, Indices] = {}
    columns: dict[str, Indices] = {}
    constant: dict[str, str] = {}
    layers: dict[str, Layer] = {}
    for group in (group for group in groups if group.name in cuts):
        cut = cuts[group.name]
        if not cut.units:
            result = group.consumers[0].result
            constant[result] = graph.add_constant(f"{result}.mean", np.float32(cut.mean))  # type: ignore[arg-type]
            continue
        channels = spread(cut.units, group.unit)
        layers |= {layer.result: layer for layer in (*group.producers, *group.consumers)}
        rows |= {layer.result: channels for layer in group.producers}
        columns |= {layer.result: spread(channels, layer.window) for layer in group.consumers}
        for node, place, axis in group.constants:
            name = node.input[place]
            node.input[place] = graph.add_constant(name, graph.constant(name).take(channels, axis))
        for node in group.between.values():
            _resize(node, len(cut.units), group.unit)
    for name, layer in layers.items():
        kept = rows.get(name, slice(None))
        matrix = layer.matrix(graph)[kept][:, columns.get(name, slice(None))]
        layer.write(graph, matrix, layer.offsets(graph)[kept])
    for node in graph.nodes:
        node.input[:] = [constant.get(name, name) for name in node.input]
        graph.keep(node)
    graph.finish()
    return rows


def _resize(node: NodeProto, units: int, unit: int) -> None:
    if node.op_type == "Attention":
        set_attribute(node, "q_num_heads", units)
        set_attribute(node, "kv_num_heads", units)
    elif node.op_type == "Conv" and attribute(node, "group", 1) > 1:
        set_attribute(node, "group", units * unit)
    elif node.op_type == "Reshape":
        # Its target shape may spell out the old width. It only drops axes of size 1.
        node.op_type = "Flatten"
        del node.input[1:], node.attribute[:]
