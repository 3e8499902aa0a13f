"""Choosing the reader for a file or a folder of texts or rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from toolkit import progress
from toolkit.data.byte_streams import COMPRESSED_SUFFIXES
from toolkit.data.columns import USUAL_NAMES, Columns
from toolkit.data.formats import conll, json_files, parquet, parts, spreadsheets
from toolkit.data.formats.delimited import Delimited
from toolkit.data.formats.headers import HEADER_WITHIN_LINES, SEPARATORS, Header, find_header
from toolkit.data.numbers import is_number, to_number
from toolkit.data.search_folders import holds_queries
from toolkit.data.tables import LABEL_NAMES, Reader, Table, in_chunks
from toolkit.data.text_files import TextFile, numbered_lines
from toolkit.errors import InputError

DATA_SUFFIXES = (
    *(".csv", ".tsv", ".txt", *json_files.SUFFIXES, *parquet.SUFFIXES, *conll.SUFFIXES),
    *(*spreadsheets.SUFFIXES, *COMPRESSED_SUFFIXES),
)

# In an estimator's table, a word such as `question` is more likely a category than a name.
_ROW_NAMES = (*LABEL_NAMES[0], *LABEL_NAMES[1], "text", "sentence")


def open_tables(path: Path, columns: Columns, *, of_numbers: bool = False) -> Reader:
    """Return a function that reads `path` from its start, and yields at least one row.

    `of_numbers` says that the rows are an estimator's, rather than texts.
    """
    if holds_queries(path):
        raise InputError(
            f"{path} holds queries and a corpus, which can score an embedding model or a reranker.",
            "Name one of its files, or give a model that scores pairs --task reranking.",
        )
    if path.is_dir():
        return parts.reader(path, partial(open_tables, columns=columns, of_numbers=of_numbers))
    further = chain(*columns.pair_names, columns.text_names, columns.label_names)
    usual = _ROW_NAMES if of_numbers else (*USUAL_NAMES, *further)
    if spreadsheets.is_spreadsheet(path):
        rows = spreadsheets.sheet_lines(path, columns.sheet)
        header = find_header(path, rows, usual, columns, ",")
        return Delimited(path, lambda: rows, header, columns.skip_bad_rows, of_numbers)
    if columns.sheet is not None:
        progress.warn(f"{path} is not a spreadsheet, so --sheet is not used.")
    if parquet.is_parquet(path):
        return partial(parquet.tables, path)
    file = TextFile(path)
    if json_files.is_json(file):
        return json_files.reader(file, columns)
    lines: Callable[[], Iterable[str]] = file.lines
    separators = SEPARATORS
    if of_numbers and _has_numbers_between_spaces(file):
        lines, separators = partial(_single_spaced, file), " "
    header = find_header(path, lines(), usual, columns, separators)
    is_table = separators == " " or _is_table(header, columns, of_numbers)
    if conll.is_conll(file, is_table):
        return conll.reader(file, columns.skip_bad_rows)
    if file.suffix == ".txt" and not is_table:
        if all("\t" in line for _, line in numbered_lines(file.lines())):
            progress.warn(
                f"Reading each line of {path} as one text, tabs and all. If it is a table, give "
                "--header or --no-header."
            )
        return partial(_one_text_a_line, file)
    if file.suffix == ".txt":
        # numpy.savetxt writes a header as a comment.
        header = replace(header, names=(header.names[0].removeprefix("# "), *header.names[1:]))
    return Delimited(path, lines, header, columns.skip_bad_rows, of_numbers)


def _is_table(header: Header, columns: Columns, of_numbers: bool) -> bool:
    """Tell a table from lines of text, one of which happens to start with "text, ...".

    Spreadsheets save tab-separated tables as .txt, so the suffix does not decide.
    """
    if columns.header or columns.text or columns.text_pair or columns.label:
        return True
    has_tabs = header.separator == "\t" and len(header.names) > 1
    is_named = header.recognised > (0 if has_tabs else 1)
    if is_named and header.line == 1:
        return True
    return header.is_regular and (
        is_named or (of_numbers and header.has_numbers) or (has_tabs and columns.header is False)
    )


def _has_numbers_between_spaces(file: TextFile) -> bool:
    def is_such(line: str) -> bool:
        cells = line.split()
        words = [cell for cell in cells if not is_number(cell) and to_number(cell) is None]
        if " " not in line or ("\t" in line and words) or re.search("[,;|]", "".join(words)):
            return False
        # In a CSV file of one column, a cell such as `Route 66` is a text.
        return not words if file.suffix in (".csv", ".tsv") else 2 * len(words) <= len(cells)

    early = islice(numbered_lines(file.lines()), HEADER_WITHIN_LINES)
    rows = [line for _, line in early if line[0] != "#"]
    # The first line may be a header.
    rows = rows[1:] or rows
    return any(" " in line for line in rows) and 2 * sum(map(is_such, rows)) > len(rows)


def _single_spaced(file: TextFile) -> Iterator[str]:
    return (" ".join(line.removeprefix("# ").split()) for line in file.lines())


def _one_text_a_line(file: TextFile) -> Iterator[Table]:
    for rows in in_chunks(numbered_lines(file.lines())):
        lines, texts = zip(*rows, strict=True)
        yield Table(file.path, ("text",), (texts,).__getitem__, lines)
