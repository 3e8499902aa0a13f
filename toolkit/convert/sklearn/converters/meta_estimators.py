"""Estimators that combine others: each member is converted alone, and the results are joined.

skl2onnx converts nested trees itself, and forgets which way they send a missing value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from toolkit.backends.formats.estimators import as_labels, dense, last_step
from toolkit.convert.sklearn.converters.linear import has_linear_scores
from toolkit.convert.sklearn.converters.trees import is_tree_ensemble
from toolkit.convert.sklearn.drafts import Draft

PREDICT, DECISION_FUNCTION = "predict", "decision_function"

# A tensor of numbers in the graph, and the sample rows that scikit-learn has in its place.
Rows = tuple[str, Any]
_Outputs = dict[str, str]


@dataclass(frozen=True)
class Members:
    """How a meta-estimator's members are added to the graph."""

    draft: Draft
    # The sample rows that reach the meta-estimator, and the tensor of their numbers, if any.
    data: Any
    numbers: str | None
    # From a member's name, the member, its method and its own rows, if any, to its outputs.
    add: Callable[[str, Any, str, Rows | None], _Outputs]

    def outputs(self, name: str, member: Any, rows: Rows | None = None) -> _Outputs:
        return self.add(name, member, PREDICT, rows)

    def scores(self, name: str, member: Any) -> str:
        return self.add(name, member, DECISION_FUNCTION, None)["values"]


def combiner_of(estimator: Any) -> Callable[[Any, Members], _Outputs] | None:
    """What joins this estimator's members; None if it is to be converted as one step."""
    combiner = _COMBINERS.get(type(estimator).__name__)
    if combiner is None or not type(estimator).__module__.startswith("sklearn."):
        return None
    is_multilabel = getattr(estimator, "multilabel_", False)
    if combiner is _stacking and isinstance(getattr(estimator, "classes_", None), list):
        return None
    if is_tree_ensemble(estimator) or (is_multilabel and not _are_classifiers(estimator)):
        return None
    ends = map(last_step, _asked_for_scores(estimator))
    return combiner if all(is_tree_ensemble(e) or has_linear_scores(e) for e in ends) else None


def _are_classifiers(estimator: Any) -> bool:
    return all(hasattr(member, "classes_") for member in estimator.estimators_)


def _asked_for_scores(estimator: Any) -> list[Any]:
    """The members whose decision_function the estimator calls."""
    if hasattr(estimator, "stack_method_"):
        pairs = zip(estimator.estimators_, _stack_methods(estimator), strict=True)
        return [member for member, method in pairs if method == DECISION_FUNCTION]
    members = [own.estimator for own in getattr(estimator, "calibrated_classifiers_", ())]
    if type(estimator).__name__.startswith("OneVs"):
        members = estimator.estimators_
    return [member for member in members if hasattr(member, DECISION_FUNCTION)]


def _stack_methods(estimator: Any) -> list[str]:
    return [method for method in estimator.stack_method_ if method != "drop"]


def _named(estimator: Any) -> Iterator[tuple[str, Any]]:
    given = getattr(estimator, "named_estimators_", None)
    pairs = given.items() if given else enumerate(estimator.estimators_)
    return ((str(name), member) for name, member in pairs if member != "drop")


def _mean(draft: Draft, parts: Sequence[str], weights: Sequence[float] | None = None) -> str:
    """Added in scikit-learn's order, so that a tie between classes is rounded as it is there."""
    if weights is not None:
        pairs = zip(parts, weights, strict=True)
        parts = [draft.add("Mul", part, draft.number(weight)) for part, weight in pairs]
    total = len(parts) if weights is None else np.sum(weights)
    return draft.add("Div", reduce(partial(draft.add, "Add"), parts), draft.number(total))


def _label(draft: Draft, estimator: Any, scores: str) -> str:
    best = draft.add("ArgMax", scores, axis=1, keepdims=0)
    return draft.add("Gather", draft.constant(as_labels(estimator.classes_)), best)


def _likeliest(draft: Draft, estimator: Any, probabilities: str) -> _Outputs:
    return {"label": _label(draft, estimator, probabilities), "probabilities": probabilities}


def _as_column(draft: Draft, outputs: _Outputs) -> str:
    """What `predict` gives, as numbers with one row for each row."""
    if "values" in outputs:
        return outputs["values"]
    return draft.add("Flatten", draft.cast(outputs["label"], np.float64), axis=1)


def _sigmoid(draft: Draft, scores: str) -> str:
    one = draft.number(1)
    return draft.add("Div", one, draft.add("Add", one, draft.add("Exp", draft.add("Neg", scores))))


