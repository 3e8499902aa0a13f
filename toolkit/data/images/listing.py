"""Listing images: one file, a folder, a folder of class folders or with metadata, or a list."""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from toolkit import progress
from toolkit.data.byte_streams import format_suffix
from toolkit.data.columns import Columns
from toolkit.data.examples import Examples, concatenate
from toolkit.data.images.decoding import looks_like_image
from toolkit.data.images.list_files import NoPaths, read_image_list
from toolkit.data.text_files import unreadable
from toolkit.data.unused_names import listed
from toolkit.errors import InputError, plural

# macOS's zip and Synology's indexer fill these with files that have the images' own names.
_METADATA_FOLDERS = ("__MACOSX", "@eaDir")
_HOW_TO_LABEL = "Put each image in a folder named for its class, or give a `path label` list."
_METADATA_SUFFIXES = (".csv", ".jsonl", ".parquet")
_USUAL = Columns()


def read_images(path: Path, columns: Columns = _USUAL) -> Examples:
    """List the images that `path` stands for, without decoding any."""
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            return _read_folder(path, columns)
        if not looks_like_image(path):
            return read_image_list(path, columns)
    except OSError as error:
        raise unreadable(error.filename or path, error) from error
    why = (f"{path} is a single image with no label.", _HOW_TO_LABEL)
    return Examples(path, (str(path.absolute()),), why_unlabelled=why)


def photos_in(folder: Path) -> list[Path]:
    """Return the absolute path of every image in a folder and below it."""
    root = folder.absolute()
    return list(_walk(root, frozenset(root.resolve().parents)))


def _read_folder(folder: Path, columns: Columns) -> Examples:
    root, images = folder.absolute(), photos_in(folder)
    if not images:
        raise InputError(
            f"{folder} holds no images.",
            "Give a folder of JPEG, PNG, WebP or TIFF files, or of class folders that hold them.",
        )
    described = _read_metadata(folder, columns)
    if described is None:
        return _labelled_by_folder(folder, images)
    known = set(map(os.path.normpath, described.inputs))
    if others := [
        str(own.relative_to(root)) for own in images if os.path.normpath(own) not in known
    ]:
        progress.warn(
            f"Skipping {plural(len(others), 'image')} that the metadata of {folder} does not "
            f"list: {listed(others)}."
        )
    paths = list(map(Path, described.inputs))
    if described.labels or not all(root in own.parents[1:] for own in paths):
        return described
    by_folder = _labelled_by_folder(folder, paths)
    return replace(by_folder, kept=described.kept, skipped=described.skipped)


def _read_metadata(folder: Path, columns: Columns) -> Examples | None:
    """Read the metadata of a Hugging Face image folder, or that of each of its splits."""
    files = _metadata_in(folder)
    if not files:
        inner = [_metadata_in(folder / own.name) for own in _entries(folder) if own.is_dir()]
        files = [file for own in inner for file in own]
    if not files:
        return None
    if len({file.parent for file in files}) < len(files):
        raise InputError(
            f"{folder} has more than one file of metadata: {listed(map(str, files))}.",
            "Name the one that is meant, in place of the folder.",
        )
    try:
        parts = [read_image_list(file, columns, is_metadata=True) for file in files]
    except NoPaths as error:
        progress.warn(f"{error.message} It is not used.")
        return None
    whole = replace(concatenate(parts), source=folder)
    why = (f"{files[0]} has no column of labels.", "Name one with --label-column.")
    return whole if whole.labels else replace(whole, why_unlabelled=why)


def _metadata_in(folder: Path) -> Sequence[Path]:
    found = (folder / own.name for own in _entries(folder) if own.name.startswith("metadata."))
    return [path for path in found if format_suffix(path) in _METADATA_SUFFIXES]


def _labelled_by_folder(folder: Path, images: Sequence[Path]) -> Examples:
    root, inputs = folder.absolute(), tuple(map(str, images))
    parts = [image.parts[len(root.parts) :] for image in images]
    loose = [names[0] for names in parts if len(names) == 1]
    if len(loose) == len(images):
        why = (f"{folder} has no class folders, so its images have no labels.", _HOW_TO_LABEL)
        return Examples(folder, inputs, why_unlabelled=why)
    if loose:
        why = (
            f"{folder} has images outside its class folders, with no label: {listed(loose)}.",
            "Move them into a class folder, or out of the data.",
        )
        return Examples(folder, inputs, why_unlabelled=why)
    labels = tuple(names[0] for names in parts)
    places = {label: f"the folder {folder / label}" for label in dict.fromkeys(labels)}
    if empty := [own.name for own in _entries(root) if own.is_dir() and own.name not in places]:
        progress.warn(f"These folders of {folder} hold no images: {listed(empty)}.")
    return Examples(folder, inputs, labels=labels, label_places=places)


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:
        return
    for entry in _entries(folder):
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, ancestors | {real})
        elif entry.is_file():
            if looks_like_image(path):
                yield path
        elif entry.is_symlink() and not path.exists():
            if looks_like_image(path):
                raise InputError(f"{path} is a broken link.", "Restore its image, or delete it.")
            progress.warn(f"Skipping {path}, which is a broken link.")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [own for own in entries if own.name[0] != "." and own.name not in _METADATA_FOLDERS]
    return sorted(shown, key=lambda entry: entry.name)
