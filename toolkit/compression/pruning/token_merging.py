"""Merging a vision transformer's most alike tokens as it runs (ToMe: Bolya and others, 2023).

The tokens are dealt into two sets, and some of the first are averaged into their nearest in the
second, by their attention keys. Later attentions weigh a token by the patches that it stands for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from toolkit.backends import Tensors
from toolkit.compression.costs import node_flops
from toolkit.graph.index import Graph, attribute, is_op, reads
from toolkit.graph.subgraphs import Shapes, shapes_in, values_in

# As shares of the depth. Earlier, tokens differ too much; later, little is left to save.
_DEPTHS = (0.28, 0.45, 0.62)
_MASK = 3


@dataclass(frozen=True)
class _Point:
    attention: NodeProto
    # The one tensor through which all tokens pass after it, and the place of its node.
    stream: str
    place: int


class Merger:
    """`points` is empty for a model whose tokens cannot be merged."""

    def __init__(self, model: onnx.ModelProto, inputs: Tensors) -> None:
        self._graph = graph = Graph(model)
        self._shapes = shapes = shapes_in(graph, inputs)
        attentions = [node for node in graph.nodes if is_op(node, "Attention")]
        masks = [name for node in attentions for name in node.input[_MASK:] if name]
        is_masked = any(value.any() for value in values_in(graph, inputs, masks).values())
        self.tokens = shapes[attentions[0].input[1]][1] if attentions else 0
        # The class token and its like stand before a square of patches.
        self._special = self.tokens - math.isqrt(self.tokens) ** 2
        is_plain = all(shapes[n.input[1]][1:-1] == (self.tokens,) for n in attentions)
        places = sorted({int(depth * len(attentions)) for depth in _DEPTHS})
        chosen = (
            [attentions[i] for i in places] if attentions and is_plain and not is_masked else []
        )
        found = (_point_after(graph, shapes, node, self.tokens) for node in chosen)
        self.points = list(filter(None, found)) if self._special else []

    def counts(self, share: float) -> list[int]:
        """The tokens after each point, if each merges this share of them, up to a half."""
        counts = [self.tokens]
        for _ in self.points:
            counts.append(counts[-1] - int(share * (counts[-1] - self._special)))
        return counts[1:]

    def flops(self, counts: Sequence[int]) -> float:
        """About what the model would take."""
        total, starts, part = (
            0.0,
            {p.place: c for p, c in zip(self.points, counts, strict=True)},
            1.0,
        )
        for place, node in enumerate(self._graph.nodes):
            sides = node.input[:2] if node.op_type == "Attention" else node.input[:1]
            power = sum(self._shapes.get(name, ())[1:2] == (self.tokens,) for name in sides)
            total += node_flops(node, self._shapes) * part**power
            part = starts[place] / self.tokens if place in starts else part
        return total

    def merge(self, counts: Sequence[int]) -> None:
        """Rewrite the model in place."""
        graph, tokens, sizes = self._graph, self.tokens, None
        instead: dict[str, str] = {}
        plan = {
            point.place: (point, count) for point, count in zip(self.points, counts, strict=True)
        }
        write, masks = _Writer(graph), {}
        for place, node in enumerate(graph.nodes):
            queries = self._shapes[node.input[0]][1:2] if node.op_type == "Attention" else ()
            node.input[:] = [instead.get(name, name) for name in node.input]
            if queries:
                del node.input[_MASK:]
            if queries and sizes:
                shape = (1, 1, tokens if queries == (self.tokens,) else queries[0], 1)
                if (sizes, shape) not in masks:
                    row = write("Reshape", write("Log", sizes), [0, 1, 1, tokens])
                    masks[sizes, shape] = write("Expand", row, shape)
                node.input.append(masks[sizes, shape])
            graph.keep(node)
            if place in plan and plan[place][1] < tokens:
                point, count = plan[place]
                step = _Step(write, point.attention, self._special, tokens, tokens - count)
                weighed = write("Mul", point.stream, sizes) if sizes else point.stream
                sizes = step.summed(sizes or write.ones_like(point.stream))
                instead[point.stream], tokens = write("Div", step.summed(weighed), sizes), count
        graph.finish()


def _point_after(graph: Graph, shapes: Shapes, attention: NodeProto, tokens: int) -> _Point | None:
    last_read = {name: place for place, node in enumerate(graph.nodes) for name in reads(node)}
    live: set[str] = set()
    is_past = False
    for place, node in enumerate(graph.nodes):
        is_past = is_past or node is attention
        made = (name for name in node.output if len(shapes.get(name, ())) == 3)
        live |= {name for name in made if shapes[name][1] == tokens}
        live = {name for name in live if last_read.get(name, 0) > place}
        if is_past and live == {node.output[0]} and is_op(node, "Add"):
            return _Point(attention, node.output[0], place)
    return None


class _Writer:
    """Emits nodes. An input that is no name becomes a constant."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        graph = self._graph
        names = [
            own if isinstance(own, str) else graph.add_constant("merge.c", own) for own in inputs
        ]
        return graph.emit(op_type, names, graph.fresh(f"merge.{op_type}"), **attributes)

    def tokens(self, name: str, start: int, stop: int, step: int = 1) -> str:
        return self("Slice", name, [start], [stop], [1], [step])

    def ones_like(self, stream: str) -> str:
        shape = self("Concat", self("Shape", stream, end=2), [1], axis=0)
        return self("Expand", np.float32(1), shape)

    def order(self, scores: str, count: int) -> str:
        """The places of each row's scores, from the highest."""
        graph = self._graph
        names = [graph.fresh("merge.sorted"), graph.fresh("merge.order")]
        inputs = [scores, graph.add_constant("merge.c", [count])]
        graph.keep(helper.make_node("TopK", inputs, names, graph.fresh("merge.TopK")))
        return names[1]