def _both_classes(draft: Draft, second: str) -> str:
    return draft.joined([draft.add("Sub", draft.number(1), second), second])


def _shares(draft: Draft, parts: Sequence[str], if_all_zero: float) -> str:
    """The columns side by side, each divided by their sum."""
    total = reduce(partial(draft.add, "Add"), parts)
    is_zero = draft.add("Equal", total, draft.number(0))
    shares = draft.add("Div", draft.joined(parts), total)
    return draft.add("Where", is_zero, draft.number(if_all_zero), shares)


def _bagging(estimator: Any, members: Members) -> _Outputs:
    assert members.numbers
    draft, cells, parts = members.draft, dense(members.data), []
    classes = np.eye(len(getattr(estimator, "classes_", ())))
    for (name, member), columns in zip(
        _named(estimator), estimator.estimators_features_, strict=True
    ):
        rows = draft.picked(members.numbers, columns), cells[:, columns]
        found = members.outputs(name, member, rows)
        if "values" in found:
            parts.append(found["values"])
        elif "probabilities" not in found:
            parts.append(draft.add("Gather", draft.constant(classes), found["label"]))
        elif len(member.classes_) == len(classes):
            parts.append(found["probabilities"])
        else:
            places = draft.constant(classes[member.classes_])
            parts.append(draft.add("MatMul", found["probabilities"], places))
    mean = _mean(draft, parts)
    return _likeliest(draft, estimator, mean) if len(classes) else {"values": mean}


def _voting(estimator: Any, members: Members) -> _Outputs:
    draft, weights = members.draft, estimator._weights_not_none
    found = [members.outputs(name, member) for name, member in _named(estimator)]
    if not hasattr(estimator, "voting"):
        return {"values": _mean(draft, [own["values"] for own in found], weights)}
    if estimator.voting == "soft":
        mean = _mean(draft, [own["probabilities"] for own in found], weights)
        return _likeliest(draft, estimator, mean)
    classes = np.eye(len(estimator.classes_))
    votes = [
        draft.add("Gather", draft.constant(classes * weight), own["label"])
        for own, weight in zip(found, [1] * len(found) if weights is None else weights, strict=True)
    ]
    return {"label": _label(draft, estimator, reduce(partial(draft.add, "Add"), votes))}


def _stacking(estimator: Any, members: Members) -> _Outputs:
    draft, classes, parts = members.draft, getattr(estimator, "classes_", ()), []
    for (name, member), method in zip(_named(estimator), _stack_methods(estimator), strict=True):
        if method == DECISION_FUNCTION:
            parts.append(members.scores(name, member))
        elif method == PREDICT:
            parts.append(_as_column(draft, members.outputs(name, member)))
        else:
            chances = members.outputs(name, member)["probabilities"]
            parts.append(draft.picked(chances, [1]) if len(classes) == 2 else chances)
    if estimator.passthrough and members.numbers:
        parts.append(draft.cast(members.numbers, np.float64))
    rows = draft.joined(parts), dense(estimator.transform(members.data)).astype(np.float64)
    found = members.outputs("final_estimator", estimator.final_estimator_, rows)
    if "label" in found:
        labels = draft.constant(as_labels(estimator.classes_))
        found["label"] = draft.add("Gather", labels, found["label"])
    return found


def _multi_output(estimator: Any, members: Members) -> _Outputs:
    draft = members.draft
    parts = [_as_column(draft, members.outputs(*pair)) for pair in _named(estimator)]
    return {"values": draft.joined(parts)}


def _one_vs_rest(estimator: Any, members: Members) -> _Outputs:
    draft, has_scores = members.draft, hasattr(estimator.estimators_[0], DECISION_FUNCTION)
    scores, chances = zip(*(_one_class(members, *pair) for pair in _named(estimator)), strict=True)
    if estimator.multilabel_ or len(scores) == 1:
        limit = draft.number(0 if has_scores else 0.5)
        is_above = draft.add("Greater", draft.joined(scores), limit)
        if estimator.multilabel_:
            return {"values": draft.cast(is_above, np.float64)}
        place = draft.picked(draft.cast(is_above, np.int64), 0)
        label = draft.add("Gather", draft.constant(as_labels(estimator.classes_)), place)
    else:
        label = _label(draft, estimator, draft.joined(scores))
    if not hasattr(estimator, "predict_proba"):
        return {"label": label}
    found = _shares(draft, chances, 0) if chances[1:] else _both_classes(draft, chances[0])
    return {"label": label, "probabilities": found}


