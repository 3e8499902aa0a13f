"""Turning outputs that are maps, sequences or optional values into plain tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from toolkit.errors import InputError
from toolkit.graph.nodes import attribute, name_of, operand, operands, optional_operand
from toolkit.graph.writer import GraphWriter, clean_up

_INT64, _BOOL = ir.DataType.INT64, ir.DataType.BOOL


def has_only_tensor_outputs(model: ir.Model) -> bool:
    return all(isinstance(value.type, ir.TensorType) for value in model.graph.outputs)


def make_outputs_tensors(
    model: ir.Model, samples: Sequence[Mapping[str, Any]]
) -> dict[str, tuple[str, ...]]:
    """Rewrite the model's outputs, and return the keys of each that was a list of maps.

    `samples` are the outputs of a few calls. They show whether a sequence's tensors can be stacked.
    """
    writer, outputs, keys = GraphWriter(model), [], {}
    for value in model.graph.outputs:
        if isinstance(value.type, ir.TensorType):
            outputs.append(value)
            continue
        name, node = name_of(value), _producer(value)
        value.name = writer.unique_name(f"{name}.original")
        if node and node.op_type == "ZipMap":
            labels = attribute(node, "classlabels_strings", ())
            keys[name] = tuple(map(str, labels or attribute(node, "classlabels_int64s", ())))
            # ZipMap also takes one row without a batch axis.
            width = len(keys[name])
            rows = writer.add("Reshape", operand(node, 0), writer.constant_node([-1, width]))
            outputs.append(_as_output(rows, name, ir.DataType.FLOAT, ir.Shape([None, width])))
        else:
            seen = [own[name] for own in samples if own[name] is not None]
            outputs += _as_tensors(writer, model.graph, name, value, seen)
    model.graph.outputs[:] = outputs
    # This removes ZipMap too, which not every runtime has.
    clean_up(model)
    return keys


def _as_tensors(
    writer: GraphWriter, graph: ir.Graph, name: str, value: ir.Value, seen: Sequence[Any]
) -> list[ir.Value]:
    """Return the tensors that stand for an optional value or a sequence, named after `name`."""
    kind, shape, dtype = value.type, value.shape, value.dtype or ir.DataType.UNDEFINED
    if isinstance(kind, ir.OptionalType) and isinstance(kind.elem_type, ir.TensorType):
        if content := _known_content(value):
            return [_as_output(writer.add("Identity", content), name, dtype, shape)]
        return [_as_output(_content_or_empty(writer, graph, value, dtype), name, dtype)]
    if isinstance(kind, ir.OptionalType):
        value = _known_content(value) or writer.add("OptionalGetElement", value)
        kind = kind.elem_type
    if not (isinstance(kind, ir.SequenceType) and isinstance(kind.elem_type, ir.TensorType)):
        raise InputError(
            f"The model's output {name!r} cannot be turned into tensors.",
            "Export the model with tensors as its outputs.",
        )
    if (parts := _known_parts(value)) is not None:
        return [
            _as_output(writer.add("Identity", part), writer.unique_name(f"{name}_{at}"), dtype)
            for at, part in enumerate(parts)
        ]
    if all(len({part.shape for part in own}) == 1 for own in seen):
        stacked = writer.add("ConcatFromSequence", value, axis=0, new_axis=1)
        return [_as_output(stacked, name, dtype)]
    joined = _flattened_and_joined(writer, graph, value, dtype)
    shapes = writer.second_output(joined, f"{name}_shapes")
    return [_as_output(joined, name, dtype), _typed(shapes, _INT64)]


def _typed(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    value.type = ir.TensorType(dtype)
    return value


def _as_output(
    value: ir.Value, name: str, dtype: ir.DataType, shape: ir.Shape | None = None
) -> ir.Value:
    value.name, value.shape = name, shape
    return _typed(value, dtype)


def _producer(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    return _producer(operand(node, 0)) if node and node.op_type == "Identity" else node


def _known_content(optional: ir.Value) -> ir.Value | None:
    node = _producer(optional)
    return optional_operand(node, 0) if node and node.op_type == "Optional" else None


def _known_parts(sequence: ir.Value) -> list[ir.Value] | None:
    """Return a sequence's tensors, if the graph lists them one by one."""
    node = _producer(sequence)
    if node and node.op_type in ("SequenceConstruct", "SequenceEmpty"):
        return operands(node)
    if node and node.op_type == "SequenceInsert" and not operands(node, 2):
        earlier = _known_parts(operand(node, 0))
        return None if earlier is None else [*earlier, operand(node, 1)]
    return None


def _start_body(writer: GraphWriter, inputs: Sequence[ir.Value] = ()) -> ir.Graph:
    """Return an empty loop or branch body, and point the writer at it."""
    body = ir.Graph(inputs, [], nodes=[], name=writer.unique_name("toolkit.body"))
    writer.at_end(body)
    return body


def _content_or_empty(
    writer: GraphWriter, graph: ir.Graph, optional: ir.Value, dtype: ir.DataType
) -> ir.Value:
    present = _start_body(writer)
    present.outputs.append(_typed(writer.add("OptionalGetElement", optional), dtype))
    absent = _start_body(writer)
    absent.outputs.append(_typed(writer.constant_node(np.empty(0, dtype.numpy())), dtype))
    is_present = writer.at_end(graph).add("OptionalHasElement", optional)
    return writer.add("If", is_present, then_branch=present, else_branch=absent)


def _flattened_and_joined(
    writer: GraphWriter, graph: ir.Graph, sequence: ir.Value, dtype: ir.DataType
) -> ir.Value:
    """Write a Loop that joins tensors of different shapes. Its second output is their shapes."""
    step = ir.val(writer.unique_name("toolkit.step"), _INT64, [])
    goes_on = ir.val(writer.unique_name("toolkit.goes_on"), _BOOL, [])
    so_far = ir.val(writer.unique_name("toolkit.so_far"), dtype, [None])
    body = _start_body(writer, [step, goes_on, so_far])
    part = writer.add("SequenceAt", sequence, step)
    flat = writer.add("Reshape", part, writer.constant_node([-1]))
    body.outputs.append(_typed(writer.add("Identity", goes_on), _BOOL))
    body.outputs.append(_typed(writer.add("Concat", so_far, flat, axis=0), dtype))
    body.outputs.append(_typed(writer.add("Shape", part), _INT64))
    start = writer.at_end(graph).constant_node(np.empty(0, dtype.numpy()))
    return writer.add("Loop", writer.add("SequenceLength", sequence), None, start, body=body)
