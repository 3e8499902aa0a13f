"""Reading the rows of CSV and TSV, which includes finding how they are quoted."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import NamedTuple

from toolkit import progress
from toolkit.data.byte_streams import format_suffix
from toolkit.data.formats.headers import SEPARATORS, Header
from toolkit.data.numbers import uses_decimal_commas
from toolkit.data.tables import Fault, Table, in_chunks
from toolkit.data.text_files import NoRows, excerpt
from toolkit.errors import InputError, plural

_WHOLLY_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    # What is wrong with a row that is to be skipped.
    fault: str | None


@dataclass
class _Scan:
    """The outcome of reading a file with or without quoting, up to the first fault."""

    rows: int = 0
    skipped: int = 0
    fault: InputError | None = None
    # The first row that spans lines, and the first of those that looks like several rows.
    multiline: _Row | None = None
    merged: _Row | None = None


class Delimited:
    """A Reader of the rows below a header, all of which it checks at once."""

    def __init__(
        self,
        source: Path,
        lines: Callable[[], Iterable[str]],
        header: Header,
        skip_bad_rows: bool = False,
        of_numbers: bool = False,
    ) -> None:
        self._source, self._lines, self._header = source, lines, header
        self._skip_bad_rows = skip_bad_rows
        # The lines of the first rows that have all their cells, and nothing in any of them.
        self._empty: dict[int, None] = {}
        if header.doubt:
            progress.warn(header.doubt)
        scan, self._quoting = self._scan(quoting=True), True
        if header.separator == "\t" and any('"' in line for line in lines()):
            literal = self._scan(quoting=False)
            self._quoting = self._quotes_wrap(scan, literal)
            scan = scan if self._quoting else literal
        if scan.fault:
            raise scan.fault
        if not scan.rows:
            raise NoRows(
                f"{source} has no rows below its header (line {header.line}).",
                "Put one example on each line. If the first line is a row, give --no-header.",
            )
        self.good_rows = scan.rows - scan.skipped
        # Two stray quotes make valid CSV that hides the rows between them in one field.
        if row := scan.merged:
            progress.warn(
                f"Reading lines {row.line} to {row.last_line} of {source} as one row, as "
                "quotes join them. If they are separate rows, remove the stray quotes."
            )
        above = header.line - 1 if header.is_present else header.line
        warn_of_titles(source, list(islice(lines(), above)))
        # Among numbers, an empty row may be one whose values are all missing.
        if of_numbers and self._empty:
            shown = ", ".join(map(str, list(self._empty)[:10])) + ", ..." * (len(self._empty) > 10)
            progress.warn(
                f"Skipping the rows of {source} that have only empty cells: line {shown}."
            )
        self._decimal_comma = of_numbers and uses_decimal_commas(lines, header.separator)

    def __call__(self) -> Iterator[Table]:
        for rows in in_chunks(self._rows(self._quoting)):
            lines, _, cells, faults = zip(*rows, strict=True)
            yield Table(
                self._source,
                self._header.names,
                tuple(zip(*cells, strict=True)).__getitem__,
                lines,
                blank="",
                has_header=self._header.is_present,
                decimal_comma=self._decimal_comma,
                faults={
                    at: Fault(f"{self._source}, line {lines[at]}", message)
                    for at, message in enumerate(faults if any(faults) else ())
                    if message
                },
            )

    def _rows(self, quoting: bool) -> Iterator[_Row]:
        header = self._header
        width, line = len(header.names), header.line + 1
        rest: Iterator[str] = (f"{own}\n" for own in islice(self._lines(), header.line, None))
        while True:
            # An open quote swallows the lines below it, so reading resumes from a second iterator.
            rest, unfinished = tee(rest) if self._skip_bad_rows else (rest, None)
            reader = csv.reader(
                rest,
                delimiter=header.separator,
                quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=True,
            )
            above = line - 1
            try:
                for record in reader:
                    cells = list(map(str.strip, record))
                    last_line = above + reader.line_num
                    if not any(cells):
                        if len(cells) >= width and len(self._empty) <= 10:
                            self._empty[line] = None
                    elif len(cells) == width:
                        yield _Row(line, last_line, cells, None)
                    elif len(cells) < width or any(cells[width:]):
                        yield self._bad_row(self._wrong_width(line, cells), line, cells)
                    else:
                        yield _Row(line, last_line, cells[:width], None)
                    if unfinished:
                        next(islice(unfinished, last_line - line, None))
                    line = last_line + 1
                return
            except csv.Error as error:
                yield self._bad_row(self._wrong_quote(line, error), line, [])
            assert unfinished
            next(unfinished)
            rest, line = unfinished, line + 1

    def _bad_row(self, error: InputError, line: int, cells: list[str]) -> _Row:
        if not self._skip_bad_rows:
            raise InputError(error.message, f"{error.hint} --skip-bad-rows skips such rows.")
        width = len(self._header.names)
        return _Row(line, line, (cells + [""] * width)[:width], error.message)

    def _wrong_quote(self, line: int, error: csv.Error) -> InputError:
        if "field limit" in str(error):
            cause = f"a field longer than the limit of {csv.field_size_limit():,} characters"
            hint = "Close the quote if one is open. JSON Lines and Parquet take longer texts."
        else:
            cause = "a quote that is not closed at the end of its field"
            hint = 'Put the whole field in quotes, and double each quote inside it ("").'
        return InputError(f"{self._source}, line {line}, has {cause}.", hint)

    def _wrong_width(self, line: int, cells: Sequence[str]) -> InputError:
        header = self._header
        mark = "a tab" if header.separator == "\t" else repr(header.separator)
        model = f"the header (line {header.line})" if header.is_present else "the table"
        return InputError(
            f"{self._source}, line {line}, has {plural(len(cells), 'field')} but {model} has "
            f"{len(header.names)}: {excerpt(header.separator.join(cells))}.",
            f"Complete or delete the row. A text that holds {mark} or a line break needs quotes.",
        )

    def _scan(self, quoting: bool) -> _Scan:
        scan, mark, marks = _Scan(), self._header.separator, len(self._header.names) - 1
        try:
            for row in self._rows(quoting):
                scan.rows += 1
                if row.fault:
                    scan.skipped += 1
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
        if quoted.skipped != literal.skipped:
            return quoted.skipped < literal.skipped
        multiline, is_one_column = quoted.multiline, len(self._header.names) == 1
        if is_one_column and format_suffix(self._source) == ".csv":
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
