"""Finding where a delimited table starts, its separator, and whether it has a header."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from toolkit.data.columns import Columns
from toolkit.data.numbers import has_decimal_comma, is_missing, is_number, to_number
from toolkit.data.tables import name_key, position_names
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError

SEPARATORS = "\t,;|"
HEADER_WITHIN_LINES = 30

# Other usual names, such as `question` or `comment`, are common values of cells too.
_PLAIN_NAMES = frozenset({"text", "sentence", "label"})


@dataclass(frozen=True)
class Header:
    # The line above the first row. If there is no header, the names are the columns' positions.
    line: int
    separator: str
    names: tuple[str, ...]
    is_present: bool
    # How many of the names were expected.
    recognised: int
    # Whether most of the early rows have the header's width, and whether a column holds numbers.
    is_regular: bool
    has_numbers: bool
    # The warning to give if the file is read in this way, where that is a guess.
    doubt: str | None = None


@dataclass(frozen=True)
class _Line:
    """One of a file's first lines, split at one separator."""

    number: int
    separator: str
    cells: tuple[str, ...]
    # The cells without the empty ones at the end.
    names: tuple[str, ...]
    keys: frozenset[str]

    @property
    def shape(self) -> tuple[str, int]:
        return self.separator, len(self.cells)

    @property
    def could_be_row(self) -> bool:
        """Whether it is more than a title that a spreadsheet padded with separators."""
        filled = list(filter(None, self.cells))
        return len(filled) >= min(2, len(self.cells)) or to_number(filled[0]) is not None


def find_header(
    source: Path,
    lines: Iterable[str],
    usual: Iterable[str],
    columns: Columns,
    separators: str = SEPARATORS,
) -> Header:
    """Examine the first lines. Usual names, and those in `columns`, help to find a header."""
    early = [
        line
        for number, text in enumerate(islice(lines, HEADER_WITHIN_LINES), 1)
        for line in _splits(number, text, separators)
    ]
    if not early:
        raise InputError(
            f"{source} has nothing in its first {HEADER_WITHIN_LINES} lines.",
            "Delete the empty rows at the top.",
        )
    named = {name_key(name) for name in columns.names if not is_number(name)}
    sample = _Sample(early, named, named | set(map(name_key, usual)))
    if columns.header is False:
        shapes = Counter(line.shape for line in early)
        usual_line = max(early, key=lambda line: (shapes[line.shape], len(line.cells)))
        return replace(sample.header(usual_line, False), line=0)
    first = sample.likeliest()
    # The first rows may have been passed over because their last cells are empty.
    for above in reversed(sample.above(first)):
        if sample.judge(first)[0] or not above.could_be_row:
            break
        first = above
    is_header, is_certain = (True, True) if columns.header else sample.judge(first)
    header = sample.header(first, is_header)
    if is_certain:
        return header
    taken, other = ("the header", "--no-header") if is_header else ("a row", "--header")
    return replace(
        header,
        doubt=f"Reading line {first.number} of {source} as {taken}: "
        f"{excerpt(first.separator.join(first.cells))}. If it is not, give {other}.",
    )


