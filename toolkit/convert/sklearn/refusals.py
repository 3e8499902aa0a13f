"""The cells that an estimator refuses. Its conversion would answer them with nonsense, or fail."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import first_readers
from toolkit.bundle import TableRecipe

# More than these would take long to try, or would fill bundle.json.
_MOST_COLUMNS, _MOST_CHARACTERS = 2000, 100_000


def needed_columns(
    recipe: TableRecipe, rows: Tensors, run: Callable[[Tensors], Tensors]
) -> tuple[int, ...]:
    """Those in which it takes no gap. `run` is the estimator, and `rows` are some that it takes."""

    def among(columns: list[int]) -> list[int]:
        row = {name: own[:1].copy() for name, own in rows.items()}
        for name, own in row.items():
            held = recipe.text_columns if name == "texts" else recipe.number_columns
            own[0, np.isin(held, columns)] = "" if name == "texts" else np.nan
        try:
            run(row)
        except Exception:
            half = len(columns) // 2
            return among(columns[:half]) + among(columns[half:]) if half else columns
        return []

    # Elsewhere an empty text may be a text like any other.
    words = (at for at, known in recipe.categories.items() if "" not in known)
    read = sorted({*recipe.number_columns, *words})
    with warnings.catch_warnings(action="ignore"):
        return tuple(among(read)) if len(read) <= _MOST_COLUMNS else ()


def categories_of(estimator: Any, recipe: TableRecipe) -> dict[int, tuple[str | float, ...]]:
    """For each column whose encoder takes no unknown category, those that it knows."""
    found: dict[int, tuple[str | float, ...]] = {}
    rewritten: set[int] = set()
    for step, columns in first_readers(estimator, list(range(recipe.width))):
        gap = getattr(step, "missing_values", None)
        if isinstance(gap, str | int | float) and gap == gap:
            rewritten.update(columns)
        elif getattr(step, "handle_unknown", None) == "error":
            for at, known in zip(columns, getattr(step, "categories_", ()), strict=False):
                kind = str if at in recipe.text_columns else float
                found[at] = tuple(kind(own) for own in known if own is not None and own == own)
    found = {at: known for at, known in found.items() if at not in rewritten}
    return found if len(ascii(found)) <= _MOST_CHARACTERS else {}
