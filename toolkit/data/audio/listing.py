"""Listing recordings: a file, a folder, or a table of paths and transcripts."""

import os
from dataclasses import replace
from itertools import chain
from pathlib import Path

from toolkit import progress
from toolkit.data.audio.decoding import AUDIO_SUFFIXES
from toolkit.data.bad_rows import without_bad_rows
from toolkit.data.columns import Columns
from toolkit.data.examples import Examples, concatenate
from toolkit.data.sources import DATA_SUFFIXES, open_tables
from toolkit.data.tables import Fault, Table, kept_cells, named_column, usual_column
from toolkit.errors import InputError, plural

_PATH_NAMES = (("file_name", "audio_filepath", "audio_path", "path", "file", "audio"),)
_TRANSCRIPT_NAMES = (("transcription", "transcript"), ("sentence", "text"), ("label",))
_METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_FORM = "List them in a metadata.csv with the columns file_name and transcription."


def read_recordings(path: Path, columns: Columns) -> Examples:
    """Return the absolute paths of the recordings at `path`, with any transcripts as labels."""
    if not os.path.exists(path):  # noqa: PTH110  (it never raises)
        raise InputError(f"There is no file or folder {path}.", "Check the path.")
    if not path.is_dir():
        if path.suffix.lower() in DATA_SUFFIXES:
            return _read_table(path, columns)
        return _unlabelled(path, [path])
    found = sorted(own for own in path.rglob("*") if _is_recording(own, path))
    if table := next((path / own for own in _METADATA_FILES if (path / own).is_file()), None):
        listed = _read_table(table, columns)
        if others := {str(own.absolute()) for own in found} - set(listed.inputs):
            progress.warn(f"{table} leaves out {plural(len(others), 'recording')} of its folder.")
        return replace(listed, source=path)
    if not found:
        raise InputError(f"{path} holds no recordings.", "Give WAV, FLAC, MP3, M4A or Ogg files.")
    return _unlabelled(path, found)


def _is_recording(file: Path, root: Path) -> bool:
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(root).parts)
    return file.suffix.lower() in AUDIO_SUFFIXES and not is_hidden and file.is_file()


def _unlabelled(source: Path, files: list[Path]) -> Examples:
    paths = tuple(str(own.absolute()) for own in files)
    return Examples(source, paths, why_unlabelled=(f"{source} has no transcripts.", _FORM))


def _read_table(path: Path, columns: Columns) -> Examples:
    known = replace(columns, text_names=(*chain(*_PATH_NAMES, *_TRANSCRIPT_NAMES),))
    tables = iter(open_tables(path, known)())
    first = next(tables)
    if columns.text:
        files: int | None = named_column(first, columns.text, "--text-column")
    else:
        files = usual_column(first, _PATH_NAMES, "Choose with --text-column.")
    if files is None and len(first.names) > 1:
        raise InputError(
            f"{path} has no column with a usual name for the recordings' paths. {first.listing()}",
            "Name it with --text-column.",
        )
    if columns.label:
        label: int | None = named_column(first, columns.label, "--label-column")
    else:
        label = usual_column(first, _TRANSCRIPT_NAMES, "Choose with --label-column.", [files or 0])
    chunks = (_listed(table, files or 0, label, columns) for table in chain([first], tables))
    parts = list(without_bad_rows(chunks))
    # An empty transcript is the right one for silence.
    labels = None if label is None else tuple(own for part in parts for own in part.labels or ())
    return replace(concatenate(parts), labels=labels)


def _listed(
    table: Table, files: int, label: int | None, columns: Columns
) -> tuple[Examples, dict[int, Fault]]:
    table = table.with_text_faults(files) if columns.skip_bad_rows else table
    folder, faults = table.source.absolute().parent, dict(table.faults)
    paths = [folder / name.replace("\\", "/") for name in table.texts(files)]
    for row, own in enumerate(paths):
        if row not in faults and not os.path.isfile(own):  # noqa: PTH113  (it never raises)
            cause = f"{table.place(row)}, names a recording that does not exist: {own}."
            if not columns.skip_bad_rows:
                raise InputError(cause, "Paths start from the table's folder. Correct the line.")
            faults[row] = Fault(str(own), cause)
    labels = None if label is None else table.labels(label)
    examples = _unlabelled(table.source, paths)
    return replace(examples, labels=labels, kept=kept_cells(table, columns.keep)), faults