@dataclass(frozen=True)
class _Sample:
    lines: Sequence[_Line]
    # The keys of the names that the user gave, and of those together with the usual ones.
    named: set[str]
    expected: set[str]

    def above(self, line: _Line) -> list[_Line]:
        return [own for own in self.lines if own.shape == line.shape and own.number < line.number]

    def below(self, line: _Line) -> list[_Line]:
        return [
            own
            for own in self.lines
            if own.number > line.number
            and own.separator == line.separator
            and len(own.cells) >= len(line.names)
        ]

    def recognised(self, line: _Line) -> int:
        return len(line.keys & self.expected)

    def number_columns(self, line: _Line) -> set[int]:
        """Return the columns in which most of the values below `line` are numbers."""
        # A few rows show this well enough, and a table may be very wide.
        columns = zip(*(own.cells for own in self.below(line)[:10]), strict=False)
        values = ([cell for cell in cells if not is_missing(cell)] for cells in columns)
        return {at for at, own in enumerate(values) if 2 * sum(map(is_number, own)) > len(own)}

    def likeliest(self) -> _Line:
        """Return the line with the most expected names, or else the first of the usual width."""
        shapes = Counter((line.separator, len(line.names)) for line in self.lines)
        # Rows whose last columns are empty look narrower than their header.
        first = next((line for line in self.lines if line.names[1:]), self.lines[0])
        padded = sum(
            len(own.names) < len(first.names) == len(own.cells) for own in self.below(first)
        )

        def likelihood(line: _Line) -> tuple[int, ...]:
            width, recognised = len(line.names), self.recognised(line)
            alike = shapes[line.separator, width] + (padded if line is first else 0)
            names = recognised if recognised and self._outranks_earlier(line) else 0
            return len(line.keys & self.named), names, alike, width

        return max(self.lines, key=likelihood)

    def _outranks_earlier(self, line: _Line) -> bool:
        """Whether its names make `line` the header, even if the table could start above it."""
        rivals = [own for own in self.above(line) if own.could_be_row]
        rivals += [
            own for own in self.lines if own.number < line.number and own.keys & _PLAIN_NAMES
        ]
        if not rivals:
            return True
        count, best = self.recognised(line), max(map(self.recognised, rivals))
        if count <= best or any(map(is_number, line.cells)):
            return False
        if any(not is_missing(line.cells[at]) for at in self._over_numbers(line)):
            return True
        return count >= min(2, len(line.names)) and (not best or bool(line.keys & _PLAIN_NAMES))

    def _over_numbers(self, line: _Line) -> list[int]:
        return [at for at in self.number_columns(line) if at < len(line.cells)]

    def judge(self, line: _Line) -> tuple[bool, bool]:
        """Return whether the table's first line is a header, and whether that is certain."""
        if line.keys & self.named:
            return True, True
        cells, recognised = line.cells, self.recognised(line)
        words = {at for at, own in enumerate(cells) if not (is_number(own) or is_missing(own))}
        if not words:
            # pandas writes 0,1,2 above columns that have no names.
            is_counted = line.names == position_names(len(cells))
            return is_counted, not is_counted
        numbers = [to_number(own.replace(",", ".")) or 0 for own in cells if is_number(own)]
        over_numbers = self._over_numbers(line)
        if words.intersection(over_numbers):
            # Names that are numbers, such as years or wavelengths, come in order.
            is_series = len(numbers) > 2 or all(own % 1 == 0 for own in numbers)
            is_header = bool(recognised) or (is_series and numbers == sorted(set(numbers)))
            return is_header, bool(recognised) or not numbers
        if recognised > 1 and not numbers:
            return True, True
        # pandas leaves the name of the index empty, so an empty first cell shows nothing.
        if numbers or any(at or cells[at] for at in over_numbers):
            return recognised > 1 or bool(line.keys & _PLAIN_NAMES), False
        rows = [own.cells for own in self.below(line) if own.cells != cells]
        recurs = any(row[at] == cells[at] for row in rows for at in words)
        return bool(recognised) or not recurs, bool(recognised) and not recurs

    def header(self, first: _Line, is_header: bool) -> Header:
        below, names = self.below(first), first.names
        if not is_header:
            rows = [first, *(own for own in below if own.shape == first.shape)]
            names = position_names(max(len(own.names) for own in rows))
        fitting = sum(len(own.names) <= len(names) for own in below)
        later = {own.number for own in self.lines if own.number > first.number}
        return Header(
            line=first.number if is_header else first.number - 1,
            separator=first.separator,
            names=names,
            is_present=is_header,
            recognised=self.recognised(first) if is_header else 0,
            is_regular=2 * fitting >= len(later),
            has_numbers=bool(self.number_columns(first))
            if later
            else all(map(is_number, first.names)),
        )


def _splits(number: int, text: str, separators: str) -> list[_Line]:
    """Split a line at each separator that it has. One that has none is a single column."""
    marks = [mark for mark in separators if mark in text] or [separators[0]]
    found = {mark: _cells(text, mark) for mark in marks}
    if any(has_decimal_comma(cell) for mark in marks if mark != "," for cell in found[mark]):
        found.pop(",", None)
    lines = []
    for mark, cells in found.items():
        if width := max((at for at, cell in enumerate(cells, 1) if cell), default=0):
            keys = frozenset(map(name_key, cells[:width]))
            lines.append(_Line(number, mark, cells, cells[:width], keys))
    return lines


def _cells(line: str, separator: str) -> tuple[str, ...]:
    # A field has a limit, so only a long line's start is split unless all its fields are short.
    limit = csv.field_size_limit()
    if len(line) > limit and ('"' in line or max(map(len, line.split(separator))) > limit):
        line = line[:limit]
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return tuple(map(str.strip, cells))
