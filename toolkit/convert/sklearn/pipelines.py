"""Converting a whole estimator step by step, with sample rows passing through it alongside."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import as_table, dense, outputs_of, unwrapped
from toolkit.bundle import TableSettings
from toolkit.convert.sklearn.converters.meta_estimators import Members, Rows, combiner_of
from toolkit.convert.sklearn.edge_cases import CheckRows
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.step_conversion import convert_step, wrong_rows
from toolkit.convert.sklearn.steps import PREDICT, Step

_NUMBERS, _TEXTS = "X", "texts"
_StepConverter = Callable[[Step], onnx.ModelProto]


@dataclass(frozen=True)
class _Table:
    """The columns that pass from one step to the next."""

    # For each column, whether it is among the numbers or the texts. None if nothing reads it.
    kinds: Sequence[str | None]
    # The graph's tensor for each kind. After the last step, these are the outputs.
    tensors: dict[str, str]
    # The sample rows as scikit-learn has them.
    data: Any


class _Assembler:
    """Joins the graphs of an estimator's steps into one."""

    def __init__(self, inputs: Tensors, convert: _StepConverter) -> None:
        self.graph, self._convert = GraphBuilder(inputs), convert

    def add(self, name: str, estimator: Any, table: _Table, method: str | None = None) -> _Table:
        """Add any estimator. `method` is what its last step is asked for, as in Step."""
        estimator = unwrapped(estimator)
        is_identity = type(estimator).__name__ == "FunctionTransformer" and estimator.func is None
        if hasattr(estimator, "steps"):
            *transformers, (last_key, last) = estimator.steps
            for key, step in transformers:
                table = self.add(_nested(name, key), step, table)
            return self.add(_nested(name, last_key), last, table, method)
        if hasattr(estimator, "transformers_"):
            table = self._add_union(name, estimator, table, self._split(estimator, table))
        elif hasattr(estimator, "transformer_list"):
            branches = [(key, step, table) for key, step in estimator.transformer_list]
            table = self._add_union(name, estimator, table, branches)
        elif method == PREDICT and (combine := combiner_of(estimator)):
            add = partial(self._add_member, name, table)
            members = Members(self.graph, table.data, table.tensors.get(_NUMBERS), add)
            return replace(table, tensors=combine(estimator, members))
        elif not (estimator is None or estimator == "passthrough" or is_identity):
            is_text = [kind == _TEXTS for kind in table.kinds]
            return self._add_step(Step(name, estimator, table.data, is_text, method), table)
        if method is None:
            return table
        values = self.graph.cast(table.tensors[_NUMBERS], np.float64)
        return replace(table, tensors={"values": values})

    def _add_member(
        self, name: str, table: _Table, key: str, member: Any, method: str, rows: Rows | None
    ) -> Outputs:
        if rows:
            tensor, data = rows
            table = _Table([_NUMBERS] * data.shape[1], {_NUMBERS: tensor}, data)
        return self.add(_nested(name, key), member, table, method).tensors

    def _add_step(self, step: Step, table: _Table) -> _Table:
        outputs = self.graph.include(self._convert(step), table.tensors)
        if step.is_last:
            return replace(table, tensors=outputs)
        tensors = {_NUMBERS if name == "values" else _TEXTS: outputs[name] for name in outputs}
        kinds = table.kinds if step.keeps_texts else [_NUMBERS] * step.outputs["values"].shape[1]
        return _Table(kinds, tensors, step.transformed)

    def _split(self, estimator: Any, table: _Table) -> Iterator[tuple[str, Any, _Table]]:
        """Yield each transformer of a ColumnTransformer with its name and its own columns."""
        from sklearn.utils import _safe_indexing

        for key, step, selection in estimator.transformers_:
            columns = estimator._transformer_to_input_indices[key]
            if step == "drop" or not len(columns):
                continue
            tensors = {}
            for kind, tensor in table.tensors.items():
                if own := [
                    table.kinds[:at].count(kind) for at in columns if table.kinds[at] == kind
                ]:
                    tensors[kind] = self.graph.columns(tensor, own)
            data = _safe_indexing(table.data, selection, axis=1)
            yield key, step, _Table([table.kinds[at] for at in columns], tensors, data)

    def _add_union(
        self, name: str, union: Any, table: _Table, branches: Iterable[tuple[str, Any, _Table]]
    ) -> _Table:
        """Add the branches of a ColumnTransformer or a FeatureUnion, and join their columns."""
        graph, data = self.graph, union.transform(table.data)
        dtype = np.float32 if dense(data[:1]).dtype == np.float32 else np.float64
        kinds: list[str | None] = []
        parts: dict[str, list[str]] = {}
        for key, step, columns in (branch for branch in branches if branch[1] != "drop"):
            result = self.add(_nested(name, key), step, columns)
            kinds += result.kinds
            for kind, tensor in result.tensors.items():
                tensor = graph.cast(tensor, dtype) if kind == _NUMBERS else tensor
                if (weight := (union.transformer_weights or {}).get(key)) is not None:
                    tensor = graph.op("Mul", tensor, dtype(weight))
                parts.setdefault(kind, []).append(tensor)
        return _Table(kinds, {kind: graph.concat(parts[kind]) for kind in parts}, data)


def _nested(name: str, key: str) -> str:
    """Name a nested step as scikit-learn does in `get_params`."""
    return f"{name}__{key}" if name else key


def _assemble(
    estimator: Any, recipe: TableSettings, inputs: Tensors, convert: _StepConverter
) -> onnx.ModelProto:
    kinds: dict[int, str] = dict.fromkeys(recipe.number_columns, _NUMBERS)
    kinds |= dict.fromkeys(recipe.text_columns, _TEXTS)
    data, assembler = as_table(recipe, inputs, estimator), _Assembler(inputs, convert)
    table = _Table(list(map(kinds.get, range(recipe.width))), {name: name for name in inputs}, data)
    outputs = assembler.add("", estimator, table, PREDICT).tensors
    return assembler.graph.to_model(outputs, outputs_of(estimator)(data))


def to_onnx(estimator: Any, recipe: TableSettings, rows: CheckRows) -> onnx.ModelProto:
    """Convert an estimator, checking each of its steps on `rows`."""
    return _assemble(estimator, recipe, rows.tensors, partial(convert_step, rows=rows))


def step_at_fault(
    estimator: Any, recipe: TableSettings, check_rows: CheckRows, rows: Tensors
) -> str | None:
    """Name the first step whose conversion is wrong on `rows`, given scikit-learn's own inputs."""
    models: dict[tuple[str, str | None], onnx.ModelProto] = {}
    steps: list[Step] = []

    def convert(step: Step) -> onnx.ModelProto:
        return models.setdefault((step.name, step.method), convert_step(step, check_rows))

    def collect(step: Step) -> onnx.ModelProto:
        steps.append(step)
        return models[step.name, step.method]

    _assemble(estimator, recipe, check_rows.tensors, convert)
    _assemble(estimator, recipe, rows, collect)
    # A large difference is blamed first, although one in the last bit can also change a result.
    for tolerance in (1e-3, 1e-6, 0):
        for step in steps:
            if wrong_rows(models[step.name, step.method], step, tolerance).any():
                return str(step)
    return None
