"""Converting one step: its converters are tried in turn until one gives the step's own answers."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors
from toolkit.backends.formats.estimators import is_booster, is_from_sklearn, is_vectorizer
from toolkit.backends.onnxruntime import open_session
from toolkit.convert.sklearn.comparison import TOLERANCE, USE_SKLEARN, differing_rows
from toolkit.convert.sklearn.converters import categories, linear, neighbours, trees, vectorizers
from toolkit.convert.sklearn.converters.fallback import with_skl2onnx
from toolkit.convert.sklearn.edge_cases import CheckRows
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import DECISION_FUNCTION, Step
from toolkit.errors import Unsupported, explain, first_words

# A converter adds a step to a graph whose inputs are "X" and "texts". It returns None if the step
# is not of its kind, and raises an error that gives the cause if it cannot convert the step.
Converter = Callable[[GraphBuilder, Step], Outputs | None]

_BY_CLASS_NAME: dict[str, Converter] = {
    "Normalizer": linear.convert_normalizer,
    "OneHotEncoder": categories.convert_encoder,
    "OrdinalEncoder": categories.convert_encoder,
    "SimpleImputer": categories.convert_imputer,
    "TargetEncoder": categories.convert_encoder,
    "TfidfTransformer": vectorizers.convert_tfidf,
}
_NO_CONVERTER = "no converter is registered for it"


def convert_step(step: Step, rows: CheckRows) -> onnx.ModelProto:
    """Return a step's checked graph. `rows` are the inputs of the whole estimator."""
    causes: list[str] = []
    for converter in _converters_for(step):
        try:
            graph = GraphBuilder(step.inputs)
            with warnings.catch_warnings(action="ignore"):
                if (outputs := converter(graph, step)) is None:
                    continue
            model = _with_matching_outputs(graph.to_model(outputs), step)
            if not (differs := wrong_rows(model, step)).any():
                return model
            causes.insert(0, f"its converted form differs on {rows.describe(differs)}")
        except Exception as error:
            if known := explain(error):
                raise known from error
            is_unknown = type(error).__name__ in ("MissingShapeCalculator", "MissingConverter")
            causes.append(_NO_CONVERTER if is_unknown else first_words(error)[:200])
    hint = USE_SKLEARN
    if causes[0] == _NO_CONVERTER:
        hint += " To convert it, register a converter with skl2onnx."
    subject = "The model" if is_booster(step.estimator) and not step.name else f"The step {step}"
    raise Unsupported(f"{subject} cannot be converted to ONNX: {causes[0].rstrip('.')}.", hint)


def wrong_rows(
    model: onnx.ModelProto, step: Step, tolerance: float = TOLERANCE
) -> NDArray[np.bool_]:
    """Say for each sample row whether `model` gives another answer than the step."""
    return differing_rows(_run(model, step), step.outputs, tolerance, allows_ties=tolerance > 0)


def _run(model: onnx.ModelProto, step: Step) -> Tensors:
    return open_session(model.SerializeToString(), Settings(1)).infer(step.inputs)


def _converters_for(step: Step) -> list[Converter]:
    """List the converters to try, with the best first."""
    estimator, converters = step.estimator, []
    if is_booster(estimator):
        from toolkit.convert.sklearn.converters.boosters import convert_booster

        return [convert_booster]
    if step.kind == "FunctionTransformer":
        from toolkit.convert.sklearn.converters.functions import convert_function

        return [convert_function]
    if is_vectorizer(estimator) and is_from_sklearn(estimator):
        # skl2onnx's converter splits words by ASCII's rules, so it is not tried.
        return [vectorizers.convert_vectorizer]
    if step.method == DECISION_FUNCTION:
        return [trees.convert_trees, linear.convert_linear]
    if step.kind in _BY_CLASS_NAME:
        converters = [_BY_CLASS_NAME[step.kind]]
    elif step.is_last:
        converters = [trees.convert_trees, neighbours.convert_neighbours, linear.convert_linear]
    # Prefer the precision that scikit-learn uses, as rounding could change a later comparison.
    numbers = step.inputs.get("X")
    is_single = trees.rounds_to_float32(estimator) or numbers is None or numbers.dtype == np.float32
    dtypes = (np.float32, np.float64) if is_single else (np.float64, np.float32)
    return [*converters, *(partial(with_skl2onnx, dtype=dtype) for dtype in dtypes)]


def _with_matching_outputs(model: onnx.ModelProto, step: Step) -> onnx.ModelProto:
    """Cast and reshape a model's outputs to the types and shapes that scikit-learn gives."""
    found, graph = _run(model, step), GraphBuilder(step.inputs)
    included = graph.include(model, {name: name for name in step.inputs})
    outputs = {name: included[name] for name in step.outputs}
    for name, wanted in step.outputs.items():
        if wanted.dtype.kind != "U" and found[name].dtype != wanted.dtype:
            outputs[name] = graph.cast(outputs[name], wanted.dtype)
        if found[name].shape != wanted.shape:
            outputs[name] = graph.op("Reshape", outputs[name], [-1, *wanted.shape[1:]])
    return graph.to_model(outputs, step.outputs)
