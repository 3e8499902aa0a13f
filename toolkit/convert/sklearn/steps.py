"""One step of an estimator -> an ONNX graph that is shown to answer as the step does."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors
from toolkit.backends.formats.estimators import dense, is_vectorizer, outputs_of
from toolkit.backends.onnxruntime import open_session
from toolkit.convert.sklearn.comparison import TOLERANCE, USE_SKLEARN, differing_rows
from toolkit.convert.sklearn.converters.categories import ENCODERS, encoder_graph, imputer_graph
from toolkit.convert.sklearn.converters.linear import best_class, linear_graph, normalizer_graph
from toolkit.convert.sklearn.converters.meta_estimators import DECISION_FUNCTION, PREDICT
from toolkit.convert.sklearn.converters.neighbours import neighbours_graph
from toolkit.convert.sklearn.converters.trees import (
    has_infinite_threshold,
    rounds_its_rows,
    tree_graph,
)
from toolkit.convert.sklearn.converters.vectorizers import tfidf_graph, vectorizer_graph
from toolkit.convert.sklearn.drafts import OPSETS, Draft
from toolkit.convert.sklearn.edge_cases import CheckRows
from toolkit.errors import Unsupported, explain, first_words

_NO_CONVERTER = "no converter is registered for it"


@dataclass(frozen=True)
class Step:
    """A step that is not made of others, with the rows that reach it."""

    name: str
    estimator: Any
    data: Any
    is_text: Sequence[bool]
    # Which method's result is wanted; None for `transform`, on the way to another step.
    method: str | None

    @property
    def is_last(self) -> bool:
        return self.method is not None

    def __str__(self) -> str:
        kind = type(self.estimator).__name__
        return f"{self.name} ({kind})" if self.name else kind

    @cached_property
    def inputs(self) -> Tensors:
        cells = np.array(self.data, object) if any(self.is_text) else dense(self.data)
        cells, tensors = cells.reshape(len(cells), -1), {}
        if not all(self.is_text):
            dtype = np.float32 if cells.dtype == np.float32 else np.float64
            tensors["X"] = np.ascontiguousarray(cells[:, ~np.array(self.is_text)], dtype)
        if any(self.is_text):
            words = cells[:, np.array(self.is_text)]
            tensors["texts"] = np.array(
                [[w if isinstance(w, str) else "" for w in r] for r in words]
            )
        return tensors

    @cached_property
    def transformed(self) -> Any:
        return self.estimator.transform(self.data)

    @cached_property
    def outputs(self) -> Tensors:
        if self.method == PREDICT:
            return outputs_of(self.estimator)(self.data)
        if self.method == DECISION_FUNCTION:
            scores = self.estimator.decision_function(self.data).astype(np.float64)
            return {"values": scores.reshape(len(scores), -1)}
        if self.keeps_texts:
            own = Step("", None, self.transformed, self.is_text, None).inputs
            return {"values" if name == "X" else "words": value for name, value in own.items()}
        found = dense(self.transformed)
        dtype = np.float32 if found.dtype == np.float32 else np.float64
        return {"values": found.astype(dtype).reshape(len(found), -1)}

    @property
    def keeps_texts(self) -> bool:
        return any(self.is_text) and hasattr(self.estimator, "statistics_")

    def differs(self, model: onnx.ModelProto, near: float = TOLERANCE) -> NDArray[np.bool_]:
        """For each row, whether `model` answers otherwise than the step."""
        found = open_session(model.SerializeToString(), Settings(1)).infer(self.inputs)
        return differing_rows(found, self.outputs, near, allows_ties=near > 0)


def step_graph(step: Step, rows: CheckRows) -> onnx.ModelProto:
    """`rows` are the estimator's inputs, from which the step's own came."""
    causes: list[str] = []
    for way in _ways(step):
        try:
            with warnings.catch_warnings(action="ignore"):
                if (raw := way()) is None:
                    continue
            model = _fitted_to(step, raw)
            if not (differs := step.differs(model)).any():
                return model
            causes.insert(0, f"its converted form differs on {rows.described(differs)}")
        except Exception as error:
            if known := explain(error):
                raise known from error
            is_unknown = type(error).__name__ in ("MissingShapeCalculator", "MissingConverter")
            causes.append(_NO_CONVERTER if is_unknown else first_words(error)[:200])
    can_register = causes[0] == _NO_CONVERTER
    raise Unsupported(
        f"The step {step} cannot be converted to ONNX: {causes[0].rstrip('.')}.",
        f"{USE_SKLEARN} To convert it, register a converter with skl2onnx."
        if can_register
        else USE_SKLEARN,
    )


def _ways(step: Step) -> Iterator[Callable[[], onnx.ModelProto | None]]:
    """The best first."""
    own, inputs, kind = step.estimator, step.inputs, type(step.estimator).__name__
    if kind == "FunctionTransformer":
        from toolkit.convert.sklearn.converters.functions import function_graph

        names = getattr(step.data, "columns", ())
        yield partial(function_graph, own, inputs, list(map(str, names)))
        return
    if is_vectorizer(own) and type(own).__module__.startswith("sklearn."):
        # skl2onnx's form splits words by ASCII's rules, so it is not tried.
        yield partial(vectorizer_graph, own, inputs)
        return
    if kind.startswith("HistGradient") and own.is_categorical_ is not None:
        yield _categorical_splits
        return
    if step.method == DECISION_FUNCTION:
        yield partial(tree_graph, own, inputs, gives_scores=True)
        yield partial(linear_graph, own, inputs, gives_scores=True)
        return
    if kind == "TfidfTransformer":
        yield partial(tfidf_graph, own, inputs)
    elif kind == "Normalizer":
        yield partial(normalizer_graph, own, inputs)
    elif kind in ENCODERS:
        yield partial(encoder_graph, own, inputs, step.is_text)
    elif kind == "SimpleImputer":
        yield partial(imputer_graph, own, inputs, step.is_text)
    elif step.is_last:
        yield partial(tree_graph, own, inputs, gives_scores=False)
        yield partial(neighbours_graph, own, inputs)
        yield partial(linear_graph, own, inputs, gives_scores=False)
    # Division as multiplying by the inverse, or float32 anywhere, could tip a later comparison.
    is_single = rounds_its_rows(own) or "X" not in inputs or inputs["X"].dtype == np.float32
    for dtype in (np.float32, np.float64) if is_single else (np.float64, np.float32):
        yield partial(_library_graph, step, dtype)


def _categorical_splits() -> onnx.ModelProto:
    raise ValueError("it splits on sets of categories, which skl2onnx takes for thresholds")


def _library_graph(step: Step, dtype: Any) -> onnx.ModelProto:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType
    from sklearn.base import is_classifier
    from sklearn.preprocessing import StandardScaler

    predicts = step.is_last and hasattr(step.estimator, "predict")
    only_selects = hasattr(step.estimator, "get_support") and not predicts
    is_sklearn = type(step.estimator).__module__.startswith("sklearn.")
    # On such a threshold, skl2onnx's search for the nearest float32 never ends.
    if is_sklearn and not only_selects and has_infinite_threshold(step.estimator):
        raise ValueError("skl2onnx cannot convert its trees' splits on missing values")
    if len(step.inputs) > 1:
        raise ValueError("it takes texts and numbers together")
    own, ((name, sample),) = step.estimator, step.inputs.items()
    kind = (
        StringTensorType
        if name == "texts"
        else FloatTensorType
        if dtype == np.float32
        else DoubleTensorType
    )
    options: dict[object, Any] = {StandardScaler: {"div": "div"}}

    def converted(**more: object) -> onnx.ModelProto:
        model: onnx.ModelProto = convert_sklearn(
            own,
            initial_types=[(name, kind([None, sample.shape[1]]))],
            options=options | ({id(own): more} if more else {}),
            target_opset=OPSETS,
        )
        return model

    try:
        raw = converted(zipmap=False) if is_classifier(own) else converted()
    except NameError:
        # Its converter has no such option.
        raw = converted()
    draft = Draft(step.inputs)
    fed = name if name == "texts" or sample.dtype == dtype else draft.cast(name, dtype)
    found = list(draft.include(raw, {name: fed}).values())
    # Of a clusterer that only transforms here, the distances come after the labels.
    found = found if step.is_last else found[-1:]
    if type(own).__name__ == "PowerTransformer":
        # scikit-learn passes a missing value on, and skl2onnx's form makes a number of it.
        found = [draft.add("Where", draft.add("IsNaN", fed), fed, found[0])]
    if getattr(own, "loss", None) == "modified_huber" and len(own.classes_) > 2:
        # Its probabilities are clipped and often tie, and skl2onnx takes the label from those.
        found[0] = best_class(draft, own, sample.dtype)
    return draft.finished(dict(zip(step.outputs, found, strict=False)))


def _fitted_to(step: Step, raw: onnx.ModelProto) -> onnx.ModelProto:
    """With just the types and shapes that scikit-learn gives."""
    found = open_session(raw.SerializeToString(), Settings(1)).infer(step.inputs)
    draft, outputs = Draft(step.inputs), {}
    inner = draft.include(raw, {name: name for name in step.inputs})
    for name, wanted in step.outputs.items():
        own = inner[name]
        if wanted.dtype.kind != "U" and found[name].dtype != wanted.dtype:
            own = draft.cast(own, wanted.dtype)
        if found[name].shape != wanted.shape:
            own = draft.add("Reshape", own, draft.constant([-1, *wanted.shape[1:]], np.int64))
        outputs[name] = own
    return draft.finished(outputs, step.outputs)
