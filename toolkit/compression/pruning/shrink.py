"""Cutting channels out of a graph's tensors."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from toolkit.compression.pruning.groups import Group
from toolkit.compression.pruning.plan import Cut
from toolkit.graph.layers import Indices, Layer
from toolkit.graph.nodes import attribute, constant, name_of, operand
from toolkit.graph.writer import GraphWriter, clean_up


def unit_indices(units: Sequence[int] | Indices, size: int) -> Indices:
    """Return the indices that these units cover, if each covers `size` in a row."""
    return (np.asarray(units, np.intp)[:, None] * size + np.arange(size)).ravel()


def shrink(model: ir.Model, groups: Sequence[Group], cuts: Mapping[str, Cut]) -> dict[str, Indices]:
    """Apply the cuts, and return the outputs that each narrowed layer keeps, by its name."""
    writer = GraphWriter(model)
    rows: dict[Layer, Indices] = {}
    columns: dict[Layer, Indices] = {}
    for group in (group for group in groups if group.name in cuts):
        cut = cuts[group.name]
        if not cut.units:
            last = group.consumers[0]
            mean = writer.initializer(f"{last.name}.mean", np.array(cut.mean, np.float32))
            last.result.replace_all_uses_with(mean)
            continue
        channels = unit_indices(cut.units, group.unit)
        rows |= dict.fromkeys(group.producers, channels)
        columns |= {layer: unit_indices(channels, layer.window) for layer in group.consumers}
        for node, index, axis in group.constants:
            whole = operand(node, index)
            kept = writer.initializer(name_of(whole), constant(whole).take(channels, axis))
            node.replace_input_with(index, kept)
        for node in group.between:
            _set_width(node, len(cut.units), group.unit)
    for layer in rows | columns:
        outputs, inputs = rows.get(layer, slice(None)), columns.get(layer, slice(None))
        layer.write(layer.matrix()[outputs][:, inputs], layer.offsets()[outputs])
    clean_up(model)
    return {layer.name: channels for layer, channels in rows.items()}


def _set_width(node: ir.Node, units: int, unit: int) -> None:
    if node.op_type == "Attention":
        node.attributes.add(ir.AttrInt64("q_num_heads", units))
        node.attributes.add(ir.AttrInt64("kv_num_heads", units))
    elif node.op_type == "Conv" and attribute(node, "group", 1) > 1:
        node.attributes.add(ir.AttrInt64("group", units * unit))
    elif node.op_type == "Reshape":
        # Its target shape may spell out the old width. It only drops axes of size 1.
        node.op_type = "Flatten"
        node.resize_inputs(1)
        node.attributes.clear()
