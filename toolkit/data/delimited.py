"""TSV and CSV text to a Table: finding the header, the separator and the quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from toolkit import progress
from toolkit.data.tables import Table, name_key
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError

SEPARATORS = "\t,;|"
HEADER_WITHIN_LINES = 30

_WHOLLY_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: tuple[str, ...]
    recognised: int


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class _Reading(NamedTuple):
    """The rows up to the first fault, if there is one."""

    rows: list[_Row]
    fault: InputError | None


def find_header(source: Path, text: str, expected: Iterable[str]) -> Header:
    """The early line with the most `expected` names; among equals, the first of the usual width."""
    keys = {name_key(name) for name in expected}
    candidates = []
    for number, line in enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], 1):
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

    def likelihood(header: Header) -> tuple[int, int, int]:
        width = len(header.names)
        return header.recognised, shapes[header.separator, width], width

    return max(candidates, key=likelihood)


def parse_table(source: Path, text: str, header: Header) -> Table:
    """The rows below `header`. Only rows with nothing in them are left out."""
    lines = text.split("\n")
    rows = _rows(source, lines, header)
    if not rows:
        raise InputError(
            f"{source} has no rows below its header (line {header.line}).",
            "It needs a line of column names and then one example a line.",
        )
    warn_of_titles(source, lines[: header.line - 1])
    columns = tuple(zip(*(row.cells for row in rows), strict=True))
    return Table(source, header.names, columns, tuple(row.line for row in rows))


def warn_of_titles(source: Path, lines: Sequence[str]) -> None:
    titles = [title for line in lines if (title := line.strip(f'{SEPARATORS} "'))]
    if titles:
        more = f" and {len(titles) - 1} more" if len(titles) > 1 else ""
        progress.warn(
            f"Skipping what stands above the data in {source}: {excerpt(titles[0])}{more}."
        )


def unquote(cell: str) -> str:
    quoted = _WHOLLY_QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell


def _header_cells(line: str, separator: str) -> tuple[str, ...]:
    cells = next(
        csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
    )
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _rows(source: Path, lines: Sequence[str], header: Header) -> list[_Row]:
    reading = _read(source, lines, header, quoting=True)
    if header.separator == "\t" and any('"' in line for line in lines):
        reading = _choose(source, header, reading, _read(source, lines, header, quoting=False))
    if reading.fault:
        raise reading.fault
    _warn_of_swallowed_rows(source, lines, header, reading.rows)
    return reading.rows


def _read(source: Path, lines: Sequence[str], header: Header, quoting: bool) -> _Reading:
    reader = csv.reader(
        (f"{line}\n" for line in lines[header.line :]),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows: list[_Row] = []
    width, line = len(header.names), header.line + 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            last_line = header.line + reader.line_num
            if any(cells):
                if len(cells) < width or any(cells[width:]):
                    return _Reading(rows, _wrong_width(source, line, lines, header, len(cells)))
                rows.append(_Row(line, last_line, cells[:width]))
            line = last_line + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a field longer than the limit of {csv.field_size_limit():,} characters"
            hint = "Shorten it, or close the quote if one is open."
        else:
            cause = "a quote that is not closed at the end of its field"
            hint = 'Put the whole field in quotes, and double each quote inside it ("").'
        return _Reading(rows, InputError(f"{source}, line {line}, has {cause}.", hint))
    return _Reading(rows, None)


def _wrong_width(
    source: Path, line: int, lines: Sequence[str], header: Header, count: int
) -> InputError:
    mark = "a tab" if header.separator == "\t" else repr(header.separator)
    return InputError(
        f"{source}, line {line}, has {count} field{'s' * (count != 1)} but the header (line "
        f"{header.line}) has {len(header.names)}: {excerpt(lines[line - 1])}.",
        f"Complete or delete the row. A text that holds {mark} or a line break needs quotes.",
    )


def _choose(source: Path, header: Header, quoted: _Reading, literal: _Reading) -> _Reading:
    """Whether a TSV's quotes wrap fields, as spreadsheets write them, or are part of the text."""
    if quoted.fault and literal.fault:
        return max(literal, quoted, key=lambda reading: len(reading.rows))
    if quoted.fault or literal.fault:
        return literal if quoted.fault else quoted
    joined = next((row for row in quoted.rows if row.last_line > row.line), None)
    if len(header.names) == 1 and source.suffix.lower() == ".csv":
        return quoted
    if len(header.names) == 1 and joined:
        raise InputError(
            f"{source}, lines {joined.line} to {joined.last_line}, may be one quoted text or "
            "several with stray quotes.",
            "Name the file .csv if it is one text. If not, remove the quotes.",
        )
    if joined:
        return literal
    return quoted if _quoted_by_a_writer(source, literal.rows) else literal


def _quoted_by_a_writer(source: Path, rows: Sequence[_Row]) -> bool:
    marked = [(row.line, cell) for row in rows for cell in row.cells if '"' in cell]
    if not all(_WHOLLY_QUOTED.fullmatch(cell) for _, cell in marked):
        return False
    if any('""' in cell[1:-1] for _, cell in marked):
        return True
    # A writer quotes a whole column, or else just its cells with commas, as Excel does.
    for column in zip(*(row.cells for row in rows), strict=True):
        quotes = [cell.startswith('"') for cell in column if cell]
        if any(quotes) and not all(quotes) and quotes != ["," in cell for cell in column if cell]:
            progress.warn(
                f"{source}, line {marked[0][0]}, has a field in quotes while others like it have "
                "none. Keeping such quotes as part of the text."
            )
            return False
    return True


def _warn_of_swallowed_rows(
    source: Path, lines: Sequence[str], header: Header, rows: Sequence[_Row]
) -> None:
    """Two stray quotes make valid CSV that hides the rows between them in one field."""
    marks = len(header.names) - 1
    for row in rows:
        if marks and row.last_line > row.line:
            spanned = lines[row.line - 1 : row.last_line]
            if all(line.count(header.separator) >= marks for line in spanned if line):
                progress.warn(
                    f"Reading lines {row.line} to {row.last_line} of {source} as one row, as "
                    "quotes join them. If they are separate rows, remove the stray quotes."
                )
                return
