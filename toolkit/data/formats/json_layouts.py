"""Finding the rows in a JSON document: a list, a wrapped list, pandas' layouts, or SQuAD's."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.data.columns import USUAL_NAMES, Columns
from toolkit.data.tables import name_key
from toolkit.data.unused_names import listed
from toolkit.errors import InputError

RECORDS = 'Give each example as an object, such as {"text": "Lovely.", "label": 1}.'

_WRAPPERS = ("data", "results", "items", "records", "rows", "examples", "instances", "inputs")
# An object that has a text under one of these keys is an example, whatever lists it holds.
_OWN_TEXTS = ("text", "sentence", "context", "premise", "sentence1")
_MAX_DEPTH = 3


def records_in(path: Path, document: Any, columns: Columns) -> list[Any]:
    if isinstance(document, list):
        return list(_squad_questions(path, document)) if _is_squad(document) else document
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no examples.", RECORDS)
    if isinstance(data := document.get("data"), list):
        names = document.get("columns")
        if isinstance(names, list) and all(isinstance(row, list) for row in data):
            return [dict(zip(map(str, names), row, strict=False)) for row in data]
        return records_in(path, data, columns)
    if (wrapped := _wrapped_list(path, document, columns)) is not None:
        return records_in(path, wrapped, columns)
    if not document or not all(isinstance(cells, list | dict) for cells in document.values()):
        return [document]
    if _are_objects(document.values()) and _is_by_row(path, document, columns):
        return list(document.values())
    # As pandas writes a table by default: each column is a list, or an object by row.
    rows: dict[Any, dict[str, Any]] = {}
    for name, cells in document.items():
        for key, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows.setdefault(key, {})[name] = cell
    return list(rows.values())


def _are_objects(values: Iterable[Any]) -> bool:
    return all(isinstance(value, dict) for value in values)


def _wrapped_list(path: Path, document: dict[str, Any], columns: Columns) -> list[Any] | None:
    """Return the list of rows in an object such as {"count": 2, "results": [...]}, if any."""
    values = list(document.values())
    if any(isinstance(document.get(key), str) for key in (*_OWN_TEXTS, columns.text or "text")):
        return None
    if len(values) > 1 and all(isinstance(own, list | dict) for own in values):
        # The columns of a table, and the rows of one, are all alike in type and size.
        are_alike = len({(type(own), len(own)) for own in values}) == 1
        if are_alike and not all(isinstance(own, list) and _are_objects(own) for own in values):
            return None
    lists = dict(_lists_in(document, "", _MAX_DEPTH))
    usual = [key for key in lists if key.rpartition(".")[2].casefold() in _WRAPPERS]
    chosen = usual or list(lists)
    if len(chosen) > 1:
        raise InputError(
            f"{path} has more than one list of rows: {listed(chosen)}.",
            "Save the one that is meant in a file of its own.",
        )
    if others := [key for key, rows in lists.items() if rows and key not in chosen]:
        progress.warn(f"Reading the list {chosen[0]!r} of {path}, not {listed(others)}.")
    return lists[chosen[0]] if chosen else None


def _lists_in(document: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Yield the lists that could be rows, each with the keys that lead to it."""
    for key, value in document.items():
        if isinstance(value, dict) and depth > 1 and not _are_row_numbers([key]):
            yield from _lists_in(value, f"{prefix}{key}.", depth - 1)
        elif isinstance(value, list) and not _are_row_numbers([key]):
            is_usual = key.casefold() in (*_WRAPPERS, "texts", "sentences")
            if is_usual or (value and isinstance(value[0], dict)):
                yield prefix + key, value


def _are_row_numbers(keys: Iterable[str]) -> bool:
    """Whether the keys are like those of a pandas index: whole numbers or dates."""
    return all(re.fullmatch(r"-?\d+(-\d\d-\d\d.*)?", key) for key in keys)


def _is_by_row(path: Path, document: dict[str, Any], columns: Columns) -> bool:
    """Tell pandas' orient="index" from its default, in which the outer keys name the columns."""
    inner = dict.fromkeys(key for cells in document.values() for key in cells)
    expected = set(map(name_key, (*columns.names, *USUAL_NAMES)))

    def mixes_types(cells: Iterable[Any]) -> bool:
        return len({isinstance(cell, str) for cell in cells if cell is not None}) > 1

    def signs() -> Iterator[tuple[bool, bool]]:
        """Yield whether each sign shows rows in the outer keys, and whether in the inner ones."""
        yield _are_row_numbers(document), _are_row_numbers(inner)
        yield (
            not expected.isdisjoint(map(name_key, inner)),
            not expected.isdisjoint(map(name_key, document)),
        )
        yield (
            any(mixes_types(cells.values()) for cells in document.values()),
            any(mixes_types(cells.get(key) for cells in document.values()) for key in inner),
        )

    for by_row, by_column in signs():
        if by_row != by_column:
            return by_row
    progress.warn(
        f"Reading the outer keys of {path} as its columns: {listed(document)}. If they are its "
        'rows, save it with orient="records".'
    )
    return False


def _is_squad(articles: list[Any]) -> bool:
    return any(isinstance(article, dict) and "paragraphs" in article for article in articles)


def _squad_questions(path: Path, articles: list[Any]) -> Iterator[dict[str, Any]]:
    for number, article in enumerate(articles, 1):
        try:
            for paragraph in article["paragraphs"]:
                for asked in paragraph["qas"]:
                    yield {
                        "question": asked["question"],
                        "context": paragraph["context"],
                        "answers": asked.get("answers"),
                        "id": asked.get("id"),
                        "title": article.get("title"),
                    }
        except (KeyError, TypeError) as error:
            cause = f"lacks {error}" if isinstance(error, KeyError) else "has another layout"
            raise InputError(
                f"{path} is not in SQuAD's form: article {number} {cause}.",
                "Each article has `paragraphs`; each of those a `context` and `qas`; and each of "
                "those a `question`.",
            ) from None
