"""Synthetic rows for an estimator, drawn from what its first steps learnt about the columns."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import (
    booster_categories,
    first_readers,
    is_adapted_booster,
    is_vectorizer,
    known_texts,
    without_missing,
)
from toolkit.bundle import TableSettings
from toolkit.convert.sklearn.converters.trees import rounds_to_float32, splits_in

_ROWS = 256
# A split that only sets missing values apart has an infinite or a huge threshold.
_LARGEST_SPLIT = 1e38
_WEIGHTS = ("coef_", "components_", "cluster_centers_", "_fit_X")


def synthetic_rows(
    estimator: Any, recipe: TableSettings, run: Callable[[Tensors], Tensors]
) -> Tensors:
    """Draw sample rows. If `run` cannot take them, as with a logarithm, make them positive."""
    random = np.random.default_rng(0)
    columns: dict[int, NDArray[Any]] = {}
    readers = [pair for pair in first_readers(estimator, range(recipe.width)) if pair[0] != "drop"]
    # A later reader overrides an earlier one. An imputer knows least, and an encoder is strictest.
    readers.sort(key=lambda pair: hasattr(pair[0], "categories_") - hasattr(pair[0], "statistics_"))
    for step, own in readers:
        columns |= dict(zip(own, _columns_for(step, len(own), random), strict=False))
    for at, (_, known) in booster_categories(estimator, recipe.width).items():
        columns[at] = random.choice(known, _ROWS)
    tensors: dict[str, NDArray[Any]] = {}
    if own := recipe.number_columns:
        cells = [columns.get(at, random.standard_normal(_ROWS)) for at in own]
        is_single = all(
            rounds_to_float32(step) or _has_float32_weights(step) for step, _ in readers
        )
        tensors["X"] = np.array(cells, np.float32 if is_single else np.float64).T.copy()
    if recipe.text_columns:
        tensors["texts"] = np.array([columns[at] for at in recipe.text_columns], np.str_).T.copy()
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        if all(np.isfinite(v).all() for v in run(tensors).values() if v.dtype.kind == "f"):
            return tensors
    if "X" in tensors:
        whole = tensors["X"] % 1 == 0
        tensors["X"] = np.where(whole, tensors["X"], np.abs(tensors["X"]) + 0.1)
    return tensors


def _has_float32_weights(step: Any) -> bool:
    return any(
        getattr(vars(step).get(name), "dtype", None) == np.float32
        for name in _WEIGHTS
        if hasattr(step, "__dict__")
    )


def _columns_for(step: Any, count: int, random: np.random.Generator) -> list[NDArray[Any]]:
    """Draw the columns that a step reads, or none if it has learnt nothing about them."""
    noise = random.standard_normal((count, _ROWS))
    if is_vectorizer(step):
        words = random.choice(known_texts(step, 0), (_ROWS, 8))
        return [np.array([" ".join(row) for row in words])]
    if is_adapted_booster(step):
        from toolkit.convert.sklearn.booster_trees import split_values

        columns = list(noise)
        for at, (values, are_codes) in split_values(step).items():
            drawn = random.choice(values, _ROWS)
            columns[at] = drawn if are_codes else drawn + 0.2 * (values.std() or 1) * noise[at]
        return columns
    if hasattr(step, "categories_"):
        return [random.choice(without_missing(known), _ROWS) for known in step.categories_]
    if hasattr(step, "statistics_"):
        pairs = zip(step.statistics_, noise, strict=True)
        return [
            np.full(_ROWS, own) if isinstance(own, str) else np.nan_to_num(own) + row
            for own, row in pairs
        ]
    centre: Any = getattr(step, "mean_", getattr(step, "center_", None))
    spread: Any = getattr(step, "scale_", None)
    if hasattr(step, "data_min_"):
        centre, spread = step.data_min_ + step.data_range_ / 2, step.data_range_ / 4
    elif isinstance(rows := getattr(step, "_fit_X", None), np.ndarray):
        centre, spread = np.nanmean(rows, 0), np.nanstd(rows, 0)
    elif trees := list(splits_in(step)):
        used, thresholds = map(np.concatenate, zip(*trees, strict=True))
        splits = [
            thresholds[(used == at) & (abs(thresholds) < _LARGEST_SPLIT)] for at in range(count)
        ]
        centre = [own.mean() if own.size else 0 for own in splits]
        spread = [own.std() or 1 if own.size else 1 for own in splits]
    if np.shape(centre) != (count,):
        return []
    spread = spread if np.shape(spread) == (count,) else np.ones(count)
    return list(np.nan_to_num(np.array(centre)[:, None] + np.array(spread)[:, None] * noise))
