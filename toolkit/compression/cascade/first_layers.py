"""Cutting a transformer in two, and fitting a new head to what its first layers compute."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit.backends.checks.parity import Case
from toolkit.bundle import BundleInfo, TensorSpec
from toolkit.bundle.cascade import HIDDEN_OUTPUT
from toolkit.compression.costs import count_flops, node_flops
from toolkit.compression.distillation.student_graphs import (
    add_head,
    mean_over_tokens,
    token_mask,
    value_for,
)
from toolkit.compression.distillation.training_set import Schedule, shuffled_batches, teacher_logits
from toolkit.errors import Unsupported
from toolkit.graph.nodes import attribute, is_op, name_of, nodes_between, operand
from toolkit.graph.runtime import open_model, shape_of
from toolkit.graph.writer import GraphWriter, clean_up

_TRIED_CUTS = 12
_MAX_ROWS, _BATCH_TOKENS = 12_000, 512
# The ridge penalties to choose among, as multiples of the number of rows.
_PENALTIES = np.logspace(-4, 1, 11)


@dataclass(frozen=True)
class Halves:
    """A model's first layers, which have no output yet, and the layers after them."""

    front: ir.Model
    hidden: ir.Value
    rest: ir.Model

    @property
    def hidden_spec(self) -> TensorSpec:
        return _hidden_spec(self.hidden)


def _hidden_spec(states: ir.Value) -> TensorSpec:
    shape = "batch", "tokens", shape_of(states)[2]
    return TensorSpec(name=HIDDEN_OUTPUT, dtype="float32", shape=shape)


def cut_in_two(model: ir.Model, name: str, depth: float) -> Halves:
    """Cut a model with traced shapes at the hidden states nearest to `depth` of its operations."""
    total = count_flops(model)
    before = dict(zip(model.graph, accumulate(map(node_flops, model.graph)), strict=True))
    # Hidden states between two blocks are read both by the next block and by its residual sum.
    places = [
        node
        for node, flops in before.items()
        if is_op(node, "Add", "LayerNormalization") and 0 < flops < total
        if len(shape_of(node.outputs[0])) == 3 and len(node.outputs[0].uses()) > 1
    ]
    for node in sorted(places, key=lambda own: abs(before[own] - depth * total))[:_TRIED_CUTS]:
        cut = name_of(node.outputs[0])
        front_flops = sum(map(node_flops, nodes_between(model.graph, (), [cut])))
        if front_flops and front_flops + count_flops(rest := _after(model, cut)) <= total:
            front = model.clone()
            front.graph.outputs.pop().name = "toolkit.replaced"
            return Halves(front, _value(front, cut), rest)
    raise Unsupported(f"{name} has no hidden states at which it can be cut in two.", "")


def _value(model: ir.Model, name: str) -> ir.Value:
    return ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)[name]


def _after(model: ir.Model, cut: str) -> ir.Model:
    """Return the layers after a tensor, which they take as a further input."""
    rest = model.clone()
    old = _value(rest, cut)
    shape = shape_of(old)
    hidden = value_for(_hidden_spec(old))
    hidden.meta.update(old.meta)
    rest.graph.inputs.append(hidden)
    for node in rest.graph:
        # A mask takes its length from the first layer, which would then have to run again.
        is_length = is_op(node, "Shape") and 0 < attribute(node, "end", 0) <= 2
        if is_length and shape_of(operand(node, 0))[:2] == shape[:2]:
            node.replace_input_with(0, hidden)
    old.replace_all_uses_with(hidden)
    clean_up(rest)
    return rest


def add_fitted_head(
    halves: Halves, info: BundleInfo, cases: Sequence[Case], seconds: float
) -> ir.Value:
    """Give the front the main output, by ridge regression on its pooled states. Return those."""
    front, hidden = halves.front, halves.hidden
    writer, inputs = GraphWriter(front), {name_of(value): value for value in front.graph.inputs}
    mean = mean_over_tokens(
        writer, hidden, token_mask(writer, hidden, inputs.get(info.mask_input or ""))
    )
    pooled = writer.add("Concat", writer.add("Gather", hidden, np.int64(0), axis=1), mean, axis=1)
    front.graph.outputs.append(pooled)
    clean_up(front)

    session, features, logits, began = open_model(front), [], [], time.monotonic()
    for _, batch in shuffled_batches(cases, Schedule(np.inf, 1, _BATCH_TOKENS, info.fixed_batch)):
        features.append(session.infer(batch.inputs)[name_of(pooled)])
        logits.append(teacher_logits(info, batch))
        if sum(map(len, features)) >= _MAX_ROWS or time.monotonic() - began > seconds:
            break
    front.graph.outputs.pop()
    weights, bias = ridge_regression(np.concatenate(features), np.concatenate(logits))
    add_head(writer, front.graph, info, pooled, weights, bias)
    return pooled


def ridge_regression(x: NDArray[Any], y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return weights with a row for each column of `y`, and a bias.

    Generalized cross-validation chooses the penalty.
    """
    count, centre, spread = len(x), x.mean(axis=0), x.std(axis=0) + 1e-6
    scaled, targets = ((x - centre) / spread).astype(np.float64), y - y.mean(axis=0)
    powers, directions = np.linalg.eigh(scaled.T @ scaled)
    projected = directions.T @ (scaled.T @ targets)

    def solution(penalty: float) -> NDArray[Any]:
        found: NDArray[Any] = directions @ (projected / (powers + penalty * count)[:, None])
        return found

    def error(penalty: float) -> float:
        freedom = (powers / (powers + penalty * count)).sum() + 1
        squares = np.square(scaled @ solution(penalty) - targets).sum()
        return float(squares / max(count - freedom, 1e-6) ** 2)

    weights = solution(min(_PENALTIES, key=error)).T / spread
    return weights, y.mean(axis=0) - weights @ centre
