"""Running an ONNX graph on NumPy, with compiled functions in place of its tree ensembles."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto

from toolkit.backends import Tensors
from toolkit.backends.formats.tree_ensembles import Ensemble, read_ensemble
from toolkit.backends.numpy_operators import Step, attributes_of, step_for

# Takes rows of any numeric type, and returns their sums, or the softmax of those, in float64.
Sums = Callable[[NDArray[Any]], NDArray[np.float64]]
# Takes an ensemble, and whether the softmax is wanted.
Compiler = Callable[[Ensemble, bool], Sums]


def compiled_steps(
    graph: GraphProto, opsets: dict[str, int], constants: Tensors, compile_trees: Compiler
) -> Iterator[tuple[str, Step]]:
    """Yield each step with its kind.

    ONNX's operator adds in double only if its rows are doubles, and always returns float32, so
    graphs cast before and after it. A compiled function takes the place of both casts, and of a
    softmax that follows, since for one row each step costs about as much as a hundred trees.
    """
    readers: dict[str, list[NodeProto | None]] = {own.name: [None] for own in graph.output}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    # A subgraph may read any tensor without listing it.
    is_flat = not any(own.HasField("g") for node in graph.node for own in node.attribute)

    def only_reader(name: str, kind: str) -> NodeProto | None:
        first, *others = readers.get(name, [None])
        return first if is_flat and first and not others and first.op_type == kind else None

    widened = {node.output[0]: node.input[0] for node in graph.node if _widens(node)}
    steps: dict[str, tuple[str, Step] | None] = {}
    for node in graph.node:
        is_trees = node.op_type == "TreeEnsembleRegressor"
        if not (is_trees and (ensemble := read_ensemble(attributes_of(node)))):
            if node.output[0] not in steps:
                steps[node.output[0]] = node.op_type, step_for(node, opsets)
            continue
        (source,), (result,), has_softmax = node.input, node.output, False
        if source in widened and only_reader(source, node.op_type):
            steps[source], source = None, widened[source]
        if cast := _widens(only_reader(result, "Cast")):
            result = cast.output[0]
            # For two classes, the first one's score is zero and the second one's is the sum.
            spread = only_reader(result, "Mul") if len(ensemble.base) == 1 else None
            if spread and not np.array_equal(constants.get(spread.input[1], ()), [0, 1]):
                spread = None
            softmax = only_reader(spread.output[0] if spread else result, "Softmax")
            if softmax and attributes_of(softmax).get("axis") == 1 and not ensemble.base.any():
                if spread:
                    ensemble = replace(ensemble, targets=ensemble.targets + 1, base=np.zeros(2))
                    steps[spread.output[0]] = None
                steps[result], result, has_softmax = None, softmax.output[0], True
        sums = compile_trees(ensemble, has_softmax)
        steps[result] = node.op_type, _step(sums, source, result, is_double=bool(cast))
    return filter(None, steps.values())


def _widens(node: NodeProto | None) -> NodeProto | None:
    """Return the node if it casts to double."""
    is_cast = node and node.op_type == "Cast"
    return node if node and is_cast and attributes_of(node)["to"] == TensorProto.DOUBLE else None


def _step(sums: Sums, source: str, result: str, is_double: bool) -> Step:
    def step(values: dict[str, Any]) -> None:
        found = sums(values[source])
        values[result] = found if is_double else found.astype(np.float32)

    return step
