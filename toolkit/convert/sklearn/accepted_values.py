"""Finding which values an estimator accepts.

Its ONNX form would fail on other values or answer them with nonsense, so they are refused first.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import booster_categories, first_readers, without_missing
from toolkit.bundle import TableSettings

# More than these would take long to try, or would fill bundle.json.
_MAX_COLUMNS, _MAX_CHARACTERS = 2000, 100_000


def needed_columns(
    recipe: TableSettings, rows: Tensors, run: Callable[[Tensors], Tensors]
) -> tuple[int, ...]:
    """Find by bisection the columns in which `run` refuses a missing value. It takes `rows`."""

    def needed_among(columns: list[int]) -> list[int]:
        row = {name: tensor[:1].copy() for name, tensor in rows.items()}
        for name, tensor in row.items():
            held = recipe.text_columns if name == "texts" else recipe.number_columns
            tensor[0, np.isin(held, columns)] = "" if name == "texts" else np.nan
        try:
            run(row)
        except Exception:
            half = len(columns) // 2
            return needed_among(columns[:half]) + needed_among(columns[half:]) if half else columns
        return []

    # Elsewhere an empty text may be a text like any other.
    words = (at for at, known in recipe.categories.items() if "" not in known)
    read = sorted({*recipe.number_columns, *words})
    with warnings.catch_warnings(action="ignore"):
        return tuple(needed_among(read)) if len(read) <= _MAX_COLUMNS else ()


def categories_of(estimator: Any, recipe: TableSettings) -> dict[int, tuple[str | float, ...]]:
    """Return the known categories of each column whose encoder refuses unknown ones."""
    found: dict[int, tuple[str | float, ...]] = {}
    imputed: set[int] = set()
    for step, columns in first_readers(estimator, range(recipe.width)):
        marker = getattr(step, "missing_values", None)
        if isinstance(marker, str | int | float) and marker == marker:
            imputed.update(columns)
        elif getattr(step, "handle_unknown", None) == "error":
            for at, known in zip(columns, getattr(step, "categories_", ()), strict=False):
                kind = str if at in recipe.text_columns else float
                found[at] = tuple(map(kind, without_missing(known)))
    for at, (booster, known) in booster_categories(estimator, recipe.width).items():
        if booster.refuses_unseen_categories and not booster.has_lost_names(known):
            found[at] = tuple(known)
    found = {at: known for at, known in found.items() if at not in imputed}
    return found if len(ascii(found)) <= _MAX_CHARACTERS else {}
