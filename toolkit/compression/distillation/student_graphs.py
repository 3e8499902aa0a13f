"""Writing a trained student as an ONNX graph with the source's inputs and output."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit.backends.early_answers import gives_probabilities
from toolkit.bundle import BundleInfo, TensorSpec
from toolkit.graph.writer import GraphWriter
from toolkit.processors.tokenization import ids_input

_OPSET, _IR_VERSION = 18, 8
_FLOAT = ir.DataType.FLOAT


def value_for(spec: TensorSpec) -> ir.Value:
    return ir.val(spec.name, ir.DataType.from_numpy(np.dtype(spec.dtype)), ir.Shape(spec.shape))


def student_graph(info: BundleInfo, arrays: Mapping[str, NDArray[Any]]) -> ir.Model:
    """Build the network of `student_networks.Student` from its weights. It ignores padding."""
    inputs = {spec.name: value_for(spec) for spec in info.inputs}
    graph = ir.Graph([*inputs.values()], [], nodes=[], opset_imports={"": _OPSET}, name="student")
    model = ir.Model(graph, ir_version=_IR_VERSION)
    writer = GraphWriter(model)
    add, ids = writer.add, inputs[ids_input(info)]
    mask = token_mask(writer, ids, inputs.get(info.mask_input or ""))
    states = add("Gather", arrays["table"], ids)
    if "gru.weight_ih_l0" in arrays:
        states = _gru(writer, states, mask, arrays)
    weights = add("Unsqueeze", mask, [2])
    lowered = add("Add", states, add("Mul", add("Sub", weights, np.float32(1)), np.float32(1e4)))
    peaks = add("ReduceMax", lowered, [1], keepdims=0)
    pooled = add("Concat", peaks, mean_over_tokens(writer, states, mask), axis=1)
    hidden = add("Gemm", pooled, arrays["hidden.weight"], arrays["hidden.bias"], transB=1)
    head = arrays["output.weight"], arrays["output.bias"]
    add_head(writer, graph, info, add("Relu", hidden), *head)
    return model


def token_mask(writer: GraphWriter, ids: ir.Value, mask: ir.Value | None) -> ir.Value:
    """Write a float for each token, which is 0 for padding and otherwise 1."""
    if mask is not None:
        return writer.add("Cast", mask, to=_FLOAT)
    return writer.add("Expand", np.float32(1), writer.add("Shape", ids, end=2))


def mean_over_tokens(writer: GraphWriter, states: ir.Value, mask: ir.Value) -> ir.Value:
    add = writer.add
    weights = add("Div", mask, add("Max", add("ReduceSum", mask, [1]), np.float32(1)))
    return add("Squeeze", add("MatMul", add("Unsqueeze", weights, [1]), states), [1])


def add_head(
    writer: GraphWriter,
    graph: ir.Graph,
    info: BundleInfo,
    features: ir.Value,
    weights: NDArray[Any],
    bias: NDArray[Any],
) -> None:
    """Add the main output, in the source's form, from a linear layer with a row for each class."""
    spec = info.main_output
    if is_single := spec.shape[-1] == 1:
        weights, bias = weights[1:] - weights[:1], bias[1:] - bias[:1]
    parameters = (own.astype(np.float32) for own in (weights, bias))
    value = writer.add("Gemm", features, *parameters, transB=1)
    if gives_probabilities(info):
        value = writer.add("Sigmoid" if is_single else "Softmax", value)
    add_output(graph, value, spec)


def add_output(graph: ir.Graph, value: ir.Value, spec: TensorSpec) -> None:
    wanted = value_for(spec)
    value.name, value.type, value.shape = wanted.name, wanted.type, wanted.shape
    graph.outputs.append(value)


def _gru(
    writer: GraphWriter, states: ir.Value, mask: ir.Value, arrays: Mapping[str, NDArray[Any]]
) -> ir.Value:
    def both_directions(name: str) -> NDArray[Any]:
        # torch orders the gates as reset, update, new; ONNX puts the update gate first.
        sides = (np.split(arrays[f"gru.{name}_l0{end}"], 3) for end in ("", "_reverse"))
        return np.stack([np.concatenate([update, reset, new]) for reset, update, new in sides])

    add, recurrent = writer.add, both_directions("weight_hh")
    # OpenVINO misreads the operator's own lengths. So a further feature marks the padding, and
    # opens the update gate so far that the state passes through it unchanged.
    is_padding = add("Unsqueeze", add("Sub", np.float32(1), mask), [2])
    holding = np.zeros((*recurrent.shape[:2], 1), np.float32)
    holding[:, : recurrent.shape[-1]] = 100
    found = add(
        "GRU",
        add("Transpose", add("Concat", states, is_padding, axis=2), perm=[1, 0, 2]),
        np.concatenate([both_directions("weight_ih"), holding], axis=2),
        recurrent,
        np.concatenate([both_directions("bias_ih"), both_directions("bias_hh")], axis=1),
        hidden_size=recurrent.shape[-1],
        direction="bidirectional",
        linear_before_reset=1,
    )
    return add("Reshape", add("Transpose", found, perm=[2, 0, 1, 3]), [0, 0, -1])
