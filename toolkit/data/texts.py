"""Reading texts and their labels, from a file of any format or from memory."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from toolkit import progress
from toolkit.data.columns import USUAL_NAMES, Columns, LabelNames, choose_columns, examples_in
from toolkit.data.examples import Examples, Feed, concatenate
from toolkit.data.formats import conll, json_files, parquet
from toolkit.data.formats.delimited import Delimited, Header, find_header
from toolkit.data.formats.in_memory import tables_in
from toolkit.data.tables import ALL_COLUMNS, CHUNK_ROWS, LABEL_NAMES, Table, in_chunks
from toolkit.data.text_files import TextFile, numbered_lines
from toolkit.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", *json_files.SUFFIXES, *parquet.SUFFIXES, *conll.SUFFIXES)

_USUAL = Columns()
_FORMS = (
    "Give a CSV, TSV, JSON Lines, Parquet, SQuAD or CoNLL file, or a .txt file with one text a "
    "line."
)


def read_texts(
    path: Path, columns: Columns = _USUAL, label_names: LabelNames = LABEL_NAMES
) -> Examples:
    """Read all the texts in a file into memory."""
    return concatenate(examples_in(open_tables(path, columns)(), columns, label_names))


def feed_texts(
    source: object, columns: Columns, label_names: LabelNames = (), first_chunk: int = CHUNK_ROWS
) -> Feed:
    """Stream texts in chunks. A file is first checked to its end, so that faults show early."""
    if not isinstance(source, str | os.PathLike):
        tables, count = tables_in(source, first_chunk)
        return Feed(examples_in(tables, columns, label_names), count)
    read, choice, total = open_tables(Path(source), columns), None, 0
    for table in read():
        choice = choice or choose_columns(table, columns, label_names)
        total += len(choice.examples_in(table))
    assert choice
    return Feed(map(choice.examples_in, read()), total)


def open_tables(path: Path, columns: Columns) -> Callable[[], Iterable[Table]]:
    """Return a function that reads `path` from its start, and yields at least one row."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a file of texts or rows.", _FORMS)
    if parquet.is_parquet(path):
        return partial(parquet.tables, path)
    file, suffix = TextFile(path), path.suffix.lower()
    if json_files.is_json(file):
        return json_files.reader(file)
    named = [name for name in (columns.text, columns.text_pair, columns.label) if name]
    kept = [name for name in columns.keep or () if name != ALL_COLUMNS]
    header = find_header(path, file.lines(), [*named, *kept, *USUAL_NAMES])
    is_table = bool(named) or _is_table_header(header)
    if conll.is_conll(file, is_table):
        return conll.reader(file)
    if suffix != ".txt" or is_table:
        return Delimited(path, file.lines, header).tables
    if all("\t" in line for _, line in numbered_lines(file.lines())):
        progress.warn(
            f"Reading each line of {path} as one text, tabs and all. If it is a table, give it a "
            "header such as `sentence` and `label`."
        )
    return partial(_one_text_a_line, file)


def _is_table_header(header: Header) -> bool:
    """Tell a table's header from a sentence that happens to start with "text, ...".

    Spreadsheets save tab-separated tables as .txt, so the suffix does not decide.
    """
    if header.separator == "\t":
        return header.recognised > 0 and len(header.names) > 1
    return header.recognised > 1


def _one_text_a_line(file: TextFile) -> Iterator[Table]:
    for rows in in_chunks(numbered_lines(file.lines())):
        lines, texts = zip(*rows, strict=True)
        yield Table(file.path, ("text",), (texts,).__getitem__, lines)
