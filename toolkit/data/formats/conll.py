"""Reading CoNLL: a word and its tag on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from toolkit.data.formats.delimited import warn_of_titles
from toolkit.data.tables import Fault, Reader, Table, in_chunks
from toolkit.data.text_files import TextFile, excerpt, numbered_lines
from toolkit.errors import InputError

SUFFIXES = (".conll", ".iob", ".iob2", ".bio")

_TAGGED = re.compile(r".*\S[ \t](?:O|[BIESLU]-\S+)")
_SNIFFED_LINES = 50


def is_conll(file: TextFile, has_header: bool) -> bool:
    """Recognise a CoNLL file by its name, or else by its tags."""
    is_named = any(suffix.lower() in SUFFIXES for suffix in file.path.suffixes)
    return is_named or (not has_header and _first_tagged_line(file) is not None)


def _first_tagged_line(file: TextFile) -> int | None:
    """Return the number of the first tagged line, if nearly all the early lines below are too."""
    early = list(islice(numbered_lines(file.lines()), _SNIFFED_LINES))
    tagged = [(number, line) for number, line in early if _TAGGED.fullmatch(line)]
    if len(tagged) < 2 or len({len(line.split()) for _, line in tagged}) > 2:
        return None
    below = [line for number, line in early if number >= tagged[0][0] and line[:2] != "# "]
    is_usual = len(tagged) > 0.9 * len(below) and len(early) - len(below) < len(tagged)
    return tagged[0][0] if is_usual else None


def reader(file: TextFile, skip_bad_rows: bool) -> Reader:
    skipped = (_first_tagged_line(file) or 1) - 1
    warn_of_titles(file.path, [line for line in islice(file.lines(), skipped) if line[:2] != "# "])
    return partial(_tables, file, skipped, skip_bad_rows)


def _tables(file: TextFile, skipped: int, skip_bad_rows: bool) -> Iterator[Table]:
    rows = None
    for rows in in_chunks(_sentences(file, skipped)):
        lines, *columns, errors = zip(*rows, strict=True)
        if any(errors) and not skip_bad_rows:
            raise next(filter(None, errors))
        faults = {
            at: Fault(f"{file.path}, line {lines[at]}", error.message)
            for at, error in enumerate(errors)
            if error
        }
        yield Table(file.path, ("tokens", "tags"), columns.__getitem__, lines, faults=faults)
    if rows is None:
        raise InputError(f"{file.path} has no sentences.", "Check that it is the right file.")


def _sentences(file: TextFile, skipped: int) -> Iterator[tuple[int, str, str, InputError | None]]:
    """Yield the first line's number, the words, the tags and any fault of each sentence."""
    rows: list[list[str]] = []
    first, width, error = 0, 0, None
    for number, line in islice(enumerate(chain(file.lines(), [""]), 1), skipped, None):
        fields = re.findall(r"[^ \t]+", line)
        if line.startswith("# ") and not rows and not _TAGGED.fullmatch(line.rstrip()):
            continue
        if not line.strip() or fields[0] == "-DOCSTART-":
            if rows:
                words, tags = (" ".join(row[at] for row in rows) for at in (0, -1))
                yield first, words, tags, error
            rows, error = [], None
            continue
        if len(fields) < 2 or (width and len(fields) != width):
            above = f", and the lines above have {width}" if width else ""
            error = error or InputError(
                f"{file.path}, line {number}, has {len(fields)} of a word's fields{above}: "
                f"{excerpt(line)}.",
                "Each line has a word first and its tag last, divided by spaces or tabs.",
            )
        else:
            width = len(fields)
        first = first if rows else number
        rows.append(fields)
