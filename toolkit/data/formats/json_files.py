"""Reading JSON Lines, SQuAD's JSON, and tables that were saved as one JSON document."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from toolkit.data.tables import Table, in_chunks, table_of
from toolkit.data.text_files import TextFile, excerpt, numbered_lines
from toolkit.errors import InputError

SUFFIXES = (".json", ".jsonl", ".ndjson")

_RECORDS = 'Give each example as an object, such as {"text": "Lovely.", "label": 1}.'

_MakeObject = Callable[[list[tuple[str, Any]]], Any]


def is_json(file: TextFile) -> bool:
    if (suffix := file.path.suffix.lower()) in (".csv", ".tsv", *SUFFIXES):
        return suffix in SUFFIXES
    return next(numbered_lines(file.lines()))[1].startswith('{"')


def reader(file: TextFile) -> Callable[[], Iterator[Table]]:
    if _is_json_lines(file):
        names = _keys_in(_line_records(file))
        return lambda: _tables(file.path, _line_records(file), names, "line")
    records = list(enumerate(_document_records(file.path, parse_json(file.path, file.text())), 1))
    if not records:
        raise InputError(f"{file.path} has no examples.", _RECORDS)
    return partial(_tables, file.path, records, _keys_in(records), "record")


def _is_json_lines(file: TextFile) -> bool:
    """Tell JSON Lines from one document. In the first, more follows a whole object on line 1."""
    if file.path.suffix.lower() in SUFFIXES[1:]:
        return not next(numbered_lines(file.lines()))[1].startswith("[")
    with suppress(InputError, ValueError, RecursionError):
        (_, first), _ = islice(numbered_lines(file.lines()), 2)
        return isinstance(json.loads(first), dict)
    return False


def parse_json(
    path: Path, text: str, line: int | None = None, make_object: _MakeObject | None = None
) -> Any:
    """Parse the whole of `path`, or the one `line` of it, and name the place of any fault."""
    try:
        return json.loads(text, strict=False, object_pairs_hook=make_object)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise InputError(
            f"{path}, line {line or getattr(error, 'lineno', 1)}, is not valid JSON "
            f"({getattr(error, 'msg', cause)})" + (f": {excerpt(text)}." if line else "."),
            "Put one whole example on each line." if line else "Correct it, or save it again.",
        ) from None


def _line_records(file: TextFile) -> Iterator[tuple[int, Any]]:
    return ((n, parse_json(file.path, line, n)) for n, line in numbered_lines(file.lines()))


def _as_row(record: Any) -> Any:
    return {"text": record} if isinstance(record, str) else record


def _keys_in(records: Iterable[tuple[int, Any]]) -> list[str]:
    """Return the keys of all the records, so that a late key is a column from the first row on."""
    rows = (_as_row(record) for _, record in records)
    return list({key: None for row in rows if isinstance(row, dict) for key in row})


def _tables(
    path: Path, records: Iterable[tuple[int, Any]], names: list[str], unit: str
) -> Iterator[Table]:
    for chunk in in_chunks(records):
        rows = [_as_row(record) for _, record in chunk]
        for (number, _), row in zip(chunk, rows, strict=True):
            if not isinstance(row, dict):
                raise InputError(f"{path}, {unit} {number}, is not an object.", _RECORDS)
        yield table_of(path, names, rows, [number for number, _ in chunk], unit)


def _document_records(path: Path, document: Any) -> list[Any]:
    if isinstance(document, list):
        return list(_squad_questions(path, document)) if _is_squad(document) else document
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no examples.", _RECORDS)
    if isinstance(data := document.get("data"), list):
        names = document.get("columns")
        if isinstance(names, list) and all(isinstance(row, list) for row in data):
            return [dict(zip(map(str, names), row, strict=False)) for row in data]
        return _document_records(path, data)
    # As pandas writes a table by default: each column is a list, or an object by row.
    if not document or not all(isinstance(cells, list | dict) for cells in document.values()):
        return [document]
    rows: dict[Any, dict[str, Any]] = {}
    for name, cells in document.items():
        for key, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows.setdefault(key, {})[name] = cell
    return list(rows.values())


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
