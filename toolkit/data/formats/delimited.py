"""Reading CSV and TSV, which includes finding the header, the separator and the quoting."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from toolkit import progress
from toolkit.data.tables import CHUNK_ROWS, Table, in_chunks, name_key
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError, plural

SEPARATORS = "\t,;|"
HEADER_WITHIN_LINES = 30

_WHOLLY_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: tuple[str, ...]
    # How many of the names were expected.
    recognised: int


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


@dataclass
class _Scan:
    """The outcome of reading a file with or without quoting, up to the first fault."""

    rows: int = 0
    fault: InputError | None = None
    # The first row that spans lines, and the first of those that looks like several rows.
    multiline: _Row | None = None
    merged: _Row | None = None


def find_header(source: Path, lines: Iterable[str], expected: Iterable[str]) -> Header:
    """Find the early line with the most `expected` names, or else the first of the usual width."""
    keys = {name_key(name) for name in expected}
    candidates, early = [], list(islice(lines, HEADER_WITHIN_LINES))
    for number, line in enumerate(early, 1):
        splits = {mark: _header_cells(line, mark) for mark in SEPARATORS if mark in line}
        # A line that no separator splits is one column; a tab is the least likely inside it.
        for mark, names in (splits or {"\t": _header_cells(line, "\t")}).items():
            recognised = len(keys.intersection(map(name_key, names)))
            if names:
                candidates.append(Header(number, mark, names, recognised))
    if not candidates:
        raise InputError(
            f"{source} has nothing in its first {HEADER_WITHIN_LINES} lines.",
            "Delete the empty rows at the top.",
        )
    shapes = Counter((header.separator, len(header.names)) for header in candidates)
    # Rows whose last columns are empty look narrower than their header.
    first = next((header for header in candidates if header.names[1:]), candidates[0])
    padded = sum(
        len(own.names) < len(first.names) == len(_cells(early[own.line - 1], own.separator))
        for own in candidates
        if own.separator == first.separator and own.line > first.line
    )

    def likelihood(header: Header) -> tuple[int, int, int]:
        width = len(header.names)
        alike = shapes[header.separator, width] + (padded if header is first else 0)
        return header.recognised, alike, width

    return max(candidates, key=likelihood)


class Delimited:
    """The rows below a header. All are checked at once, and only empty rows are skipped."""

    def __init__(self, source: Path, lines: Callable[[], Iterable[str]], header: Header) -> None:
        self._source, self._lines, self._header = source, lines, header
        scan, self._quoting = self._scan(quoting=True), True
        if header.separator == "\t" and any('"' in line for line in lines()):
            literal = self._scan(quoting=False)
            self._quoting = self._quotes_wrap(scan, literal)
            scan = scan if self._quoting else literal
        if scan.fault:
            raise scan.fault
        if not scan.rows:
            raise InputError(
                f"{source} has no rows below its header (line {header.line}).",
                "It needs a line of column names and then one example a line.",
            )
        # Two stray quotes make valid CSV that hides the rows between them in one field.
        if row := scan.merged:
            progress.warn(
                f"Reading lines {row.line} to {row.last_line} of {source} as one row, as "
                "quotes join them. If they are separate rows, remove the stray quotes."
            )
        warn_of_titles(source, list(islice(lines(), header.line - 1)))

    def tables(self, size: int = CHUNK_ROWS) -> Iterator[Table]:
        for rows in in_chunks(self._rows(self._quoting), size):
            lines, _, cells = zip(*rows, strict=True)
            columns = tuple(zip(*cells, strict=True))
            yield Table(self._source, self._header.names, columns.__getitem__, lines, blank="")

    def _rows(self, quoting: bool) -> Iterator[_Row]:
        header = self._header
        reader = csv.reader(
            (f"{line}\n" for line in islice(self._lines(), header.line, None)),
            delimiter=header.separator,
            quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        width, line = len(header.names), header.line + 1
        try:
            for record in reader:
                cells = list(map(str.strip, record))
                last_line = header.line + reader.line_num
                if any(cells):
                    if len(cells) < width or any(cells[width:]):
                        raise self._wrong_width(line, len(cells))
                    yield _Row(line, last_line, cells[:width])
                line = last_line + 1
        except csv.Error as error:
            if "field limit" in str(error):
                cause = f"a field longer than the limit of {csv.field_size_limit():,} characters"
                hint = "Close the quote if one is open. JSON Lines and Parquet take longer texts."
            else:
                cause = "a quote that is not closed at the end of its field"
                hint = 'Put the whole field in quotes, and double each quote inside it ("").'
            raise InputError(f"{self._source}, line {line}, has {cause}.", hint) from None

    def _wrong_width(self, line: int, count: int) -> InputError:
        header, text = self._header, next(islice(self._lines(), line - 1, None))
        mark = "a tab" if header.separator == "\t" else repr(header.separator)
        return InputError(
            f"{self._source}, line {line}, has {plural(count, 'field')} but the header (line "
            f"{header.line}) has {len(header.names)}: {excerpt(text)}.",
            f"Complete or delete the row. A text that holds {mark} or a line break needs quotes.",
        )

    def _scan(self, quoting: bool) -> _Scan:
        scan, mark, marks = _Scan(), self._header.separator, len(self._header.names) - 1
        try:
            for row in self._rows(quoting):
                scan.rows += 1
                if row.last_line > row.line and not scan.merged:
                    scan.multiline = scan.multiline or row
                    spanned = filter(None, mark.join(row.cells).split("\n"))
                    if marks and all(line.count(mark) >= marks for line in spanned):
                        scan.merged = row
        except InputError as error:
            scan.fault = error
        return scan

    def _quotes_wrap(self, quoted: _Scan, literal: _Scan) -> bool:
        """Decide whether a TSV's quotes wrap fields or belong to the text."""
        if quoted.fault and literal.fault:
            return quoted.rows > literal.rows
        if quoted.fault or literal.fault:
            return not quoted.fault
        multiline, is_one_column = quoted.multiline, len(self._header.names) == 1
        if is_one_column and self._source.suffix.lower() == ".csv":
            return True
        if is_one_column and multiline:
            raise InputError(
                f"{self._source}, lines {multiline.line} to {multiline.last_line}, may be one "
                "quoted text or several with stray quotes.",
                "Name the file .csv if it is one text. If not, remove the quotes.",
            )
        return not multiline and _quoted_by_a_writer(self._source, self._rows(quoting=False))


