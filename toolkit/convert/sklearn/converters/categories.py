"""Encoders and imputers of categories, as lookup tables filled in with the step's own answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.backends.formats.estimators import dense
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import Step


def convert_encoder(graph: GraphBuilder, step: Step) -> Outputs:
    encoder, count, parts = step.estimator, len(step.is_text), []
    is_one_hot = step.kind == "OneHotEncoder"
    if is_one_hot:
        widths = encoder._n_features_outs
    else:
        widths = [len(encoder.get_feature_names_out()) // count] * count
    for at, end in enumerate(np.cumsum(widths)):
        known, is_text = encoder.categories_[at], step.is_text[at]
        column = graph.columns("texts" if is_text else "X", [step.is_text[:at].count(is_text)])
        index = (_text_index if is_text else _number_index)(graph, column, known)
        table = _encodings(encoder, at, is_text)[:, end - widths[at] : end]
        if not is_one_hot:
            rows = graph.op("Gather", dense(table).astype(np.float64), index)
            parts.append(graph.op("Flatten", rows, axis=1))
        elif widths[at]:
            positions = np.where(np.ravel(table.sum(1)), np.ravel(table.argmax(1)), -1)
            position = graph.op("Gather", positions.astype(np.int64), index)
            parts.append(graph.cast(graph.op("Equal", position, np.arange(widths[at])), np.float64))
    return {"values": graph.concat(parts)}


def _encodings(encoder: Any, at: int, is_text: bool) -> Any:
    """Return the encoder's output for each category of one column, and then for an unknown one.

    If the encoder refuses unknown categories, that row is left out and the lookup fails too.
    """
    import pandas

    values = list(encoder.categories_[at])
    if getattr(encoder, "handle_unknown", None) != "error":
        values.append("\0unknown" if is_text else np.nanmax([0, *map(float, values)]) + 1)
    names = getattr(encoder, "feature_names_in_", range(len(encoder.categories_)))
    columns = {}
    for index, (name, known) in enumerate(zip(names, encoder.categories_, strict=True)):
        cells = values if index == at else [known[0]] * len(values)
        # As objects, since pandas would otherwise turn the category None into NaN.
        columns[name] = pandas.Series(cells, dtype=object if known.dtype == object else None)
    frame = pandas.DataFrame(columns)
    found = encoder.transform(frame if hasattr(encoder, "feature_names_in_") else frame.to_numpy())
    return found.tocsr() if hasattr(found, "tocsr") else np.asarray(found)


def _text_index(graph: GraphBuilder, column: str, known: Sequence[Any]) -> str:
    indices = {value if isinstance(value, str) else "": at for at, value in enumerate(known)}
    return graph.lookup(column, indices, len(known))


def _number_index(graph: GraphBuilder, column: str, known: Sequence[Any]) -> str:
    values, column = np.array(known, np.float64), graph.cast(column, np.float64)
    is_equal = graph.op("Equal", column, [*values, 0.0])
    both_missing = graph.op("And", graph.op("IsNaN", column), [*np.isnan(values), False])
    # An extra last entry always matches, so it is the first match only for an unknown number.
    matches = graph.op("Or", graph.op("Or", is_equal, both_missing), [False] * len(values) + [True])
    return graph.op("ArgMax", graph.cast(matches, np.int32), axis=1, keepdims=1)


def convert_imputer(graph: GraphBuilder, step: Step) -> Outputs:
    imputer, is_text, outputs = step.estimator, np.array(step.is_text), {}
    marker, fills = imputer.missing_values, imputer.statistics_
    if "X" in step.inputs:
        dtype = step.inputs["X"].dtype
        if isinstance(marker, int | float) and marker == marker:
            is_missing = graph.op("Equal", "X", dtype.type(marker))
        else:
            is_missing = graph.op("IsNaN", "X")
        outputs["values"] = graph.op("Where", is_missing, fills[~is_text].astype(dtype), "X")
    if "texts" in step.inputs:
        blank = graph.constant(marker if isinstance(marker, str) else "")
        is_blank = graph.op("Equal", "texts", blank)
        return outputs | {"words": graph.op("Where", is_blank, fills[is_text].astype(str), "texts")}
    # It drops a column that was always empty, and may add columns that mark the missing values.
    kept = np.flatnonzero(~np.isnan(fills.astype(np.float64))).tolist()
    parts = [
        graph.columns(outputs["values"], kept) if len(kept) < len(fills) else outputs["values"]
    ]
    if imputer.indicator_ and len(marked := imputer.indicator_.features_):
        parts.append(graph.cast(graph.columns(is_missing, marked), dtype))
    return {"values": graph.concat(parts)}
