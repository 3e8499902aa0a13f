"""What a graph shows of its outputs: where their parts meet, and which operator makes each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.bundle import OutputKind
from toolkit.graph.nodes import name_of, operand, operands
from toolkit.graph.runtime import Subgraph, evaluate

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


def output_parts(
    model: ir.Model, inputs: Tensors, outputs: Iterable[str]
) -> tuple[OutputKind, ...]:
    """Return the parts of these outputs. Each has the kind `values` until real outputs say more."""
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    found: list[OutputKind] = []
    for name in outputs:
        whole = OutputKind(output=name, kind="values", is_selected=bool(_selectors(model, [name])))
        rearranged, sources = _rearrangement(values[name])
        activations = list(map(_activation, sources))
        parts: list[dict[str, Any]] = []
        if len(sources) > 1:
            origins = _origins(model, inputs, rearranged, sources, name)
            parts = list(_parts(origins, activations))
        shared = activations[0] if len(set(activations)) == 1 else None
        found += [whole.model_copy(update=own) for own in parts or [{"activation": shared}]]
    return tuple(found)


def _selectors(model: ir.Model, outputs: Iterable[str]) -> set[ir.Node]:
    """Return the nodes that pick or sort rows between the last layers and these outputs."""
    wanted, found = set(outputs), set()
    for node in reversed(model.graph):
        if wanted.isdisjoint(map(name_of, node.outputs)) or node.op_type in (*_WEIGHTED, "Shape"):
            continue
        wanted.update(map(name_of, operands(node)))
        if node.op_type in _SELECTING:
            found.add(node)
    return found


def before_selection(model: ir.Model, outputs: Iterable[str]) -> list[ir.Value]:
    """Return the layers' results from which the model picks the rows of these outputs."""
    picked = {value for node in _selectors(model, outputs) for value in node.outputs}
    computed: set[ir.Value] = set()
    found: list[ir.Value] = []
    for node in model.graph:
        if not picked.isdisjoint([*node.inputs, *node.outputs]):
            picked.update(node.outputs)
            found += [value for value in operands(node) if value in computed]
        elif node.op_type in _WEIGHTED or (
            node.op_type != "Shape" and not computed.isdisjoint(node.inputs)
        ):
            computed.update(node.outputs)
    return list(dict.fromkeys(found))


def _rearrangement(output: ir.Value) -> tuple[set[str], list[ir.Value]]:
    """Return the tensors that only rearrange values on their way out, and where those start."""
    rearranged: set[str] = set()
    sources, waiting = [], [output]
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is None or node.op_type not in (*_LAYOUT, "Concat"):
            sources.append(value)
        elif value.name not in rearranged:
            rearranged.add(name_of(value))
            waiting += operands(node) if node.op_type == "Concat" else [operand(node, 0)]
    return rearranged, list(dict.fromkeys(sources))


def _activation(value: ir.Value) -> Literal["sigmoid", "softmax"] | None:
    """Return the activation function that a tensor's values came out of, if they are scores."""
    node = value.producer()
    if node is None or (node.op_type == "TopK" and value.index() != 0):
        return None
    if node.op_type in (*_LAYOUT, *_PICKING, "ReduceMax", "TopK"):
        return _activation(operand(node, 0))
    if node.op_type == "Mul":
        # Objectness times the probability of each class is a score too.
        return "sigmoid" if all(map(_activation, operands(node))) else None
    return _ACTIVATIONS.get(node.op_type)


def _origins(
    model: ir.Model, inputs: Tensors, rearranged: set[str], sources: list[ir.Value], output: str
) -> NDArray[Any]:
    """For each entry of `output`, return the index of the source that it comes from.

    The rearranging nodes are run on tensors that are filled with those indices.
    """
    copy = model.clone()
    nodes = [node for node in copy.graph if node.outputs[0].name in rearranged]
    for node in nodes:
        if node.op_type in ("Cast", "QuantizeLinear", "DequantizeLinear"):
            node.op_type = "Identity"
            node.resize_inputs(1)
            node.attributes.clear()
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    read = {name_of(value) for node in nodes for value in operands(node)} - rearranged
    arrays = evaluate(model, inputs, [values[name] for name in sorted(read)])
    for index, source in enumerate(sources):
        arrays[source] = np.full(arrays[source].shape, index, np.float32)
    given = {name_of(value): array for value, array in arrays.items()}
    return Subgraph(copy, given, [output])(given)[output]


def _parts(origins: NDArray[Any], activations: Sequence[str | None]) -> Iterator[dict[str, Any]]:
    """Yield the runs of channels that come from the same sources, as fields of an OutputKind.

    Detectors also join their pyramid levels, along the anchors. That axis is not a division
    into parts.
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
