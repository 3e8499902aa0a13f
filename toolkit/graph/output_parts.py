"""What a graph shows of its outputs: where their parts meet, and which operator makes each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper

from toolkit.backends import Settings, Tensors
from toolkit.backends.onnxruntime import open_session
from toolkit.bundle import OutputKind

# These move the values of their first input, and change none.
_LAYOUT = {
    "Cast",
    "DequantizeLinear",
    "DepthToSpace",
    "Flatten",
    "Identity",
    "QuantizeLinear",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_PICKING = {"Gather", "GatherElements", "GatherND", "Slice", "Split"}
_SELECTING = {"NonMaxSuppression", "TopK", "NonZero"}
_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger", "QLinearConv"}
_ACTIVATIONS: dict[str, Literal["sigmoid", "softmax"]] = {
    "Sigmoid": "sigmoid",
    "HardSigmoid": "sigmoid",
    "Softmax": "softmax",
}
_MAX_PARTS = 8

Producers = Mapping[str, NodeProto]


def output_parts(
    model: onnx.ModelProto, inputs: Tensors, outputs: Iterable[str]
) -> tuple[OutputKind, ...]:
    """The parts of these outputs, each as `values` until the model's answers say more."""
    producers = {name: node for node in model.graph.node for name in node.output}
    found: list[OutputKind] = []
    for name in outputs:
        whole = OutputKind(output=name, kind="values", is_selected=bool(selectors(model, [name])))
        tail, sources = _tail(producers, name)
        activations = [_activation(producers, source) for source in sources]
        parts: list[dict[str, Any]] = []
        if len(sources) > 1:
            origins = _origins(model, inputs, tail, sources, name)
            parts = list(_parts(origins, activations))
        shared = activations[0] if len(set(activations)) == 1 else None
        found += [whole.model_copy(update=own) for own in parts or [{"activation": shared}]]
    return tuple(found)


def selectors(model: onnx.ModelProto, outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that pick or sort rows between the last layers and these outputs, in order."""
    wanted, found = set(outputs), []
    for node in reversed(model.graph.node):
        if wanted.isdisjoint(node.output) or node.op_type in (*_WEIGHTED, "Shape"):
            continue
        wanted.update(node.input)
        if node.op_type in _SELECTING:
            found.append(node)
    return found[::-1]


def before_selection(model: onnx.ModelProto, outputs: Iterable[str]) -> list[str]:
    """The layers' results from which the model picks the rows of these outputs."""
    picked = {name for node in selectors(model, outputs) for name in node.output}
    computed: set[str] = set()
    found: dict[str, None] = {}
    for node in model.graph.node:
        if not picked.isdisjoint([*node.input, *node.output]):
            picked.update(node.output)
            found |= {name: None for name in node.input if name in computed}
        elif node.op_type in _WEIGHTED or (
            node.op_type != "Shape" and not computed.isdisjoint(node.input)
        ):
            computed.update(node.output)
    return list(found)


def _tail(producers: Producers, output: str) -> tuple[set[str], list[str]]:
    """The tensors that only rearrange values on their way to `output`, and where those start."""
    tail: set[str] = set()
    sources: dict[str, None] = {}
    waiting = [output]
    while waiting:
        name = waiting.pop()
        node = producers.get(name)
        if node is None or node.op_type not in (*_LAYOUT, "Concat"):
            sources[name] = None
        elif name not in tail:
            tail.add(name)
            waiting += node.input if node.op_type == "Concat" else node.input[:1]
    return tail, list(sources)


def _activation(producers: Producers, name: str) -> Literal["sigmoid", "softmax"] | None:
    node = producers.get(name)
    while node and node.op_type in (*_LAYOUT, *_PICKING, "ReduceMax", "TopK"):
        is_index = node.op_type == "TopK" and name != node.output[0]
        name = node.input[0]
        node = None if is_index else producers.get(name)
    if node and node.op_type == "Mul":
        # Objectness times the chance of each class is a score too.
        factors = [_activation(producers, factor) for factor in node.input]
        return "sigmoid" if all(factors) else None
    return _ACTIVATIONS.get(node.op_type) if node else None


def _origins(
    model: onnx.ModelProto, inputs: Tensors, tail: set[str], sources: Sequence[str], output: str
) -> NDArray[Any]:
    """For each entry of `output`, the index of the source that it comes from."""
    nodes = [node for node in model.graph.node if not tail.isdisjoint(node.output)]
    nodes = [_without_rounding(node) for node in nodes]
    read = [name for name in dict.fromkeys(n for node in nodes for n in node.input) if name]
    values = _values_in(model, inputs, [name for name in read if name not in tail])
    for index, source in enumerate(sources):
        values[source] = np.full(values[source].shape, index, np.float32)
    typed = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
        for name, value in values.items()
    )
    graph = helper.make_graph(nodes, "tail", list(typed), [onnx.ValueInfoProto(name=output)])
    part = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, graph=graph
    )
    return open_session(part.SerializeToString(), Settings(1, briefly=True)).infer(values)[output]


def _without_rounding(node: NodeProto) -> NodeProto:
    changes_type = node.op_type in ("Cast", "QuantizeLinear", "DequantizeLinear")
    return helper.make_node("Identity", node.input[:1], node.output) if changes_type else node


def _values_in(model: onnx.ModelProto, inputs: Tensors, names: Sequence[str]) -> dict[str, Any]:
    outputs = model.graph.output
    count, known = len(outputs), {value.name for value in outputs} | inputs.keys()
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    content = model.SerializeToString()
    del outputs[count:]
    values = {**inputs, **open_session(content, Settings(1, briefly=True)).infer(inputs)}
    return {name: np.asarray(values[name]) for name in names}


def _parts(origins: NDArray[Any], activations: Sequence[str | None]) -> Iterator[dict[str, Any]]:
    """The runs of channels that come from the same sources.

    Detectors also join their pyramid levels, along the anchors. That axis divides nothing.
    """
    candidates = []
    for axis in range(1, origins.ndim if origins.size else 0):
        rows = np.moveaxis(origins, axis, 0).reshape(origins.shape[axis], -1)
        changes = np.concatenate([[0], (rows[1:] != rows[:-1]).any(axis=1).cumsum()])
        runs = [len(list(run)) for _, run in groupby(changes)]
        stops = np.cumsum(runs).tolist()
        made_by = [{activations[int(own)] for own in np.unique(rows[stop - 1])} for stop in stops]
        differs = any(own != made_by[0] for own in made_by)
        if 1 < len(runs) <= _MAX_PARTS and (
            differs or rows.shape[1] == 1 or len(rows) ** 2 <= rows.size
        ):
            candidates.append((not differs, len(rows), axis, stops, made_by))
    if candidates:
        *_, axis, stops, made_by = min(candidates, key=lambda own: own[:3])
        for start, stop, own in zip([0, *stops], stops, made_by, strict=False):
            activation = next(iter(own)) if len(own) == 1 else None
            bounds = dict.fromkeys(("channels", "joined_channels"), (start, stop))
            yield {"axis": axis, "activation": activation, **bounds}
