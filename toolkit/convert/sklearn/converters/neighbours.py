"""Nearest neighbours by Euclidean distance, on ONNX Runtime's CDist: one matrix product."""

from typing import Any

import numpy as np
import onnx

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import as_labels, dense
from toolkit.convert.sklearn.drafts import Draft

# A neighbour at no distance outweighs all others, as in scikit-learn.
_NEAREST = 1e-200


def neighbours_graph(step: Any, inputs: Tensors) -> onnx.ModelProto | None:
    """None for any other kind of step."""
    if type(step).__name__ not in ("KNeighborsClassifier", "KNeighborsRegressor"):
        return None
    if step.effective_metric_ != "euclidean" or step.weights not in (None, "uniform", "distance"):
        return None
    draft, classes = Draft(inputs), as_labels(getattr(step, "classes_", np.zeros(0)))
    known = draft.constant(dense(step._fit_X), np.float64)
    rows = draft.cast("X", np.float64)
    squares = draft.add("CDist", rows, known, domain="com.microsoft", metric="sqeuclidean")
    count = draft.constant([step.n_neighbors], np.int64)
    nearest, places = draft.add_several(2, "TopK", squares, count, largest=0)
    targets = np.eye(len(classes))[step._y] if len(classes) else step._y.reshape(len(step._y), -1)
    votes = draft.add("Gather", draft.constant(targets, np.float64), places)
    across, total = draft.constant([1], np.int64), draft.constant(step.n_neighbors, np.float64)
    if step.weights == "distance":
        distances = draft.add("Sqrt", draft.add("Max", nearest, draft.constant(_NEAREST)))
        weights = draft.add("Div", draft.constant(1.0), distances)
        votes = draft.add(
            "Mul", votes, draft.add("Unsqueeze", weights, draft.constant([2], np.int64))
        )
        total = draft.add("ReduceSum", weights, across)
    means = draft.add("Div", draft.add("ReduceSum", votes, across, keepdims=0), total)
    if not len(classes):
        return draft.finished({"values": means})
    label = draft.add(
        "Gather", draft.constant(classes), draft.add("ArgMax", means, axis=1, keepdims=0)
    )
    return draft.finished({"label": label, "probabilities": means})
