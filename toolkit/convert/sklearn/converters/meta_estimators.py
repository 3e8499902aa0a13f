"""Estimators that combine others: each member is converted alone, and the results are joined.

skl2onnx converts nested trees itself, and forgets which way they send a missing value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.backends.formats.estimators import as_labels, dense, is_from_sklearn, last_step
from toolkit.convert.sklearn.converters.linear import has_linear_scores
from toolkit.convert.sklearn.converters.trees import is_tree_ensemble
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import DECISION_FUNCTION, PREDICT

# A tensor of numbers in the graph, and the sample rows that scikit-learn has in its place.
Rows = tuple[str, Any]


@dataclass(frozen=True)
class Members:
    """Adds the members of a meta-estimator to the graph."""

    graph: GraphBuilder
    # The sample rows that reach the meta-estimator, and the tensor of their numbers, if any.
    data: Any
    numbers: str | None
    # Takes a member's name, the member, its method, and its own rows if it has any.
    add: Callable[[str, Any, str, Rows | None], Outputs]

    def outputs(self, name: str, member: Any, rows: Rows | None = None) -> Outputs:
        return self.add(name, member, PREDICT, rows)

    def scores(self, name: str, member: Any) -> str:
        return self.add(name, member, DECISION_FUNCTION, None)["values"]


def combiner_of(estimator: Any) -> Callable[[Any, Members], Outputs] | None:
    """Return the function that joins the members, or None to convert the estimator whole."""
    combiner = _COMBINERS.get(type(estimator).__name__)
    if combiner is None or not is_from_sklearn(estimator):
        return None
    if combiner is _stacking and isinstance(getattr(estimator, "classes_", None), list):
        return None
    is_multilabel = getattr(estimator, "multilabel_", False)
    if is_multilabel and not all(hasattr(member, "classes_") for member in estimator.estimators_):
        return None
    if is_tree_ensemble(estimator):
        return None
    ends = map(last_step, _scoring_members(estimator))
    return combiner if all(is_tree_ensemble(e) or has_linear_scores(e) for e in ends) else None


def _scoring_members(estimator: Any) -> list[Any]:
    """List the members whose decision_function the estimator calls."""
    if hasattr(estimator, "stack_method_"):
        pairs = zip(estimator.estimators_, _stack_methods(estimator), strict=True)
        return [member for member, method in pairs if method == DECISION_FUNCTION]
    members = [fold.estimator for fold in getattr(estimator, "calibrated_classifiers_", ())]
    if type(estimator).__name__.startswith("OneVs"):
        members = estimator.estimators_
    return [member for member in members if hasattr(member, DECISION_FUNCTION)]


def _stack_methods(estimator: Any) -> list[str]:
    return [method for method in estimator.stack_method_ if method != "drop"]


def _named_members(estimator: Any) -> Iterator[tuple[str, Any]]:
    given = getattr(estimator, "named_estimators_", None)
    pairs = given.items() if given else enumerate(estimator.estimators_)
    return ((str(name), member) for name, member in pairs if member != "drop")


def _mean(graph: GraphBuilder, parts: Sequence[str], weights: Sequence[float] | None = None) -> str:
    """Average in scikit-learn's order, so that a tie between classes is rounded as it is there."""
    if weights is not None:
        pairs = zip(parts, weights, strict=True)
        parts = [graph.op("Mul", part, float(weight)) for part, weight in pairs]
    total = len(parts) if weights is None else np.sum(weights)
    return graph.op("Div", graph.sum(parts), float(total))


def _classifier_outputs(graph: GraphBuilder, estimator: Any, probabilities: str) -> Outputs:
    label = graph.best_class(estimator.classes_, probabilities)
    return {"label": label, "probabilities": probabilities}


def _as_column(graph: GraphBuilder, outputs: Outputs) -> str:
    """Return what `predict` gives as a two-dimensional tensor of numbers."""
    if "values" in outputs:
        return outputs["values"]
    return graph.op("Flatten", graph.cast(outputs["label"], np.float64), axis=1)


def _sigmoid(graph: GraphBuilder, scores: str) -> str:
    return graph.op("Div", 1.0, graph.op("Add", 1.0, graph.op("Exp", graph.op("Neg", scores))))


def _both_classes(graph: GraphBuilder, second: str) -> str:
    return graph.concat([graph.op("Sub", 1.0, second), second])


def _normalized(graph: GraphBuilder, parts: Sequence[str], if_all_zero: float) -> str:
    """Join the columns, and divide each row by its sum."""
    total = graph.sum(parts)
    is_zero = graph.op("Equal", total, 0.0)
    shares = graph.op("Div", graph.concat(parts), total)
    return graph.op("Where", is_zero, if_all_zero, shares)


