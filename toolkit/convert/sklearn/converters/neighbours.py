"""Nearest neighbours by Euclidean distance, on ONNX Runtime's CDist: one matrix product."""

import numpy as np

from toolkit.backends.formats.estimators import dense
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import Step

# With this floor, a neighbour at distance zero outweighs all others, as it does in scikit-learn.
_SMALLEST_SQUARE = 1e-200


def convert_neighbours(graph: GraphBuilder, step: Step) -> Outputs | None:
    knn = step.estimator
    if step.kind not in ("KNeighborsClassifier", "KNeighborsRegressor"):
        return None
    if knn.effective_metric_ != "euclidean" or knn.weights not in (None, "uniform", "distance"):
        return None
    rows, known = graph.cast("X", np.float64), dense(knn._fit_X).astype(np.float64, copy=False)
    squares = graph.op("CDist", rows, known, domain="com.microsoft", metric="sqeuclidean")
    nearest, indices = graph.smallest(squares, [int(knn.n_neighbors)])
    count = len(getattr(knn, "classes_", ()))
    targets = np.eye(count)[knn._y] if count else knn._y.reshape(len(knn._y), -1)
    votes = graph.op("Gather", graph.constant(targets, np.float64), indices)
    total = graph.constant(knn.n_neighbors, np.float64)
    if knn.weights == "distance":
        weights = graph.op("Div", 1.0, graph.op("Sqrt", graph.op("Max", nearest, _SMALLEST_SQUARE)))
        votes = graph.op("Mul", votes, graph.op("Unsqueeze", weights, [2]))
        total = graph.op("ReduceSum", weights, [1])
    means = graph.op("Div", graph.op("ReduceSum", votes, [1], keepdims=0), total)
    if not count:
        return {"values": means}
    return {"label": graph.best_class(knn.classes_, means), "probabilities": means}
