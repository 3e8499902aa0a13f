"""Linear regressors, linear classifiers' scores, and scaling rows to unit length."""

from typing import Any

import numpy as np

from toolkit.backends.formats.estimators import dense
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import DECISION_FUNCTION, Step


def has_linear_scores(estimator: Any) -> bool:
    from sklearn.svm import LinearSVC

    # Every linear classifier inherits this one method.
    return getattr(type(estimator), DECISION_FUNCTION, None) is LinearSVC.decision_function


def convert_linear(graph: GraphBuilder, step: Step) -> Outputs | None:
    """Convert to a single operator, because for one row nearly all the time is overhead."""
    from sklearn.linear_model import LinearRegression

    if step.method == DECISION_FUNCTION:
        is_linear = has_linear_scores(step.estimator)
    else:
        is_linear = getattr(type(step.estimator), "predict", None) is LinearRegression.predict
    return {"values": linear_scores(graph, step)} if is_linear else None


def linear_scores(graph: GraphBuilder, step: Step) -> str:
    weights, dtype = np.atleast_2d(dense(step.estimator.coef_)).T, step.inputs["X"].dtype
    return graph.op(
        "Gemm", "X", weights.astype(dtype), np.asarray(step.estimator.intercept_, dtype)
    )


def convert_normalizer(graph: GraphBuilder, step: Step) -> Outputs:
    return {"values": normalize(graph, "X", step.estimator.norm, step.inputs["X"].dtype.type)}


def normalize(graph: GraphBuilder, rows: str, norm: str, dtype: type[np.floating]) -> str:
    """Divide each row by its norm. A row of zeros stays as it is."""
    if norm == "max":
        length = graph.op("ReduceMax", graph.op("Abs", rows), [1])
    else:
        length = graph.op(f"Reduce{norm.upper()}", rows, [1])
    is_zero = graph.op("Equal", length, dtype(0))
    return graph.op("Div", rows, graph.op("Where", is_zero, dtype(1), length))
