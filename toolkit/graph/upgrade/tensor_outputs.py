"""Turning outputs that are maps, sequences or optional values into plain tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from toolkit.errors import InputError
from toolkit.graph.editing import NodeWriter, attributes_of, nodes_in, set_nodes


def has_only_tensor_outputs(model: onnx.ModelProto) -> bool:
    return all(value.type.HasField("tensor_type") for value in model.graph.output)


def make_outputs_tensors(
    model: onnx.ModelProto, samples: Sequence[Mapping[str, Any]]
) -> dict[str, tuple[str, ...]]:
    """Rewrite the model's outputs, and return the keys of each that was a list of maps.

    `samples` are the outputs of a few calls. They show whether a sequence's tensors can be stacked.
    """
    graph, rewriter = model.graph, _Rewriter(model)
    outputs = []
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            outputs.append(ValueInfoProto.FromString(value.SerializeToString()))
        else:
            seen = [own[value.name] for own in samples if own[value.name] is not None]
            outputs += rewriter.tensors(value.name, rewriter.released(value.name), value.type, seen)
    del graph.output[:], graph.value_info[:]
    graph.output.extend(outputs)
    set_nodes(graph, _needed([*graph.node, *rewriter.writer.take()], [v.name for v in outputs]))
    return rewriter.keys


class _Rewriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.writer, self._graph = NodeWriter(model), model.graph
        self.keys: dict[str, tuple[str, ...]] = {}

    def released(self, name: str) -> str:
        """Give an output's value another name, so that a tensor can take its own."""
        inner = self.writer.fresh(f"{name}.original")
        for node in nodes_in(self._graph):
            for names in (node.input, node.output):
                names[:] = [inner if own == name else own for own in names]
        return inner

    def tensors(
        self, name: str, source: str, kind: TypeProto, seen: Sequence[Any]
    ) -> list[ValueInfoProto]:
        """Write the outputs that stand for the value `source`, and name them after `name`."""
        node = self._producer(source)
        if kind.HasField("tensor_type"):
            self.writer.add("Identity", source, output=name)
            return [helper.make_value_info(name, kind)]
        if node.op_type == "ZipMap":
            return [self._map_values(name, node)]
        if kind.HasField("optional_type"):
            held = kind.optional_type.elem_type
            return self.tensors(name, self._content(source, node, held), held, seen)
        element = kind.sequence_type.elem_type.tensor_type.elem_type
        if not element:
            raise InputError(
                f"The model's output {name!r} cannot be turned into tensors.",
                "Export the model with tensors as its outputs.",
            )
        if (parts := self._parts(source)) is None:
            return self._joined(name, source, element, seen)
        names = [self.writer.fresh(f"{name}_{at}") for at in range(len(parts))]
        for part, own in zip(parts, names, strict=True):
            self.writer.add("Identity", part, output=own)
        return [helper.make_tensor_value_info(own, element, None) for own in names]

    def _producer(self, name: str) -> NodeProto:
        node = next((own for own in self._graph.node if name in own.output), NodeProto())
        return self._producer(node.input[0]) if node.op_type == "Identity" else node

    def _map_values(self, name: str, zip_map: NodeProto) -> ValueInfoProto:
        given = attributes_of(zip_map)
        texts = [key.decode(errors="replace") for key in given.get("classlabels_strings", ())]
        self.keys[name] = keys = tuple(map(str, texts or given["classlabels_int64s"]))
        # ZipMap takes one row without an axis for the rows too.
        self.writer.add("Reshape", zip_map.input[0], self._sizes(-1, len(keys)), output=name)
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, len(keys)])

    def _sizes(self, *sizes: int) -> str:
        tensor = helper.make_tensor("sizes", TensorProto.INT64, [len(sizes)], sizes)
        return self.writer.add("Constant", value=tensor)

    def _content(self, source: str, node: NodeProto, held: TypeProto) -> str:
        """Return an optional value's content, which is an empty tensor where it has none."""
        writer = self.writer
        if node.op_type == "Optional" and any(node.input):
            return str(node.input[0])
        if not held.HasField("tensor_type"):
            return writer.add("OptionalGetElement", source)
        kind, outer = held.tensor_type.elem_type, writer.take()
        present = self._body([], [(writer.add("OptionalGetElement", source), kind)])
        empty = writer.add("Constant", value=helper.make_tensor("empty", kind, [0], []))
        absent = self._body([], [(empty, kind)])
        writer.nodes = outer
        held.tensor_type.ClearField("shape")
        is_there = writer.add("OptionalHasElement", source)
        return writer.add("If", is_there, then_branch=present, else_branch=absent)

    def _body(
        self, inputs: Sequence[tuple[str, int]], outputs: Sequence[tuple[str, int]]
    ) -> onnx.GraphProto:
        """Make a graph of the nodes that the writer holds. Its inputs are scalars."""
        return helper.make_graph(
            self.writer.take(),
            self.writer.fresh("toolkit.body"),
            [helper.make_tensor_value_info(name, kind, []) for name, kind in inputs],
            [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs],
        )

    def _parts(self, source: str) -> list[str] | None:
        """Return a sequence's tensors, if the graph lists them one by one."""
        node = self._producer(source)
        if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
            return list(node.input)
        if node.op_type == "SequenceInsert" and not any(node.input[2:]):
            earlier = self._parts(node.input[0])
            return None if earlier is None else [*earlier, node.input[1]]
        return None

    def _joined(
        self, name: str, source: str, kind: int, seen: Sequence[Any]
    ) -> list[ValueInfoProto]:
        """Stack a sequence's tensors. If their shapes differ, join them and give the shapes too."""
        writer = self.writer
        joined = helper.make_tensor_value_info(name, kind, None)
        if all(len({part.shape for part in own}) == 1 for own in seen):
            writer.add("ConcatFromSequence", source, output=name, axis=0, new_axis=1)
            return [joined]
        start = writer.add("Constant", value=helper.make_tensor("empty", kind, [0], []))
        count, outer = writer.add("SequenceLength", source), writer.take()
        step, goes_on, so_far = map(writer.fresh, ("toolkit.step", "toolkit.go", "toolkit.so_far"))
        part = writer.add("SequenceAt", source, step)
        flat = writer.add("Reshape", part, self._sizes(-1))
        body = self._body(
            [(step, TensorProto.INT64), (goes_on, TensorProto.BOOL), (so_far, kind)],
            [
                (writer.add("Identity", goes_on), TensorProto.BOOL),
                (writer.add("Concat", so_far, flat, axis=0), kind),
                (writer.add("Shape", part), TensorProto.INT64),
            ],
        )
        body.input[-1].type.tensor_type.shape.dim.add()
        shapes = writer.fresh(f"{name}_shapes")
        loop = helper.make_node("Loop", [count, "", start], [name, shapes], body=body)
        writer.nodes = [*outer, loop]
        return [joined, helper.make_tensor_value_info(shapes, TensorProto.INT64, None)]


def _needed(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Leave out the nodes that no output depends on, as not every runtime has ZipMap."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            whole = nodes_in(onnx.GraphProto(node=[node]))
            wanted.update(name for own in whole for name in own.input if name)
    return kept[::-1]