class _Step:
    """Which tokens go into which, at one point."""

    def __init__(
        self, write: _Writer, attention: NodeProto, special: int, tokens: int, merged: int
    ) -> None:
        self._write, self._special, self._tokens = write, special, tokens
        heads = write(
            "Reshape", attention.input[1], [0, 0, attribute(attention, "kv_num_heads", 1), -1]
        )
        keys = write("ReduceMean", heads, [2], keepdims=0)
        lengths = write("Max", write("ReduceL2", keys, [2]), np.float32(1e-12))
        first, second = self._dealt(write("Div", keys, lengths))
        likeness = write("MatMul", first, write("Transpose", second, perm=[0, 2, 1]))
        count = (tokens - special + 1) // 2
        order = write.order(write("ReduceMax", likeness, [2], keepdims=0), count)
        going, staying = write.tokens(order, 0, merged), write.tokens(order, merged, count)
        nearest = write(
            "GatherElements", write("ArgMax", likeness, axis=2, keepdims=0), going, axis=1
        )
        places = np.arange(tokens - special - count)[:, None]
        is_into = write("Equal", write("Unsqueeze", nearest, [1]), places)
        self._into = write("Cast", is_into, to=onnx.TensorProto.FLOAT)
        self._going, self._staying = going, staying if merged < count else None

    def _dealt(self, name: str) -> tuple[str, str]:
        first, second = (
            self._write.tokens(name, self._special + i, self._tokens, 2) for i in (0, 1)
        )
        return first, second

    def summed(self, name: str) -> str:
        write, (first, second) = self._write, self._dealt(name)

        def picked(places: str) -> str:
            return write("GatherND", first, write("Unsqueeze", places, [2]), batch_dims=1)

        sums = write("Add", second, write("MatMul", self._into, picked(self._going)))
        staying = [picked(self._staying)] if self._staying else []
        return write("Concat", write.tokens(name, 0, self._special), *staying, sums, axis=1)
