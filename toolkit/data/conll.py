"""CoNLL: a word and its tag on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from toolkit.data.tables import Table, in_chunks
from toolkit.data.text_files import TextFile, excerpt, numbered_lines
from toolkit.errors import InputError

SUFFIXES = (".conll", ".iob", ".iob2", ".bio")

_TAGGED = re.compile(r".*\S[ \t](?:O|[BIESLU]-\S+)")
_SNIFFED_LINES = 50


def is_conll(file: TextFile, has_header: bool) -> bool:
    """By its name, or else by a tag at the end of nearly every early line."""
    if any(suffix.lower() in SUFFIXES for suffix in file.path.suffixes):
        return True
    lines = [line for _, line in islice(numbered_lines(file.lines()), _SNIFFED_LINES)]
    tagged = [line for line in lines if _TAGGED.fullmatch(line)]
    is_even = len({len(line.split()) for line in tagged}) <= 2
    return not has_header and is_even and len(tagged) > max(0.8 * len(lines), 1)


def tables(file: TextFile) -> Iterator[Table]:
    rows = None
    for rows in in_chunks(_sentences(file)):
        lines, *columns = zip(*rows, strict=True)
        yield Table(file.path, ("tokens", "tags"), columns.__getitem__, lines)
    if rows is None:
        raise InputError(f"{file.path} has no sentences.", "Check that it is the right file.")


def _sentences(file: TextFile) -> Iterator[tuple[int, str, str]]:
    """Each one's first line, words and tags."""
    rows: list[list[str]] = []
    first = width = 0
    for number, line in enumerate(chain(file.lines(), [""]), 1):
        fields = re.findall(r"[^ \t]+", line)
        if line.startswith("# ") and not rows and not _TAGGED.fullmatch(line.rstrip()):
            continue
        if not line.strip() or fields[0] == "-DOCSTART-":
            if rows:
                yield first, " ".join(row[0] for row in rows), " ".join(row[-1] for row in rows)
            rows = []
            continue
        if len(fields) < 2 or (width and len(fields) != width):
            above = f", and the lines above have {width}" * bool(width)
            raise InputError(
                f"{file.path}, line {number}, has {len(fields)} of a word's fields{above}: "
                f"{excerpt(line)}.",
                "Each line has a word first and its tag last, divided by spaces or tabs. Remove "
                "any title.",
            )
        first, width = first if rows else number, len(fields)
        rows.append(fields)
