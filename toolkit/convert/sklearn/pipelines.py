"""A whole estimator -> ONNX, a step at a time, with sample rows running beside the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import as_table, dense, outputs_of, unwrapped
from toolkit.bundle import TableRecipe
from toolkit.convert.sklearn.converters.meta_estimators import PREDICT, Members, Rows, combiner_of
from toolkit.convert.sklearn.drafts import Draft
from toolkit.convert.sklearn.edge_cases import CheckRows
from toolkit.convert.sklearn.steps import Step, step_graph

_NUMBERS, _TEXTS = "X", "texts"


@dataclass(frozen=True)
class _Flow:
    """Some columns: in the graph, and as scikit-learn has them."""

    # For each column, the tensor that holds it; None if nothing reads it.
    kinds: Sequence[str | None]
    tensors: dict[str, str]
    data: Any


class _Walk:
    def __init__(self, inputs: Tensors, graph_of: Callable[[Step], onnx.ModelProto]) -> None:
        self.draft, self._graph_of = Draft(inputs), graph_of

    def through(self, name: str, estimator: Any, flow: _Flow, method: str | None = None) -> _Flow:
        """`method` is what the last step is asked for. Past that, `tensors` has the outputs."""
        own = unwrapped(estimator)
        is_copy = type(own).__name__ == "FunctionTransformer" and own.func is None
        if own is None or own == "passthrough" or is_copy:
            found = flow
        elif hasattr(own, "steps"):
            for at, (key, step) in enumerate(own.steps, 1):
                flow = self.through(
                    _inner(name, key), step, flow, method if at == len(own.steps) else None
                )
            return flow
        elif hasattr(own, "transformers_"):
            found = self._side_by_side(name, own, flow, self._columns(own, flow))
        elif hasattr(own, "transformer_list"):
            found = self._side_by_side(
                name, own, flow, [(k, s, flow) for k, s in own.transformer_list]
            )
        elif method == PREDICT and (combiner := combiner_of(own)):
            add = partial(self._member, name, flow)
            members = Members(self.draft, flow.data, flow.tensors.get(_NUMBERS), add)
            return replace(flow, tensors=combiner(own, members))
        else:
            return self._step(
                Step(name, own, flow.data, [k == _TEXTS for k in flow.kinds], method), flow
            )
        if method is None:
            return found
        return replace(
            found, tensors={"values": self.draft.cast(found.tensors[_NUMBERS], np.float64)}
        )

    def _member(
        self, name: str, flow: _Flow, key: str, member: Any, method: str, rows: Rows | None
    ) -> dict[str, str]:
        if rows:
            tensor, data = rows
            flow = _Flow([_NUMBERS] * data.shape[1], {_NUMBERS: tensor}, data)
        return self.through(_inner(name, key), member, flow, method).tensors

    def _step(self, step: Step, flow: _Flow) -> _Flow:
        fed = dict(flow.tensors)
        found = self.draft.include(self._graph_of(step), fed)
        if step.is_last:
            return replace(flow, tensors=found)
        tensors = {_NUMBERS if name == "values" else _TEXTS: own for name, own in found.items()}
        kinds = flow.kinds if step.keeps_texts else [_NUMBERS] * step.outputs["values"].shape[1]
        return _Flow(kinds, tensors, step.transformed)

    def _columns(self, own: Any, flow: _Flow) -> list[tuple[str, Any, _Flow]]:
        from sklearn.utils import _safe_indexing

        branches = []
        for key, step, chosen in own.transformers_:
            places = own._transformer_to_input_indices[key]
            if step == "drop" or not len(places):
                continue
            tensors = {
                kind: self.draft.picked(tensor, inner)
                for kind, tensor in flow.tensors.items()
                if (
                    inner := [
                        flow.kinds[:at].count(kind) for at in places if flow.kinds[at] == kind
                    ]
                )
            }
            data = _safe_indexing(flow.data, chosen, axis=1)
            branches.append((key, step, _Flow([flow.kinds[at] for at in places], tensors, data)))
        return branches

    def _side_by_side(
        self, name: str, own: Any, flow: _Flow, branches: Sequence[tuple[str, Any, _Flow]]
    ) -> _Flow:
        draft, data = self.draft, own.transform(flow.data)
        dtype = np.float32 if dense(data[:1]).dtype == np.float32 else np.float64
        kinds: list[str | None] = []
        parts: dict[str, list[str]] = {}
        for key, step, given in (branch for branch in branches if branch[1] != "drop"):
            found = self.through(_inner(name, key), step, given)
            kinds += found.kinds
            for kind, tensor in found.tensors.items():
                tensor = draft.cast(tensor, dtype) if kind == _NUMBERS else tensor
                if (weight := (own.transformer_weights or {}).get(key)) is not None:
                    tensor = draft.add("Mul", tensor, draft.constant(weight, dtype))
                parts.setdefault(kind, []).append(tensor)
        return _Flow(kinds, {kind: draft.joined(own) for kind, own in parts.items()}, data)


def _inner(name: str, key: str) -> str:
    """As scikit-learn names a nested step's parameters."""
    return f"{name}__{key}" if name else key


def _walked(
    estimator: Any,
    recipe: TableRecipe,
    inputs: Tensors,
    graph_of: Callable[[Step], onnx.ModelProto],
) -> onnx.ModelProto:
    kinds: dict[int, str] = dict.fromkeys(recipe.number_columns, _NUMBERS)
    kinds |= dict.fromkeys(recipe.text_columns, _TEXTS)
    data, walk = as_table(recipe, inputs, estimator), _Walk(inputs, graph_of)
    flow = _Flow(list(map(kinds.get, range(recipe.width))), {name: name for name in inputs}, data)
    return walk.draft.finished(
        walk.through("", estimator, flow, PREDICT).tensors, outputs_of(estimator)(data)
    )


def converted(estimator: Any, recipe: TableRecipe, rows: CheckRows) -> onnx.ModelProto:
    return _walked(estimator, recipe, rows.tensors, partial(step_graph, rows=rows))


def step_at_fault(
    estimator: Any, recipe: TableRecipe, sample: CheckRows, rows: Tensors
) -> str | None:
    """Which step's converted form answers otherwise on `rows`, each fed by scikit-learn's own."""
    graphs: dict[tuple[str, str | None], onnx.ModelProto] = {}
    seen: list[tuple[Step, onnx.ModelProto]] = []

    def remembered(step: Step) -> onnx.ModelProto:
        return graphs.setdefault((step.name, step.method), step_graph(step, sample))

    def watched(step: Step) -> onnx.ModelProto:
        seen.append((step, graphs[step.name, step.method]))
        return seen[-1][1]

    _walked(estimator, recipe, sample.tensors, remembered)
    _walked(estimator, recipe, rows, watched)
    # A gross difference counts before a last bit, though that too can tip a later comparison.
    for near in (1e-3, 1e-6, 0):
        for step, graph in seen:
            if step.differs(graph, near).any():
                return str(step)
    return None
