"""Reading one sheet of an Excel or OpenDocument file, with python-calamine."""

import csv
import io
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.data.byte_streams import import_reader
from toolkit.data.text_files import open_binary, starts_with
from toolkit.data.unused_names import listed
from toolkit.errors import InputError, first_words

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_CELLS = 20_000_000


def is_spreadsheet(path: Path) -> bool:
    return starts_with(path, b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def sheet_lines(path: Path, sheet: str | None) -> list[str]:
    """Return each row of a sheet as a line of CSV, so that it is read just as a CSV file is."""
    calamine = import_reader("python_calamine", "A spreadsheet")
    try:
        with open_binary(path) as stream:
            _check_size(path, stream)
            book = calamine.CalamineWorkbook.from_filelike(stream)
        with book:
            shown = [
                own.name
                for own in book.sheets_metadata
                if own.visible == calamine.SheetVisibleEnum.Visible
                and own.typ == calamine.SheetTypeEnum.WorkSheet
            ]
            names = shown if sheet is None else [_named(path, book.sheet_names, str(sheet))]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            chosen = _first_with_data(path, sheets, names)
            if others := [name for name in names if name != chosen.name]:
                progress.warn(
                    f"Reading the sheet {chosen.name!r} of {path}, not {listed(others)}. Choose "
                    "with --sheet."
                )
            return [""] * chosen.start[0] + list(map(_as_line, chosen.to_python()))
    except (calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(
            f"{path} is damaged, or is not a spreadsheet: {first_words(error).rstrip('.')}.",
            "Save it again as .xlsx or CSV, with no password. If it is a zip archive, unpack it.",
        ) from error


def _check_size(path: Path, stream: io.BufferedReader) -> None:
    size = stream.seek(0, io.SEEK_END)
    if zipfile.is_zipfile(stream):
        with zipfile.ZipFile(stream) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB.",
            "Save the sheet as CSV, which has no limit.",
        )
    stream.seek(0)


def _first_with_data(path: Path, sheets: Iterable[Any], names: Sequence[str]) -> Any:
    """Return the first sheet that has more than a title, or else the first that has anything."""
    chosen = None
    for sheet in (own for own in sheets if own.start):
        if sheet.height * sheet.width > MAX_CELLS:
            raise InputError(
                f"The sheet {sheet.name!r} of {path} spans more than the limit of {MAX_CELLS:,} "
                "cells.",
                "Delete any stray cells far from the table, or save the sheet as CSV.",
            )
        if sheet.height > 1:
            return sheet
        chosen = chosen or sheet
    if chosen is None:
        raise InputError(f"{path} has nothing in {listed(names)}.", "Check its sheets.")
    return chosen


def _named(path: Path, names: Sequence[str], wanted: str) -> str:
    """Find a sheet by its name, in any case, or else by its number."""
    by_key = {str(number): name for number, name in enumerate(names, 1)}
    by_key |= {name.strip().casefold(): name for name in names}
    if (key := wanted.strip().casefold()) not in by_key:
        raise InputError(
            f"{path} has no sheet {wanted!r}. Its sheets are {listed(names)}.",
            "Give --sheet a name, or a number that counts from 1.",
        )
    return by_key[key]


def _as_line(row: Sequence[Any]) -> str:
    # A spreadsheet stores whole numbers as floats too.
    cells = (int(c) if isinstance(c, float) and c % 1 == 0 and abs(c) < 1e16 else c for c in row)
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().removesuffix("\r\n").replace("\r\n", "\n")
