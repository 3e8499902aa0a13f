"""Reading `path label` lists of images, and finding the folder that their paths start from."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from toolkit.data.bad_rows import without_bad_rows
from toolkit.data.byte_streams import format_suffix
from toolkit.data.columns import Columns
from toolkit.data.examples import Examples, concatenate, with_labels
from toolkit.data.formats import json_files, parquet, spreadsheets
from toolkit.data.formats.delimited import Delimited, unquote, warn_of_titles
from toolkit.data.formats.headers import SEPARATORS, Header, find_header
from toolkit.data.images.decoding import IMAGE_SUFFIXES
from toolkit.data.sources import open_tables
from toolkit.data.tables import (
    LABEL_NAMES,
    Fault,
    Table,
    kept_cells,
    name_key,
    named_column,
    usual_column,
)
from toolkit.data.text_files import excerpt, numbered_lines, read_text
from toolkit.errors import InputError

_PATH_NAMES = (
    ("path", "file_path", "image_path", "img_path"),
    ("file", "file_name", "image", "image_name", "image_file", "img", "photo"),
)
_HEADER_NAMES = tuple(chain(*_PATH_NAMES, *LABEL_NAMES))
# Paths and labels may both hold spaces, so the image's suffix is what divides a line.
_ENTRY = re.compile(
    rf"""(?P<quote>["']?)(?P<path>.+(?:{"|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))}))"""
    rf"(?P=quote)(?:[\s{SEPARATORS}]+(?P<label>.*))?",
    re.IGNORECASE,
)
_FORM = "Each line of a list is an image's path and then its label, such as `cats/1.jpg cat`."


class NoPaths(InputError):
    """A table has no column of images' paths."""


def read_image_list(path: Path, columns: Columns, *, is_metadata: bool = False) -> Examples:
    """Read a list or a table of images. A folder's metadata may have other columns than labels."""
    tables = list(_tables(path, columns, is_metadata))
    image, label = _choose_columns(tables[0], columns, is_metadata)
    if columns.skip_bad_rows:
        tables = [table.with_text_faults(image) for table in tables]
    written = [[name.replace("\\", "/") for name in table.texts(image)] for table in tables]
    base = _base_folder(path, [name for names in written for name in names if name])
    why = (f"{path} lists images but no labels.", f"{_FORM} In a header, call its column `label`.")
    chunks, missing = [], []
    for table, names in zip(tables, written, strict=True):
        images, faults = tuple(str(base / name) for name in names), dict(table.faults)
        for row, own in enumerate(images):
            if row not in faults and not _is_file(own):
                missing.append(f"{table.place(row)}, names an image that does not exist: {own}")
                faults[row] = Fault(own, f"{missing[-1]}.")
        listed = Examples(path, images, kept=kept_cells(table, columns.keep), why_unlabelled=why)
        labels = () if label is None else table.labels(label)
        chunks.append((with_labels(listed, labels, table.lines, table.unit), faults))
    if missing and not columns.skip_bad_rows:
        raise InputError(
            f"{missing[0]} ({len(missing):,} of {sum(map(len, written)):,} missing).",
            "Correct or delete the line, or give --skip-bad-rows. Paths start from the list's "
            "folder, or from one folder beside the list.",
        )
    return concatenate(without_bad_rows(chunks))


def _tables(path: Path, columns: Columns, is_metadata: bool) -> Iterable[Table]:
    is_json = format_suffix(path) in json_files.SUFFIXES
    if is_json or parquet.is_parquet(path):
        return open_tables(path, columns)()
    if spreadsheets.is_spreadsheet(path):
        text = spreadsheets.sheet_lines(path, columns.sheet)
    else:
        text = read_text(path).split("\n")
    header = find_header(path, text, _HEADER_NAMES, columns)
    is_asked = columns.header or columns.label or is_metadata
    if _has_path_column(header) or (is_asked and header.names[1:]):
        if columns.header is None and any(map(_ENTRY.fullmatch, header.names)):
            header = find_header(path, text, (), replace(columns, header=False))
        header = replace(header, doubt=None)
        return Delimited(path, lambda: text, header, columns.skip_bad_rows)()
    return [_from_lines(path, text, columns)]


