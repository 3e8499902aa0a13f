"""Converting any other step with skl2onnx, and working around its known faults."""

from functools import partial
from typing import Any

import numpy as np

from toolkit.backends.formats.estimators import is_from_sklearn
from toolkit.convert.sklearn.converters.linear import linear_scores
from toolkit.convert.sklearn.graph_builder import OPSETS, GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import Step


def with_skl2onnx(graph: GraphBuilder, step: Step, dtype: Any) -> Outputs:
    """Convert a step to compute in `dtype`."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType
    from sklearn.base import is_classifier
    from sklearn.preprocessing import StandardScaler

    _check_convertible(step)
    estimator, ((name, sample),) = step.estimator, step.inputs.items()
    number_type = FloatTensorType if dtype == np.float32 else DoubleTensorType
    input_type = (StringTensorType if name == "texts" else number_type)([None, sample.shape[1]])
    convert = partial(convert_sklearn, initial_types=[(name, input_type)], target_opset=OPSETS)
    # By default it multiplies by the inverse, whose rounding could change a later comparison.
    options: dict[object, Any] = {StandardScaler: {"div": "div"}}
    no_zipmap = {id(estimator): {"zipmap": False}} if is_classifier(estimator) else {}
    try:
        model = convert(estimator, options={**options, **no_zipmap})
    except NameError:
        # Its converter has no zipmap option.
        model = convert(estimator, options=options)
    rows = name if name == "texts" or sample.dtype == dtype else graph.cast(name, dtype)
    outputs = list(graph.include(model, {name: rows}).values())
    # A clusterer gives labels and then distances. Before another step, the distances are wanted.
    outputs = outputs if step.is_last else outputs[-1:]
    if step.kind == "PowerTransformer":
        # scikit-learn passes a missing value on, but skl2onnx turns it into a number.
        outputs = [graph.op("Where", graph.op("IsNaN", rows), rows, outputs[0])]
    if getattr(estimator, "loss", None) == "modified_huber" and len(estimator.classes_) > 2:
        # Its probabilities are clipped and often tie, and skl2onnx takes the label from those.
        outputs[0] = graph.best_class(estimator.classes_, linear_scores(graph, step))
    return dict(zip(step.outputs, outputs, strict=False))


def _check_convertible(step: Step) -> None:
    estimator = step.estimator
    if step.kind.startswith("HistGradient") and estimator.is_categorical_ is not None:
        raise ValueError("it splits on sets of categories, which skl2onnx takes for thresholds")
    predicts = step.is_last and hasattr(estimator, "predict")
    only_selects = hasattr(estimator, "get_support") and not predicts
    # On an infinite threshold, skl2onnx's search for the nearest float32 never ends.
    if is_from_sklearn(estimator) and not only_selects and _has_infinite_threshold(estimator):
        raise ValueError("skl2onnx cannot convert its trees' splits on missing values")
    if len(step.inputs) > 1:
        raise ValueError("it takes texts and numbers together")


def _has_infinite_threshold(part: Any) -> bool:
    """Say whether a tree, nested anywhere, has a split that only sets missing values apart."""
    if hasattr(part, "tree_"):
        return bool(np.isinf(part.tree_.threshold).any())
    if isinstance(part, list | tuple) or (isinstance(part, np.ndarray) and part.dtype == object):
        return any(map(_has_infinite_threshold, part))
    is_estimator = is_from_sklearn(part) or hasattr(part, "get_params")
    return is_estimator and _has_infinite_threshold(list(getattr(part, "__dict__", {}).values()))
