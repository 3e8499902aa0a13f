"""An XGBoost, LightGBM or CatBoost model as one ONNX ensemble that takes the library's branches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from toolkit.backends.formats.boosters import (
    LOST,
    BoostedModel,
    Categories,
    XGBoostModel,
    has_texts,
)
from toolkit.backends.formats.estimators import adapted
from toolkit.convert.sklearn.booster_trees import LIGHTGBM_ZERO, Forest, forest_of, set_features
from toolkit.convert.sklearn.converters.trees import Tree, ensemble_node
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import DECISION_FUNCTION, Step


def convert_booster(graph: GraphBuilder, step: Step) -> Outputs:
    model = adapted(step.estimator)
    forest = forest_of(model)
    is_single = forest.base.dtype == np.float32
    rows = _rows(graph, step, model, forest)
    node = ensemble_node(graph, rows, _with_base(forest), is_single)
    sums = graph.cast(node, np.float64)
    if step.method == DECISION_FUNCTION:
        return {"values": sums}
    classes = getattr(model, "classes_", None)
    if classes is None:
        values = _linked(graph, sums, forest)
        if model.is_multilabel:
            values = graph.cast(graph.op("Greater", values, 0.5), np.float64)
        elif forest.link == "softmax" and getattr(model, "objective", "") == "multi:softmax":
            values = graph.cast(graph.op("ArgMax", sums, axis=1), np.float64)
        return {"values": values}
    if len(forest.base) > 1:
        probabilities = _linked(graph, sums, forest)
    elif forest.link == "sigmoid":
        probabilities = graph.op("Softmax", graph.op("Mul", sums, [0.0, forest.scale]), axis=1)
    else:
        second = _linked(graph, sums, forest)
        probabilities = graph.concat([graph.op("Sub", 1.0, second), second])
    weights = model.class_weights
    scores = graph.op("Mul", probabilities, weights) if weights else probabilities
    return {"label": graph.best_class(classes, scores), "probabilities": probabilities}


def _with_base(forest: Forest) -> list[Tree]:
    """Start with trees of one leaf, so that the sums are added in the library's order."""
    zero, width = np.zeros(1, int), forest.trees[0].values.shape[1]
    starts = [
        Tree(zero, np.zeros(1), zero, zero, zero, forest.base[None, at : at + width], at)
        for at in range(0, len(forest.base), width)
    ]
    return [*starts, *forest.trees]


def _linked(graph: GraphBuilder, sums: str, forest: Forest) -> str:
    sums = sums if forest.scale == 1 else graph.op("Mul", sums, forest.scale)
    match forest.link:
        case "sigmoid":
            return graph.op(
                "Div", 1.0, graph.op("Add", graph.op("Exp", graph.op("Neg", sums)), 1.0)
            )
        case "softmax":
            return graph.op("Softmax", sums, axis=1)
        case "exp":
            return graph.op("Exp", sums)
        case "softplus":
            return graph.op("Log", graph.op("Add", graph.op("Exp", sums), 1.0))
        case "step":
            return graph.cast(graph.op("Greater", sums, 0.0), np.float64)
        case "square":
            return graph.op("Mul", sums, graph.op("Abs", sums))
    return sums


def _rows(graph: GraphBuilder, step: Step, model: BoostedModel, forest: Forest) -> str:
    """Return the rows as the trees test them: with codes for categories, and NaN where missing."""
    rows, dtype = "X", step.inputs["X"].dtype if "X" in step.inputs else None
    if model.categories:
        rows, dtype = _with_codes(graph, step.is_text, model), np.dtype(np.float64)
    if model.rounds_to_float32 and dtype != np.float32:
        rows, dtype = graph.cast(rows, np.float32), np.dtype(np.float32)
    if dtype != forest.base.dtype:
        rows = graph.cast(rows, forest.base.dtype)
    number, columns = forest.base.dtype.type, np.arange(model.n_features_in_)

    def missing_where(condition: str) -> str:
        return graph.op("Where", condition, number(np.nan), rows)

    if isinstance(model, XGBoostModel):
        # XGBoost takes what a sparse matrix leaves out for missing.
        for marker in [model.missing, 0] if sparse.issparse(step.data) else [model.missing]:
            rows = (
                rows if np.isnan(marker) else missing_where(graph.op("Equal", rows, number(marker)))
            )
    if forest.zero_is_missing:
        limits = np.where(np.isin(columns, forest.zero_is_missing), LIGHTGBM_ZERO, -1)
        rows = missing_where(graph.op("LessOrEqual", graph.op("Abs", rows), limits))
    if coded := set_features(forest.trees) - set(model.categories):
        whole = graph.op("Floor", rows)
        if not isinstance(model, XGBoostModel):
            # LightGBM rounds a code towards zero, so -0.5 is category 0.
            whole = graph.op(
                "Where",
                graph.op("Greater", rows, -1.0),
                graph.op("Floor", graph.op("Abs", rows)),
                rows,
            )
        rows = graph.op("Where", np.isin(columns, list(coded)), whole, rows)
    return rows


def _with_codes(graph: GraphBuilder, is_text: Sequence[bool], model: BoostedModel) -> str:
    numbers = graph.cast("X", np.float64)
    order = [at for at, own in enumerate(is_text) if not own and at not in model.categories]
    parts = [graph.columns(numbers, [is_text[:at].count(False) for at in order])] if order else []
    for at, known in model.categories.items():
        if is_text[at] != has_texts(known) and known:
            raise ValueError("its categories reach it as another type than it was fitted on")
        place = is_text[:at].count(is_text[at])
        column = graph.columns("texts" if is_text[at] else numbers, [place])
        # After the codes come a missing value and an unseen category. If the library refuses the
        # latter, it is left out, and the lookup fails too.
        codes = [*range(len(known)), np.nan, *([] if model.refuses_unseen_categories else [np.nan])]
        index = (_text_index if is_text[at] else _number_index)(graph, column, known)
        parts.append(graph.op("Gather", codes, index))
        order.append(at)
    return graph.columns(graph.concat(parts), np.argsort(order).tolist())


def _text_index(graph: GraphBuilder, column: str, known: Categories) -> str:
    if cut := [own for own in known if LOST in str(own)]:
        raise ValueError(
            f"XGBoost cuts off names of categories that are not ASCII, so {cut[0]!r} can only be "
            "matched by its start and its length"
        )
    indices = {str(own): at for at, own in enumerate(known)}
    return graph.lookup(column, {**indices, "": len(known)}, len(known) + 1)


def _number_index(graph: GraphBuilder, column: str, known: Any) -> str:
    """Look a number up by bisection, as comparing it with every category would take much memory."""
    order = np.argsort(known)
    size = 1 << len(known).bit_length()
    values = np.pad(np.array(known, float)[order], (0, size - len(known)), constant_values=np.nan)
    place = graph.op("Mul", graph.cast(graph.op("IsNaN", column), np.int64), 0)
    while size := size // 2:
        further = graph.op("Add", place, size)
        is_reached = graph.op("LessOrEqual", graph.op("Gather", values, further), column)
        place = graph.op("Where", is_reached, further, place)
    is_known = graph.op("Equal", graph.op("Gather", values, place), column)
    other = graph.op("Where", graph.op("IsNaN", column), len(known), len(known) + 1)
    return graph.op("Where", is_known, graph.op("Gather", np.append(order, 0), place), other)
