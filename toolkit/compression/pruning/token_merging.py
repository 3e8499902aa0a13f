"""Merging a vision transformer's most alike tokens as it runs (ToMe: Bolya and others, 2023).

The tokens are split into two sets, and some of the first are averaged into their nearest in the
second, by their attention keys. Later attentions weigh a token by the patches that it stands for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from toolkit.backends import Tensors
from toolkit.compression.costs import node_flops
from toolkit.graph.nodes import attribute, is_op, operand, operands, values_read
from toolkit.graph.optimizations.attention import MASK_INPUT
from toolkit.graph.runtime import evaluate, shape_of
from toolkit.graph.writer import GraphWriter, clean_up, replace_inputs

# As shares of the depth. Earlier, tokens differ too much; later, little is left to save.
_DEPTHS = (0.28, 0.45, 0.62)


@dataclass(frozen=True)
class _MergePoint:
    attention: ir.Node
    # The first residual sum after it through which all tokens pass.
    node: ir.Node


class TokenMerger:
    """Plans and writes the merges in a model with traced shapes. `points` is empty if it cannot."""

    def __init__(self, model: ir.Model, inputs: Tensors) -> None:
        self._model = model
        attentions = [node for node in model.graph if is_op(node, "Attention")]
        keys = [shape_of(operand(node, 1)) for node in attentions]
        masks = [mask for node in attentions for mask in operands(node, MASK_INPUT)]
        self.tokens = keys[0][1] if keys else 0
        # The class token and its like stand before a square of patches.
        self._special = self.tokens - math.isqrt(self.tokens) ** 2
        self.points: list[_MergePoint] = []
        if (
            self._special
            and all(shape[1:-1] == (self.tokens,) for shape in keys)
            and not any(mask.any() for mask in evaluate(model, inputs, masks).values())
        ):
            chosen = dict.fromkeys(attentions[int(depth * len(attentions))] for depth in _DEPTHS)
            self.points = [point for node in chosen if (point := self._point_after(node))]

    def token_counts(self, share: float) -> list[int]:
        """Return the tokens left after each point, if each merges this share, up to a half."""
        counts = [self.tokens]
        for _ in self.points:
            counts.append(counts[-1] - int(share * (counts[-1] - self._special)))
        return counts[1:]

    def estimate_flops(self, counts: Sequence[int]) -> float:
        after = {point.node: count for point, count in zip(self.points, counts, strict=True)}
        total, share = 0.0, 1.0
        for node in self._model.graph:
            # An attention's cost grows with the number of queries and with the number of keys.
            sides = operands(node)[: 2 if node.op_type == "Attention" else 1]
            total += node_flops(node) * share ** sum(map(self._has_all_tokens, sides))
            share = after[node] / self.tokens if node in after else share
        return total

    def merge(self, counts: Sequence[int]) -> None:
        """Rewrite the model so that these numbers of tokens are left after its points."""
        writer, tokens = GraphWriter(self._model), self.tokens
        plan = {point.node: (point, n) for point, n in zip(self.points, counts, strict=True)}
        # How many patches each token stands for, once any have been merged.
        sizes: ir.Value | None = None
        merged: dict[ir.Value, ir.Value] = {}
        masks: dict[tuple[ir.Value, int], ir.Value] = {}
        for node in list(self._model.graph):
            if node.op_type == "Attention":
                node.resize_inputs(MASK_INPUT)
            if node.op_type == "Attention" and sizes:
                query = operand(node, 0)
                rows = tokens if self._has_all_tokens(query) else shape_of(query)[1]
                if (sizes, rows) not in masks:
                    weights = writer.before(node).add("Log", sizes)
                    row = writer.add("Reshape", weights, [0, 1, 1, tokens])
                    masks[sizes, rows] = writer.add("Expand", row, [1, 1, rows, 1])
                node.resize_inputs(MASK_INPUT + 1)
                node.replace_input_with(MASK_INPUT, masks[sizes, rows])
            replace_inputs(node, merged)
            if node in plan and plan[node][1] < tokens:
                (point, count), stream = plan[node], node.outputs[0]
                matching = _Matching(
                    writer.after(node), point.attention, self._special, tokens, count
                )
                weighted = writer.add("Mul", stream, sizes) if sizes else stream
                sizes = matching.summed(sizes or _ones_for_tokens(writer, stream))
                merged[stream], tokens = writer.add("Div", matching.summed(weighted), sizes), count
        clean_up(self._model)

    def _has_all_tokens(self, value: ir.Value) -> bool:
        return shape_of(value)[1:2] == (self.tokens,)

    def _point_after(self, attention: ir.Node) -> _MergePoint | None:
        graph = self._model.graph
        last_read = {value: at for at, node in enumerate(graph) for value in values_read(node)}
        live: set[ir.Value] = set()
        is_past = False
        for at, node in enumerate(graph):
            is_past = is_past or node is attention
            live |= {v for v in node.outputs if len(shape_of(v)) == 3 and self._has_all_tokens(v)}
            live = {value for value in live if last_read.get(value, 0) > at}
            if is_past and live == {node.outputs[0]} and is_op(node, "Add"):
                return _MergePoint(attention, node)
        return None


def _ones_for_tokens(writer: GraphWriter, stream: ir.Value) -> ir.Value:
    shape = writer.add("Concat", writer.add("Shape", stream, end=2), [1], axis=0)
    return writer.add("Expand", np.float32(1), shape)


class _Matching:
    """Writes the nodes that decide which tokens go into which, to leave `left` of `tokens`."""

    def __init__(
        self, writer: GraphWriter, attention: ir.Node, special: int, tokens: int, left: int
    ) -> None:
        self._add, self._special, self._tokens = writer.add, special, tokens
        add, merged, candidates = writer.add, tokens - left, (tokens - special + 1) // 2
        by_head = [0, 0, attribute(attention, "kv_num_heads", 1), -1]
        keys = add("ReduceMean", add("Reshape", operand(attention, 1), by_head), [2], keepdims=0)
        lengths = add("Max", add("ReduceL2", keys, [2]), np.float32(1e-12))
        first, second = self._two_sets(add("Div", keys, lengths))
        similarity = add("MatMul", first, add("Transpose", second, perm=[0, 2, 1]))
        best = add("TopK", add("ReduceMax", similarity, [2], keepdims=0), [candidates])
        order = writer.second_output(best, "merge.order")
        self._going = self._slice(order, 0, merged)
        self._staying = self._slice(order, merged, candidates) if merged < candidates else None
        nearest = add("ArgMax", similarity, axis=2, keepdims=0)
        nearest = add("GatherElements", nearest, self._going, axis=1)
        places = np.arange(tokens - special - candidates)[:, None]
        is_target = add("Equal", add("Unsqueeze", nearest, [1]), places)
        self._targets = add("Cast", is_target, to=ir.DataType.FLOAT)

    def summed(self, value: ir.Value) -> ir.Value:
        """Add each token that goes to its match, and leave it out."""
        add, (first, second) = self._add, self._two_sets(value)

        def picked(places: ir.Value) -> ir.Value:
            return add("GatherND", first, add("Unsqueeze", places, [2]), batch_dims=1)

        sums = add("Add", second, add("MatMul", self._targets, picked(self._going)))
        staying = [picked(self._staying)] if self._staying else []
        return add("Concat", self._slice(value, 0, self._special), *staying, sums, axis=1)

    def _slice(self, value: ir.Value, start: int, stop: int, step: int = 1) -> ir.Value:
        return self._add("Slice", value, [start], [stop], [1], [step])

    def _two_sets(self, value: ir.Value) -> list[ir.Value]:
        return [self._slice(value, self._special + first, self._tokens, 2) for first in (0, 1)]
