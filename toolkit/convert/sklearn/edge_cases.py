"""Rows on which conversions go wrong: missing values, unseen categories and awkward texts."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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

_ROWS_OF_A_KIND = 48
_AWKWARD_TEXTS = (
    *("", " ", "?!", "a I", "3.5 1,000 42nd ½ x² ٣٤", "x-ray don't snake_case e.g. a@b.c #tag"),
    *(
        "Café NAÏVE Größe cafe\N{COMBINING ACUTE ACCENT}",
        "ПРИВЕТ мир ΟΔΟΣ İstanbul",
        "東京 서울 हिन्दी",
    ),
    *("\N{LATIN SMALL LIGATURE FI}ne 🙂", "the\tand\n\nof\N{NO-BREAK SPACE}it  "),
)
_SEPARATORS = (" ", " ", ", ", "-", "'", "_", "", "  ", "\n", " the ", " a ", " 7 ", "é ", ". ")
_ACCENTED = str.maketrans("aeiouc", "àéïôüç")

_Cells = NDArray[np.object_]


@dataclass(frozen=True)
class CheckRows:
    """The rows on which a conversion is compared with scikit-learn."""

    tensors: Tensors
    # For each row, what is unusual about it, or None for an ordinary one.
    kinds: Sequence[str | None]

    def describe(self, differs: NDArray[np.bool_]) -> str:
        """Describe the rows that differ, as in "12 of 400 test rows, all with zeros"."""
        kinds = dict.fromkeys(self.kinds[at] for at in np.flatnonzero(differs).tolist())
        which = "" if None in kinds else f", all with {' or '.join(map(str, kinds))}"
        return f"{differs.sum()} of {len(differs)} test rows{which}"


def with_edge_cases(
    estimator: Any, recipe: TableSettings, ordinary: Tensors, run: Callable[[Tensors], Tensors]
) -> CheckRows:
    """Append to `ordinary` the edge cases that the estimator accepts. `run` calls it."""
    columns_of = {"X": recipe.number_columns, "texts": list(recipe.text_columns)}
    count = len(next(iter(ordinary.values())))
    table = np.zeros((count, recipe.width), object)
    for name, own in ordinary.items():
        table[:, columns_of[name]] = own

    def tensors_of(cells: _Cells) -> Tensors:
        return {
            name: cells[:, columns_of[name]].astype(
                str if name == "texts" else own.dtype, order="C"
            )
            for name, own in ordinary.items()
        }

    def accepted(cells: _Cells) -> list[_Cells]:
        """Find by bisection the rows on which the estimator raises no error."""
        try:
            run(tensors_of(cells))
        except Exception:
            half = len(cells) // 2
            return accepted(cells[:half]) + accepted(cells[half:]) if half else []
        return [cells]

    parts: list[tuple[str | None, _Cells]] = [(None, table)]
    with warnings.catch_warnings(action="ignore"):
        for kind, cells in _edge_cases(estimator, recipe, table):
            parts += [(kind, own) for own in accepted(cells)]
    kinds = [kind for kind, cells in parts for _ in cells]
    return CheckRows(tensors_of(np.concatenate([cells for _, cells in parts])), kinds)


def _edge_cases(
    estimator: Any, recipe: TableSettings, table: _Cells
) -> Iterator[tuple[str, _Cells]]:
    random = np.random.default_rng(0)

    def changed(choices: dict[int, Sequence[Any]]) -> _Cells:
        """Draw ordinary rows, and replace more and more of these columns, from one to all."""
        cells, columns = table[random.integers(len(table), size=_ROWS_OF_A_KIND)], list(choices)
        shares = np.linspace(-0.5, 1, len(cells))
        for at, (row, share) in enumerate(zip(cells, shares, strict=True)):
            picked = np.flatnonzero(random.random(len(columns)) < share).tolist()
            for column in (columns[own] for own in [at % len(columns), *picked]):
                row[column] = choices[column][int(random.integers(len(choices[column])))]
        return cells

    categories: dict[int, Sequence[Any]] = {}
    documents: dict[int, Sequence[Any]] = {}
    missing: dict[int, Sequence[Any]] = {at: [np.nan] for at in recipe.number_columns}
    missing |= {at: [""] for at in recipe.text_columns}
    missing = {at: own for at, own in missing.items() if at not in recipe.needed_columns}
    boundaries: dict[int, Sequence[Any]] = {}
    for step, columns in first_readers(estimator, range(recipe.width)):
        if is_adapted_booster(step):
            boundaries |= {columns[at]: own for at, own in _boundary_values(step)}
            if not np.isnan(marker := getattr(step, "missing", np.nan)):
                missing |= {at: [np.nan, marker] for at in columns if at in recipe.number_columns}
        elif is_vectorizer(step):
            documents[columns[0]] = _awkward_texts(known_texts(step, 0), random)
        elif hasattr(step, "categories_"):
            categories |= dict(zip(columns, step.categories_, strict=False))
        elif isinstance(marker := getattr(step, "missing_values", None), str | int | float):
            is_text = isinstance(marker, str)
            marked = (at for at in columns if (at in recipe.text_columns) == is_text)
            missing |= {at: [*missing.get(at, ()), marker] for at in marked}
    categories |= {at: own for at, (_, own) in booster_categories(estimator, recipe.width).items()}
    unseen = {
        at: _unseen_categories(known, at in recipe.text_columns)
        for at, known in categories.items()
        if at not in recipe.categories
    }
    zeros: dict[int, Sequence[Any]] = {
        at: [0.0] for at in recipe.number_columns if at not in categories
    }
    for kind, choices in (
        ("missing values", missing),
        ("unseen categories", unseen),
        ("zeros", zeros),
        ("values on a threshold", boundaries),
        ("accents, digits or punctuation", documents),
    ):
        if choices:
            yield kind, changed(choices)


def _boundary_values(booster: Any) -> Iterator[tuple[int, Sequence[Any]]]:
    """Yield the values on either side of a column's thresholds, or codes that are no category's."""
    from toolkit.convert.sklearn.booster_trees import split_values

    for at, (values, are_codes) in split_values(booster).items():
        own: Any = np.unique(values).astype(np.float32 if booster.rounds_to_float32 else np.float64)
        if at not in booster.categories:
            odd = [-1, -0.5, *(own + 0.5), own[-1] + 100]
            yield at, odd if are_codes else [*own, *np.nextafter(own, np.inf)]


def _unseen_categories(known: Sequence[Any], is_text: bool) -> Sequence[Any]:
    present = without_missing(known)
    if is_text:
        return ["never seen", "São Tomé 7", f"{present[0]} ", str(present[-1]).swapcase()]
    low, high = float(min(present, default=0)), float(max(present, default=0))
    return [low - 1, low + 0.5, high + 1, high + 100]


def _awkward_texts(terms: Sequence[str], random: np.random.Generator) -> list[str]:
    """Make texts of known terms, with changed case, accents, repeats and odd separators."""
    unusual = [term for term in terms if not (term.isascii() and term.isalpha())] or terms
    spellings = (str, str, str.upper, str.title, lambda term: term.translate(_ACCENTED))
    texts = list(_AWKWARD_TEXTS)
    for at in range(3 * len(_AWKWARD_TEXTS)):
        pool = unusual if at % 2 else terms
        words = [pool[own] for own in random.integers(len(pool), size=5)]
        parts = (
            spellings[random.integers(len(spellings))](word) + str(random.choice(_SEPARATORS))
            for word in [*words, *words[:2], _AWKWARD_TEXTS[at % len(_AWKWARD_TEXTS)]]
        )
        texts.append("".join(parts))
    return texts
