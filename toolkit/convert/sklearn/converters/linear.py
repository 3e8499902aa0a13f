"""Linear regressors, linear classifiers' scores, and rows that are scaled to unit length."""

from typing import Any

import numpy as np
import onnx

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import as_labels, dense
from toolkit.convert.sklearn.drafts import Draft


def has_linear_scores(step: Any) -> bool:
    from sklearn.svm import LinearSVC

    # Every linear classifier inherits this one method.
    method = getattr(type(step), "decision_function", None)
    return method is LinearSVC.decision_function


def linear_graph(step: Any, inputs: Tensors, gives_scores: bool) -> onnx.ModelProto | None:
    """One call and no more, as at one row its overhead is all of the time."""
    from sklearn.linear_model import LinearRegression

    is_regressor = getattr(type(step), "predict", None) is LinearRegression.predict
    if not (has_linear_scores(step) if gives_scores else is_regressor):
        return None
    draft = Draft(inputs)
    return draft.finished({"values": _scores(draft, step, inputs["X"].dtype)})


def best_class(draft: Draft, step: Any, dtype: Any) -> str:
    """The label of a linear classifier that has a score for each class."""
    best = draft.add("ArgMax", _scores(draft, step, dtype), axis=1, keepdims=0)
    return draft.add("Gather", draft.constant(as_labels(step.classes_)), best)


def _scores(draft: Draft, step: Any, dtype: Any) -> str:
    weights = np.atleast_2d(dense(step.coef_)).T
    parts = (draft.constant(part, dtype) for part in (weights, step.intercept_))
    return draft.add("Gemm", "X", *parts)


def normalizer_graph(step: Any, inputs: Tensors) -> onnx.ModelProto:
    draft = Draft(inputs)
    return draft.finished({"values": normalized(draft, "X", step.norm, inputs["X"].dtype)})


def normalized(draft: Draft, rows: str, norm: str, dtype: Any) -> str:
    """Each row divided by its norm. A row of zeros stays as it is."""
    across = draft.constant([1], np.int64)
    if norm == "max":
        length = draft.add("ReduceMax", draft.add("Abs", rows), across)
    else:
        length = draft.add(f"Reduce{norm.upper()}", rows, across)
    is_zero = draft.add("Equal", length, draft.constant(0, dtype))
    return draft.add("Div", rows, draft.add("Where", is_zero, draft.constant(1, dtype), length))
