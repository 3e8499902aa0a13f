"""Saving passes over a fitted model's tensors, which are a third of an int8 encoder's time."""

from collections.abc import Iterable

import numpy as np
import onnx

from toolkit.compression.quantization.weights import Rounded
from toolkit.graph.index import Graph, is_op
from toolkit.graph.layers import find_layers


def needless_biases(graph: Graph) -> set[str]:
    """Layers that can do without: softmax ignores a key's, and the next layer can add a value's."""
    read_by_layers = {layer.node.output[0] for layer in find_layers(graph)}
    found = set()
    for node in (node for node in graph.nodes if is_op(node, "Attention")):
        result = node.output[0]
        passes_on = all(reader.output[0] in read_by_layers for reader in graph.consumers[result])
        names = node.input[1 : 3 if passes_on and result not in graph.outputs else 2]
        if not any(item.name == "softcap" for item in node.attribute) and not node.input[4:]:
            found |= {name for name in names if graph.only_reader(name)}
    return found


def drop_zero_biases(model: onnx.ModelProto) -> None:
    graph = Graph(model)
    idle = {
        layer.result: layer.node.output[0]
        for layer in find_layers(graph)
        if layer.result not in graph.outputs and not layer.offsets(graph).any()
    }
    _bypass(graph, idle)


def fold_gains(model: onnx.ModelProto, evened: Iterable[str], rounded: dict[str, Rounded]) -> None:
    """Move the gains that make these tensors into the node before, if no other reads that."""
    graph, folded = Graph(model), {}
    layers = {layer.result: layer for layer in find_layers(graph)}
    for name in evened:
        source, gains = (
            graph.producers[name].input[0],
            graph.constant(graph.producers[name].input[1]),
        )
        maker = graph.producers.get(source) if graph.only_reader(source) else None
        if maker and is_op(maker, "LayerNormalization"):
            own = [each for each in maker.input[1:] if each]
            if not all(map(graph.is_constant, own)):
                continue
            maker.input[1:] = [graph.add_constant(n, graph.constant(n) * gains) for n in own]
        elif maker and is_op(maker, "Attention") and graph.only_reader(maker.input[2]):
            values = layers.get(maker.input[2])
            if not values or values.weights not in rounded or values.outputs != len(gains):
                continue
            values.write(
                graph, values.matrix(graph) * gains[:, None], values.offsets(graph) * gains
            )
            integers, scales = rounded[values.weights]
            rounded[values.weights] = integers, (scales * gains).astype(np.float32)
        else:
            continue
        folded[name] = source
    _bypass(graph, folded)


def _bypass(graph: Graph, instead: dict[str, str]) -> None:
    for node in graph.nodes:
        node.input[:] = [instead.get(name, name) for name in node.input]
        graph.keep(node)
    graph.finish()
