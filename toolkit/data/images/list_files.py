"""Reading `path label` lists of images, and finding the folder that their paths start from."""

import os
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from toolkit.data.examples import Examples, with_labels
from toolkit.data.formats.delimited import (
    SEPARATORS,
    Delimited,
    Header,
    find_header,
    unquote,
    warn_of_titles,
)
from toolkit.data.images.decoding import IMAGE_SUFFIXES
from toolkit.data.tables import LABEL_NAMES, Table, kept_cells, name_key, usual_column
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

_Entries = tuple[Sequence[int], Sequence[str], Sequence[str]]


def read_image_list(path: Path, keep: Sequence[str] | None = None) -> Examples:
    text = read_text(path).split("\n")
    header = find_header(path, text, _HEADER_NAMES)
    if _has_path_column(header):
        (table,) = Delimited(path, lambda: text, header).tables(len(text))
        lines, written, labels = _from_table(table)
    else:
        lines, written, labels = _from_lines(path, text)
        table = Table(path, ("path", "label"), (written, labels).__getitem__, lines)
    names = [name.replace("\\", "/") for name in written]
    base = _base_folder(path, names)
    images = tuple(str(base / name) for name in names)
    if missing := [index for index, image in enumerate(images) if not _is_file(image)]:
        raise InputError(
            f"{path}, line {lines[missing[0]]}, names an image that does not exist: "
            f"{images[missing[0]]} ({len(missing):,} of {len(images):,} missing).",
            "Correct or delete the line. Paths start from the list's folder, or from one "
            "folder beside the list.",
        )
    why = (f"{path} lists images but no labels.", f"{_FORM} In a header, call its column `label`.")
    examples = Examples(path, images, kept=kept_cells(table, keep), why_unlabelled=why)
    return with_labels(examples, labels, lines, "line")


def _has_path_column(header: Header) -> bool:
    """Tell a header with a column of paths from a row whose label is "photo"."""
    keys = {name_key(name) for name in chain(*_PATH_NAMES)}
    return (
        len(header.names) > 1
        and any(name_key(name) in keys for name in header.names)
        and not any(_ENTRY.fullmatch(name) for name in header.names)
    )


def _from_table(table: Table) -> _Entries:
    hint = "Keep one such column, or rename the others."
    image = usual_column(table, _PATH_NAMES, hint)
    assert image is not None
    label = usual_column(table, LABEL_NAMES, hint)
    if label is None and len(table.names) == 2 and table.names[1 - image]:
        label = 1 - image
    return table.lines, table.texts(image), () if label is None else table.labels(label)


def _from_lines(path: Path, text: list[str]) -> _Entries:
    titles, lines, names, labels = [], [], [], []
    keys = {name_key(name) for name in _HEADER_NAMES}
    for number, padded in numbered_lines(text):
        line = padded.strip(f"{SEPARATORS} ")
        if entry := _ENTRY.fullmatch(line):
            lines.append(number)
            names.append(entry["path"])
            labels.append(unquote(entry["label"] or ""))
        elif line and lines:
            raise InputError(f"{path}, line {number}, names no image: {excerpt(line)}.", _FORM)
        elif not keys.issuperset(map(name_key, line.split())):
            titles.append(line)
    if not lines:
        raise InputError(f"{path} is neither an image nor a list of images.", _FORM)
    warn_of_titles(path, titles)
    return lines, names, labels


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