def _bagging(estimator: Any, members: Members) -> Outputs:
    assert members.numbers
    graph, cells, parts = members.graph, dense(members.data), []
    classes = np.eye(len(getattr(estimator, "classes_", ())))
    subsets = estimator.estimators_features_
    for (name, member), columns in zip(_named_members(estimator), subsets, strict=True):
        rows = graph.columns(members.numbers, columns), cells[:, columns]
        found = members.outputs(name, member, rows)
        if "values" in found:
            parts.append(found["values"])
        elif "probabilities" not in found:
            parts.append(graph.op("Gather", classes, found["label"]))
        elif len(member.classes_) == len(classes):
            parts.append(found["probabilities"])
        else:
            parts.append(graph.op("MatMul", found["probabilities"], classes[member.classes_]))
    mean = _mean(graph, parts)
    return _classifier_outputs(graph, estimator, mean) if len(classes) else {"values": mean}


def _voting(estimator: Any, members: Members) -> Outputs:
    graph, weights = members.graph, estimator._weights_not_none
    found = [members.outputs(name, member) for name, member in _named_members(estimator)]
    if not hasattr(estimator, "voting"):
        return {"values": _mean(graph, [outputs["values"] for outputs in found], weights)}
    if estimator.voting == "soft":
        mean = _mean(graph, [outputs["probabilities"] for outputs in found], weights)
        return _classifier_outputs(graph, estimator, mean)
    classes = np.eye(len(estimator.classes_))
    pairs = zip(found, [1] * len(found) if weights is None else weights, strict=True)
    votes = [graph.op("Gather", classes * weight, outputs["label"]) for outputs, weight in pairs]
    return {"label": graph.best_class(estimator.classes_, graph.sum(votes))}


def _stacking(estimator: Any, members: Members) -> Outputs:
    graph, classes, parts = members.graph, getattr(estimator, "classes_", ()), []
    methods = _stack_methods(estimator)
    for (name, member), method in zip(_named_members(estimator), methods, strict=True):
        if method == DECISION_FUNCTION:
            parts.append(members.scores(name, member))
        elif method == PREDICT:
            parts.append(_as_column(graph, members.outputs(name, member)))
        else:
            probabilities = members.outputs(name, member)["probabilities"]
            parts.append(graph.columns(probabilities, [1]) if len(classes) == 2 else probabilities)
    if estimator.passthrough and members.numbers:
        parts.append(graph.cast(members.numbers, np.float64))
    rows = graph.concat(parts), dense(estimator.transform(members.data)).astype(np.float64)
    found = members.outputs("final_estimator", estimator.final_estimator_, rows)
    if "label" in found:
        found["label"] = graph.op("Gather", as_labels(estimator.classes_), found["label"])
    return found


def _multi_output(estimator: Any, members: Members) -> Outputs:
    graph = members.graph
    parts = [_as_column(graph, members.outputs(*pair)) for pair in _named_members(estimator)]
    return {"values": graph.concat(parts)}


def _one_vs_rest(estimator: Any, members: Members) -> Outputs:
    graph, has_scores = members.graph, hasattr(estimator.estimators_[0], DECISION_FUNCTION)
    pairs = [_binary_member(members, name, member) for name, member in _named_members(estimator)]
    scores, probabilities = zip(*pairs, strict=True)
    if estimator.multilabel_ or len(scores) == 1:
        threshold = 0.0 if has_scores else 0.5
        is_above = graph.op("Greater", graph.concat(scores), threshold)
        if estimator.multilabel_:
            return {"values": graph.cast(is_above, np.float64)}
        index = graph.columns(graph.cast(is_above, np.int64), 0)
        label = graph.op("Gather", as_labels(estimator.classes_), index)
    else:
        label = graph.best_class(estimator.classes_, graph.concat(scores))
    if not hasattr(estimator, "predict_proba"):
        return {"label": label}
    found = (
        _normalized(graph, probabilities, 0.0)
        if len(scores) > 1
        else _both_classes(graph, probabilities[0])
    )
    return {"label": label, "probabilities": found}


def _one_vs_one(estimator: Any, members: Members) -> Outputs:
    """Predict the class that wins most of its pairs. The members' scores break a tie."""
    graph, has_scores = members.graph, hasattr(estimator.estimators_[0], DECISION_FUNCTION)
    scores = graph.concat([_binary_member(members, *pair)[0] for pair in _named_members(estimator)])
    wins = graph.op("Greater", scores, 0.0 if has_scores else 0.5)
    classes = np.eye(len(estimator.classes_))
    first, second = (classes[item] for item in np.triu_indices(len(classes), 1))
    signs = second - first
    votes = graph.op("MatMul", graph.cast(wins, np.float64), signs)
    votes = graph.op("Add", votes, first.sum(0))
    if len(classes) > 2:
        sums = graph.op("MatMul", scores, signs)
        size = graph.op("Add", graph.op("Abs", sums), 1.0)
        share = graph.op("Div", sums, graph.op("Mul", size, 3.0))
        votes = graph.op("Add", votes, share)
    return {"label": graph.best_class(estimator.classes_, votes)}