def _one_vs_one(estimator: Any, members: Members) -> _Outputs:
    """The class that wins most of its pairs. The members' scores break a tie."""
    draft, has_scores = members.draft, hasattr(estimator.estimators_[0], DECISION_FUNCTION)
    scores = draft.joined([_one_class(members, *pair)[0] for pair in _named(estimator)])
    wins = draft.add("Greater", scores, draft.number(0 if has_scores else 0.5))
    classes = np.eye(len(estimator.classes_))
    first, second = (classes[own] for own in np.triu_indices(len(classes), 1))
    signs = draft.constant(second - first)
    votes = draft.add("MatMul", draft.cast(wins, np.float64), signs)
    votes = draft.add("Add", votes, draft.constant(first.sum(0)))
    if len(classes) > 2:
        sums = draft.add("MatMul", scores, signs)
        size = draft.add("Add", draft.add("Abs", sums), draft.number(1))
        share = draft.add("Div", sums, draft.add("Mul", size, draft.number(3)))
        votes = draft.add("Add", votes, share)
    return {"label": _label(draft, estimator, votes)}


def _selected_features(estimator: Any, members: Members) -> _Outputs:
    assert members.numbers
    columns = np.flatnonzero(estimator.support_).tolist()
    rows = members.draft.picked(members.numbers, columns), dense(members.data)[:, columns]
    return members.outputs("estimator", estimator.estimator_, rows)


def _one_class(members: Members, name: str, member: Any) -> tuple[str, str]:
    """A binary member's score and its probability. Where it has only one, that stands for both."""
    draft, score = members.draft, None
    if hasattr(member, DECISION_FUNCTION):
        score = members.scores(name, member)
        if not hasattr(member, "predict_proba"):
            return score, score
        wanted = member.predict_proba(members.data)[:, 1]
        # For most, the probability follows from the score, which saves running the member twice.
        if np.allclose(1 / (1 + np.exp(-member.decision_function(members.data))), wanted, 1e-9):
            return score, _sigmoid(draft, score)
    found = members.outputs(name, member)
    chance = found["values"] if "values" in found else draft.picked(found["probabilities"], [1])
    return score or chance, chance


def _calibrated(estimator: Any, members: Members) -> _Outputs:
    folds = enumerate(estimator.calibrated_classifiers_)
    parts = [_calibrated_fold(members, str(at), fold) for at, fold in folds]
    return _likeliest(members.draft, estimator, _mean(members.draft, parts))


def _calibrated_fold(members: Members, name: str, fold: Any) -> str:
    draft, member, count = members.draft, fold.estimator, len(fold.classes)
    has_scores = hasattr(member, DECISION_FUNCTION)
    raw = (
        members.scores(name, member)
        if has_scores
        else members.outputs(name, member)["probabilities"]
    )
    if fold.method == "temperature":
        if not has_scores:
            raw = draft.add("Log", draft.add("Add", raw, draft.number(1e-12)))
        elif count == 2:
            raw = draft.joined([draft.add("Neg", raw), raw])
        logits = draft.add("Mul", raw, draft.number(fold.calibrators[0].beta_))
        return draft.add("Softmax", logits, axis=1)
    first = int(len(member.classes_) == 2 and not has_scores)
    mapped = [
        _calibration_curve(draft, calibrator, draft.picked(raw, [at]))
        for at, calibrator in enumerate(fold.calibrators, first)
    ]
    if count == 2:
        return _both_classes(draft, mapped[0])
    # A fold may have lacked a class, which then gets no probability.
    by_class = dict(zip(member.classes_.tolist(), mapped, strict=False))
    nothing = draft.add("Mul", mapped[0], draft.number(0))
    return _shares(draft, [by_class.get(own, nothing) for own in fold.classes.tolist()], 1 / count)


def _calibration_curve(draft: Draft, calibrator: Any, column: str) -> str:
    if hasattr(calibrator, "a_"):
        scaled = draft.add("Mul", column, draft.number(-calibrator.a_))
        return _sigmoid(draft, draft.add("Sub", scaled, draft.number(calibrator.b_)))
    # An isotonic curve is its first value, plus as much of each rising segment as lies below.
    knots, values = calibrator.X_thresholds_.astype(float), calibrator.y_thresholds_.astype(float)
    rising = np.flatnonzero(np.diff(values))
    if not len(rising):
        return draft.add("Add", draft.add("Mul", column, draft.number(0)), draft.number(values[0]))
    past = draft.add("Sub", column, draft.constant(knots[rising]))
    shares = draft.add("Div", past, draft.constant(np.diff(knots)[rising]))
    shares = draft.add("Clip", shares, draft.number(0), draft.number(1))
    rise = draft.add("MatMul", shares, draft.constant(np.diff(values)[rising, None]))
    return draft.add("Add", rise, draft.number(values[0]))


_COMBINERS: dict[str, Callable[[Any, Members], _Outputs]] = {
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