def warn_of_titles(source: Path, lines: Sequence[str]) -> None:
    """Warn that `lines`, which stand above the data, are skipped."""
    titles = [title for line in lines if (title := line.strip(f'{SEPARATORS} "'))]
    if titles:
        more = f" and {len(titles) - 1} more" if len(titles) > 1 else ""
        progress.warn(
            f"Skipping what stands above the data in {source}: {excerpt(titles[0])}{more}."
        )


def unquote(cell: str) -> str:
    quoted = _WHOLLY_QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell


def _cells(line: str, separator: str) -> list[str]:
    return next(
        csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
    )


def _header_cells(line: str, separator: str) -> tuple[str, ...]:
    names = [cell.strip() for cell in _cells(line, separator)]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _quoted_by_a_writer(source: Path, literal_rows: Iterable[_Row]) -> bool:
    """Decide whether the quotes in these rows are as regular as those of a CSV writer."""
    first, has_doubled = None, False
    # For each column, which of the four kinds of cell it has: quoted or not, with a comma or not.
    kinds: dict[int, set[tuple[bool, bool]]] = defaultdict(set)
    for row in literal_rows:
        for column, cell in enumerate(row.cells):
            if is_quoted := '"' in cell:
                if not _WHOLLY_QUOTED.fullmatch(cell):
                    return False
                first, has_doubled = first or row.line, has_doubled or '""' in cell[1:-1]
            if cell:
                kinds[column].add((is_quoted, "," in cell))
    # A writer quotes a whole column, or else just its cells with commas, as Excel does.
    for found in () if has_doubled else kinds.values():
        if len({quoted for quoted, _ in found}) > 1 and any(a != b for a, b in found):
            progress.warn(
                f"{source}, line {first}, has a field in quotes while others like it have "
                "none. Keeping such quotes as part of the text."
            )
            return False
    return True