def _has_path_column(header: Header) -> bool:
    """Tell a header with a column of paths from a row whose label is "photo"."""
    keys = {name_key(name) for name in chain(*_PATH_NAMES)}
    return (
        len(header.names) > 1
        and any(name_key(name) in keys for name in header.names)
        and not any(_ENTRY.fullmatch(name) for name in header.names)
    )


def _choose_columns(table: Table, columns: Columns, is_metadata: bool) -> tuple[int, int | None]:
    """Return the positions of the paths and of the labels."""
    image = usual_column(table, _PATH_NAMES, "Keep one such column, or rename the others.")
    if image is None:
        firsts = (next(filter(None, table.labels(at)), "") for at in range(len(table.names)))
        image = next((at for at, own in enumerate(firsts) if _ENTRY.fullmatch(own)), None)
    if image is None:
        raise NoPaths(
            f"{table.source} has no column of images' paths. {table.listing()}",
            "Call that column `file_name` or `path`.",
        )
    if columns.label:
        return image, named_column(table, columns.label, "--label-column")
    label = usual_column(table, LABEL_NAMES, "Choose with --label-column.")
    if label is None and len(table.names) == 2 and table.names[1 - image] and not is_metadata:
        label = 1 - image
    return image, label


def _from_lines(path: Path, text: list[str], columns: Columns) -> Table:
    titles, lines, names, labels = [], [], [], []
    keys = {name_key(name) for name in _HEADER_NAMES if columns.header is not False}
    faults = {}
    for number, padded in numbered_lines(text):
        line = padded.strip(f"{SEPARATORS} ")
        if entry := _ENTRY.fullmatch(line):
            lines.append(number)
            names.append(entry["path"])
            labels.append(unquote(entry["label"] or ""))
        elif line and (lines or columns.header is False):
            place = f"{path}, line {number}"
            message = f"{place}, names no image: {excerpt(line)}."
            if not columns.skip_bad_rows:
                raise InputError(message, _FORM)
            faults[len(lines)] = Fault(place, message)
            lines.append(number)
            names.append("")
            labels.append("")
        elif not keys.issuperset(map(name_key, line.split())):
            titles.append(line)
    if not lines:
        raise NoPaths(f"{path} is neither an image nor a list of images.", _FORM)
    warn_of_titles(path, titles)
    return Table(path, ("path", "label"), (names, labels).__getitem__, lines, faults=faults)


def _base_folder(path: Path, names: Sequence[str]) -> Path:
    """Return the folder that the paths start from. If none fits them all, return the likeliest."""
    own = path.absolute().parent
    relative = [name for name in names if not name.startswith("/")]

    def found(folder: Path, among: Sequence[str]) -> int:
        return sum(_is_file(f"{folder}/{name}") for name in among)

    in_own = found(own, relative)
    if in_own == len(relative):
        return own
    # A few paths rule out most neighbours, of which there may be thousands.
    probes = relative[:: max(1, len(relative) // 20)]
    counts = {
        folder: count
        for folder in sorted(own.iterdir())
        if found(folder, probes) and (count := found(folder, relative)) > in_own
    }
    alike = [folder for folder in counts if _words(folder.name) <= _words(path.stem)]
    if alike:
        return max(alike, key=lambda folder: (len(folder.name), counts[folder]))
    complete = [folder.name for folder, count in counts.items() if count == len(relative)]
    if len(complete) > 1:
        raise InputError(
            f"The paths in {path} fit more than one folder beside it: {', '.join(complete)}.",
            f"Move the list into the right one, or name it after it ({complete[0]}{path.suffix}).",
        )
    return max(counts, key=counts.__getitem__, default=own)


def _words(name: str) -> set[str]:
    return set(re.split(r"[\W_]+", name.casefold()))


def _is_file(path: str) -> bool:
    # Path.is_file raises on a name that is too long or in a folder that cannot be read.
    return os.path.isfile(path)  # noqa: PTH113
