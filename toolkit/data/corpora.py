"""The documents that queries are searched in, kept in one plain form under the home folder."""

import json
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from pathlib import Path

from toolkit.data.byte_streams import format_suffix
from toolkit.data.columns import Columns
from toolkit.data.qrels import DOCUMENT_IDS, QUERY_IDS
from toolkit.data.sources import open_tables
from toolkit.data.tables import Table, name_key, positions
from toolkit.data.text_files import TextFile, excerpt, numbered_lines
from toolkit.errors import InputError
from toolkit.files import file_digest, home, scratch_folder

# An id and a text.
Document = tuple[str, str]

_IDS = ("id", *DOCUMENT_IDS, *QUERY_IDS)
_TEXTS = ("text", "contents", "content", "body", "passage", "document", "query", "question")


def read_documents(path: Path) -> Iterator[Document]:
    """Yield the documents or the queries in a file. As in BEIR, a title comes before its text."""
    seen = set()
    for place, name, text in _bare_lines(path) or _rows(path):
        if not name or name in seen:
            problem = f"repeats the id {excerpt(name)}" if name else "has no id"
            raise InputError(f"{place}, {problem}.", "Give each row its own id.")
        seen.add(name)
        yield name, text.strip()


def _bare_lines(path: Path) -> Iterator[tuple[str, str, str]] | None:
    """Read MS MARCO's form, if the file has it: an id, a tab and a text, with no header."""
    if format_suffix(path) not in (".tsv", ".txt"):
        return None
    lines = numbered_lines(TextFile(path).lines())
    cells = (first := next(lines))[1].split("\t")
    if len(cells) != 2 or set(map(name_key, cells)) & set(map(name_key, _IDS)):
        return None
    split = ((number, line.partition("\t")) for number, line in chain([first], lines))
    return ((f"{path}, line {number}", name.strip(), text) for number, (name, _, text) in split)


def _rows(path: Path) -> Iterator[tuple[str, str, str]]:
    for table in open_tables(path, Columns())():
        id_at, text_at = _id_and_text(table)
        texts = [table.labels(at) for at in (*positions(table, ["title"])[:1], text_at)]
        for row, (name, *parts) in enumerate(zip(table.labels(id_at), *texts, strict=True)):
            yield table.place(row), name, " ".join(parts)


def _id_and_text(table: Table) -> tuple[int, int]:
    if not table.has_header and len(table.names) == 2:
        return 0, 1
    ids, texts = ([at for n in names for at in positions(table, [n])] for names in (_IDS, _TEXTS))
    if not (ids and texts):
        raise InputError(
            f"{table.source} has no column of {'texts' if ids else 'ids'}. {table.listing()}",
            "Name them `_id` and `text`.",
        )
    return ids[0], texts[0]


def keep_corpus(documents: Iterable[Document]) -> Path:
    """Write the documents to a file that is named by its content, and return its path."""
    with scratch_folder() as folder:
        with (written := folder / "corpus.jsonl").open("w", encoding="ascii") as stream:
            stream.writelines(f"{json.dumps(document)}\n" for document in documents)
        (kept := home() / "corpora").mkdir(exist_ok=True)
        return written.replace(kept / f"{file_digest(written)[:32]}.jsonl")


def documents_in(corpus: Path, wanted: Container[str] | None = None) -> Iterator[Document]:
    """Yield the documents of a file that `keep_corpus` wrote, or only those with `wanted` ids."""
    with corpus.open("rb") as stream:
        for name, text in map(json.loads, stream):
            if wanted is None or name in wanted:
                yield name, text
