"""Encoders and imputers of categories, as lookups that are filled in by the step's own answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import dense
from toolkit.convert.sklearn.drafts import Draft

ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")


def encoder_graph(step: Any, inputs: Tensors, is_text: Sequence[bool]) -> onnx.ModelProto:
    draft, parts = Draft(inputs), []
    is_one_hot = type(step).__name__ == "OneHotEncoder"
    count = len(is_text)
    widths = (
        step._n_features_outs
        if is_one_hot
        else [len(step.get_feature_names_out()) // count] * count
    )
    for at, end in enumerate(np.cumsum(widths)):
        known, own = step.categories_[at], sum(k == is_text[at] for k in is_text[:at])
        column = draft.picked("texts" if is_text[at] else "X", [own])
        index = (
            _text_index(draft, column, known)
            if is_text[at]
            else _number_index(draft, column, known)
        )
        table = _answers(step, at, is_text[at])[:, end - widths[at] : end]
        if is_one_hot and widths[at]:
            hot = np.where(np.ravel(table.sum(1)), np.ravel(table.argmax(1)), -1)
            lit = draft.add("Gather", draft.constant(hot, np.int64), index)
            parts.append(
                draft.cast(
                    draft.add("Equal", lit, draft.constant(np.arange(widths[at]))), np.float64
                )
            )
        elif not is_one_hot:
            rows = draft.add("Gather", draft.constant(dense(table), np.float64), index)
            parts.append(draft.add("Flatten", rows, axis=1))
    return draft.finished({"values": draft.joined(parts)})


def _answers(step: Any, at: int, is_text: bool) -> Any:
    """Its output for each category of one column, and last for an unknown one if it takes that.

    If it does not, the lookup fails on one, as scikit-learn does.
    """
    import pandas

    known = list(step.categories_[at])
    if getattr(step, "handle_unknown", None) != "error":
        known.append("\0unknown" if is_text else np.nanmax([0, *map(float, known)]) + 1)
    columns = [
        known if i == at else [own[0]] * len(known) for i, own in enumerate(step.categories_)
    ]
    # As objects, since pandas would otherwise turn the category None into NaN.
    names = getattr(step, "feature_names_in_", range(len(columns)))
    frame = pandas.DataFrame(
        {
            name: pandas.Series(own, dtype=object if known.dtype == object else None)
            for name, own, known in zip(names, columns, step.categories_, strict=True)
        }
    )
    found = step.transform(frame if hasattr(step, "feature_names_in_") else frame.to_numpy())
    return found.tocsr() if hasattr(found, "tocsr") else np.asarray(found)


def _text_index(draft: Draft, column: str, known: Sequence[Any]) -> str:
    places = {own if isinstance(own, str) else "": at for at, own in enumerate(known)}
    return draft.add(
        "LabelEncoder",
        column,
        domain="ai.onnx.ml",
        keys_strings=list(places),
        values_int64s=list(places.values()),
        default_int64=len(known),
    )


def _number_index(draft: Draft, column: str, known: Sequence[Any]) -> str:
    values, column = np.array(known, np.float64), draft.cast(column, np.float64)
    # The last entry always matches, so that it is the first match only for an unknown number.
    same = draft.add("Equal", column, draft.constant([*values, 0]))
    gaps = draft.add("And", draft.add("IsNaN", column), draft.constant([*np.isnan(values), False]))
    found = draft.add(
        "Or", draft.add("Or", same, gaps), draft.constant([False] * len(values) + [True])
    )
    return draft.add("ArgMax", draft.cast(found, np.int32), axis=1, keepdims=1)


def imputer_graph(step: Any, inputs: Tensors, is_text: Sequence[bool]) -> onnx.ModelProto:
    draft, outputs, gaps = Draft(inputs), {}, {}
    for name, sample in inputs.items():
        fills = [
            own for own, k in zip(step.statistics_, is_text, strict=True) if k == (name == "texts")
        ]
        missing = step.missing_values
        if name == "texts":
            gaps[name] = draft.add(
                "Equal", name, draft.constant(missing if isinstance(missing, str) else "")
            )
        elif isinstance(missing, int | float) and missing == missing:
            gaps[name] = draft.add("Equal", name, draft.constant(missing, sample.dtype))
        else:
            gaps[name] = draft.add("IsNaN", name)
        filled = draft.add(
            "Where",
            gaps[name],
            draft.constant(fills, str if name == "texts" else sample.dtype),
            name,
        )
        outputs["words" if name == "texts" else "values"] = filled
    if not any(is_text):
        # It drops a column that was empty throughout, and may add where the gaps were.
        kept = np.flatnonzero(~np.isnan(step.statistics_.astype(np.float64))).tolist()
        parts = [
            draft.picked(outputs["values"], kept) if len(kept) < len(is_text) else outputs["values"]
        ]
        if step.indicator_ and len(marked := step.indicator_.features_):
            parts.append(draft.cast(draft.picked(gaps["X"], marked), inputs["X"].dtype))
        outputs["values"] = draft.joined(parts)
    return draft.finished(outputs)
