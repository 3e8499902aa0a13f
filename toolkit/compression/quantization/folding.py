"""Removing elementwise nodes from a fitted model, as they are a third of an int8 encoder's time."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from toolkit.compression.quantization.weights import Rounded
from toolkit.graph.layers import find_layers
from toolkit.graph.nodes import constant, is_op, name_of, only_consumer, operand, operands
from toolkit.graph.writer import GraphWriter, clean_up, replace_inputs


def needless_biases(model: ir.Model) -> set[str]:
    """Name the layers that need no bias: softmax ignores a key's, and a value's can move on."""
    layers = {layer.node for layer in find_layers(model)}
    found = set()
    for node in model.graph:
        if is_op(node, "Attention") and "softcap" not in node.attributes and not node.inputs[4:]:
            result = node.outputs[0]
            next_layer_adds = layers.issuperset(result.consumers()) and not result.is_graph_output()
            inputs = operands(node)[1 : 3 if next_layer_adds else 2]
            found |= {name_of(value) for value in inputs if only_consumer(value)}
    return found


def drop_zero_biases(model: ir.Model) -> None:
    for layer in find_layers(model):
        if not layer.result.is_graph_output() and not layer.offsets().any():
            layer.result.replace_all_uses_with(layer.node.outputs[0])
    clean_up(model)


def fold_gains(
    model: ir.Model, scaled: Iterable[ir.Value], rounded: dict[ir.Value, Rounded]
) -> None:
    """Move the gains that make these tensors into the node before, if no other node reads that."""
    writer, layers = GraphWriter(model), {layer.result: layer for layer in find_layers(model)}
    for multiply in filter(None, (value.producer() for value in scaled)):
        source, gains = operand(multiply, 0), constant(operand(multiply, 1))
        node = source.producer() if only_consumer(source) else None
        if is_op(node, "LayerNormalization"):
            if not all(value.is_initializer() for value in operands(node, 1)):
                continue
            folded = {
                v: writer.initializer(name_of(v), constant(v) * gains) for v in operands(node, 1)
            }
            replace_inputs(node, folded)
        elif is_op(node, "Attention") and only_consumer(operand(node, 2)):
            values = layers.get(operand(node, 2))
            if not values or values.weights not in rounded or values.outputs != len(gains):
                continue
            values.write(values.matrix() * gains[:, None], values.offsets() * gains)
            integers, scales = rounded[values.weights]
            rounded[values.weights] = integers, (scales * gains).astype(np.float32)
        else:
            continue
        multiply.outputs[0].replace_all_uses_with(source)
    clean_up(model)
