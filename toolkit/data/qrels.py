"""Reading relevance judgments and ranked runs, in the forms of TREC and BEIR."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from toolkit.data.byte_streams import format_suffix
from toolkit.data.columns import Columns
from toolkit.data.formats import json_files, parquet, spreadsheets
from toolkit.data.numbers import to_number
from toolkit.data.sources import open_tables
from toolkit.data.tables import name_key
from toolkit.data.text_files import TextFile, excerpt, numbered_lines
from toolkit.errors import InputError

# For each query's id, a number for each document's id.
Judgments = dict[str, dict[str, float]]

QUERY_IDS = ("query-id", "qid", "topic", "topic-id")
DOCUMENT_IDS = ("corpus-id", "doc-id", "document-id", "pid", "docno")
_NUMBERS = ("score", "relevance", "rel", "label", "grade")
_TABLE_SUFFIXES = (*json_files.SUFFIXES, *parquet.SUFFIXES, *spreadsheets.SUFFIXES)
_QRELS = "Each line needs `QUERY DOCUMENT GRADE`, or TREC's `QUERY 0 DOCUMENT GRADE`."
_RUN = "Each line needs TREC's `QUERY Q0 DOCUMENT RANK SCORE NAME`."


def read_qrels(path: Path) -> Judgments:
    """Return each query's judged documents with their grades."""
    return _read(path, {3: (0, 1, 2), 4: (0, 2, 3)}, _QRELS)


def read_run(path: Path) -> dict[str, list[str]]:
    """Return each query's documents, best first. As in trec_eval, the scores decide the order."""
    scores = _read(path, {6: (0, 2, 4), 5: (0, 2, 4)}, _RUN)
    return {query: best_first(own) for query, own in scores.items()}


def best_first(scores: Mapping[str, float]) -> list[str]:
    """Order ids by their scores. trec_eval puts the later id first where two scores are equal."""
    return sorted(scores, key=lambda name: (scores[name], name), reverse=True)


def _read(path: Path, layouts: dict[int, tuple[int, int, int]], hint: str) -> Judgments:
    """`layouts` gives the places of the query, the document and the number, by a line's width."""
    found: Judgments = defaultdict(dict)
    named: Sequence[int] | None = None
    for index, (place, cells) in enumerate(_rows(path)):
        if not index and (named := _named_places(cells)):
            continue
        places = named or layouts.get(len(cells))
        if not places or max(places) >= len(cells):
            raise InputError(f"{place}, has {len(cells)} fields.", hint)
        query, document, text = (cells[at] for at in places)
        number = to_number(text)
        if number is None or not math.isfinite(number):
            raise InputError(f"{place}, has {excerpt(text)} in place of a number.", hint)
        if found[query].setdefault(document, number) != number:
            raise InputError(
                f"{place}, gives the query {excerpt(query)} and the document {excerpt(document)} "
                "a second, different number.",
                "Delete one of the two lines.",
            )
    if not found:
        raise InputError(f"{path} has only a header.", hint)
    return dict(found)


def _named_places(cells: Sequence[str]) -> list[int] | None:
    """Return the places of the three columns, if this line is a header."""
    keys = list(map(name_key, cells))
    places = [
        next((keys.index(key) for key in map(name_key, names) if key in keys), -1)
        for names in (QUERY_IDS, DOCUMENT_IDS, _NUMBERS)
    ]
    return None if -1 in places else places


def _rows(path: Path) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield each row's place and cells. A format that names its columns gives those first."""
    if format_suffix(path) in (*_TABLE_SUFFIXES, ".csv"):
        for index, table in enumerate(open_tables(path, Columns(), of_numbers=True)()):
            if not index and table.has_header:
                yield f"{path}, its header", table.names
            columns = map(table.labels, range(len(table.names)))
            for row, cells in enumerate(zip(*columns, strict=True)):
                yield table.place(row), cells
        return
    for number, line in numbered_lines(TextFile(path).lines()):
        # Between tabs, an id may have spaces.
        fields = line.split("\t") if line.count("\t") > 1 else line.split()
        yield f"{path}, line {number}", [field.strip().strip('"') for field in fields]
