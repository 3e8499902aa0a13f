"""Texts and their labels, from a table's columns or a file of lines."""

import csv
from dataclasses import astuple, dataclass
from itertools import chain
from pathlib import Path

from toolkit import progress
from toolkit.data.delimited import Header, find_header, parse_table
from toolkit.data.examples import Examples, with_labels
from toolkit.data.tables import LABEL_NAMES, Table, named_column, positions, usual_column
from toolkit.data.text_files import numbered_lines, read_text
from toolkit.errors import InputError

_TEXT_NAMES = (
    ("sentence", "text", "sentences", "texts"),
    ("review", "review_text", "content", "comment", "tweet", "message", "phrase", "document"),
)
_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
)
_FORMS = "Give a TSV or CSV file with a header, or a .txt file with one text a line."


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. The others are found by their usual names."""

    text: str | None = None
    text_pair: str | None = None
    label: str | None = None


def read_texts(path: Path, columns: Columns = Columns()) -> Examples:
    """The texts of a TSV or CSV file with a header, or of a .txt file with one a line."""
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        raise InputError(f"{path} is JSON, which cannot be read as texts.", _FORMS)
    try:
        text = read_text(path)
    except InputError as error:
        if isinstance(error.__cause__, IsADirectoryError):
            raise InputError(f"{path} is a folder, not a file of texts.", _FORMS) from error
        raise
    named = [name for name in astuple(columns) if name]
    header = find_header(path, text, chain(named, *_TEXT_NAMES, *_PAIR_NAMES, *LABEL_NAMES))
    if suffix == ".txt" and not named and not _heads_a_table(header):
        return _one_text_a_line(path, text)
    return choose_columns(parse_table(path, text, header), columns)


def choose_columns(table: Table, columns: Columns) -> Examples:
    """The examples in a table."""
    text, pair, label = (
        named_column(table, name, option) if name else None
        for name, option in (
            (columns.text, "--text-column"),
            (columns.text_pair, "--text-pair-column"),
            (columns.label, "--label-column"),
        )
    )
    text, pair = _usual_pair(table, text, pair, label)
    if text is None:
        text = usual_column(table, _TEXT_NAMES, "Choose with --text-column.", (pair, label))
    if text is None:
        raise InputError(
            f"{table.source} has no column with a usual name for text. {table.listing()}",
            "Name one with --text-column, or add a header such as `sentence` and `label`.",
        )
    if label is None:
        label = usual_column(table, LABEL_NAMES, "Choose with --label-column.", (text, pair))
    lack = "no column with a usual name for labels" if label is None else "an empty label column"
    examples = Examples(
        table.source,
        table.filled(text),
        None if pair is None else table.filled(pair),
        why_unlabelled=(
            f"{table.source} has {lack}. {table.listing()}",
            "Name the column of labels with --label-column.",
        ),
    )
    return examples if label is None else with_labels(examples, table.columns[label], table.lines)


def _usual_pair(
    table: Table, text: int | None, pair: int | None, label: int | None
) -> tuple[int | None, int | None]:
    """Complete `text` and `pair` with two columns that usually go together, if any agree."""
    for names in _PAIR_NAMES:
        if not all(positions(table, [name]) for name in names):
            continue
        first = named_column(table, names[0], "--text-column")
        second = named_column(table, names[1], "--text-pair-column")
        if text in (None, first) and pair in (None, second) and label not in (first, second):
            return first, second
    return text, pair


def _heads_a_table(header: Header) -> bool:
    """Spreadsheets save tab-separated tables as .txt, but a sentence may also say "text, ..."."""
    if header.separator == "\t":
        return header.recognised > 0 and len(header.names) > 1
    return header.recognised > 1


def _one_text_a_line(path: Path, text: str) -> Examples:
    lines = numbered_lines(text)
    for number, line in lines:
        if len(line) > csv.field_size_limit():
            raise InputError(
                f"{path}, line {number}, is longer than the limit of "
                f"{csv.field_size_limit():,} characters.",
                "Put one text on each line.",
            )
    if all("\t" in line for _, line in lines):
        progress.warn(
            f"Reading each line of {path} as one text, tabs and all. If it is a table, give it a "
            "header such as `sentence` and `label`."
        )
    return Examples(
        path,
        tuple(line for _, line in lines),
        why_unlabelled=(
            f"{path} has one text a line and no labels.",
            "Give a TSV or CSV file with a header such as `sentence` and `label`.",
        ),
    )