def _selected_features(estimator: Any, members: Members) -> Outputs:
    assert members.numbers
    columns = np.flatnonzero(estimator.support_).tolist()
    rows = members.graph.columns(members.numbers, columns), dense(members.data)[:, columns]
    return members.outputs("estimator", estimator.estimator_, rows)


def _binary_member(members: Members, name: str, member: Any) -> tuple[str, str]:
    """Return a binary member's score and probability. If it has only one, that is both."""
    graph, score = members.graph, None
    if hasattr(member, DECISION_FUNCTION):
        score = members.scores(name, member)
        if not hasattr(member, "predict_proba"):
            return score, score
        wanted = member.predict_proba(members.data)[:, 1]
        # For most, the probability follows from the score, which saves running the member twice.
        if np.allclose(1 / (1 + np.exp(-member.decision_function(members.data))), wanted, 1e-9):
            return score, _sigmoid(graph, score)
    found = members.outputs(name, member)
    probability = found.get("values") or graph.columns(found["probabilities"], [1])
    return score or probability, probability


def _calibrated(estimator: Any, members: Members) -> Outputs:
    folds = enumerate(estimator.calibrated_classifiers_)
    parts = [_calibrated_fold(members, str(at), fold) for at, fold in folds]
    return _classifier_outputs(members.graph, estimator, _mean(members.graph, parts))


def _calibrated_fold(members: Members, name: str, fold: Any) -> str:
    graph, member, count = members.graph, fold.estimator, len(fold.classes)
    has_scores = hasattr(member, DECISION_FUNCTION)
    if has_scores:
        raw = members.scores(name, member)
    else:
        raw = members.outputs(name, member)["probabilities"]
    if fold.method == "temperature":
        if not has_scores:
            raw = graph.op("Log", graph.op("Add", raw, 1e-12))
        elif count == 2:
            raw = graph.concat([graph.op("Neg", raw), raw])
        logits = graph.op("Mul", raw, float(fold.calibrators[0].beta_))
        return graph.op("Softmax", logits, axis=1)
    first = int(len(member.classes_) == 2 and not has_scores)
    mapped = [
        _calibration_curve(graph, calibrator, graph.columns(raw, [at]))
        for at, calibrator in enumerate(fold.calibrators, first)
    ]
    if count == 2:
        return _both_classes(graph, mapped[0])
    # A fold may have lacked a class, which then gets no probability.
    by_class = dict(zip(member.classes_.tolist(), mapped, strict=False))
    nothing = graph.op("Mul", mapped[0], 0.0)
    columns = [by_class.get(label, nothing) for label in fold.classes.tolist()]
    return _normalized(graph, columns, 1 / count)


def _calibration_curve(graph: GraphBuilder, calibrator: Any, column: str) -> str:
    if hasattr(calibrator, "a_"):
        scaled = graph.op("Mul", column, float(-calibrator.a_))
        return _sigmoid(graph, graph.op("Sub", scaled, float(calibrator.b_)))
    # An isotonic curve is its first value, plus as much of each rising segment as lies below.
    knots, values = calibrator.X_thresholds_.astype(float), calibrator.y_thresholds_.astype(float)
    rising = np.flatnonzero(np.diff(values))
    if not len(rising):
        return graph.op("Add", graph.op("Mul", column, 0.0), float(values[0]))
    past = graph.op("Sub", column, knots[rising])
    shares = graph.op("Div", past, np.diff(knots)[rising])
    shares = graph.op("Clip", shares, 0.0, 1.0)
    rise = graph.op("MatMul", shares, np.diff(values)[rising, None])
    return graph.op("Add", rise, float(values[0]))


_COMBINERS: dict[str, Callable[[Any, Members], Outputs]] = {
    "BaggingClassifier": _bagging,
    "BaggingRegressor": _bagging,
    "CalibratedClassifierCV": _calibrated,
    "MultiOutputClassifier": _multi_output,
    "MultiOutputRegressor": _multi_output,
    "OneVsOneClassifier": _one_vs_one,
    "OneVsRestClassifier": _one_vs_rest,
    "RFE": _selected_features,
    "RFECV": _selected_features,
    "StackingClassifier": _stacking,
    "StackingRegressor": _stacking,
    "VotingClassifier": _voting,
    "VotingRegressor": _voting,
}
