"""Listing images: one file, a folder, a folder of class folders, or a list."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from toolkit import progress
from toolkit.data.examples import Examples
from toolkit.data.images.decoding import looks_like_image
from toolkit.data.images.list_files import read_image_list
from toolkit.data.text_files import unreadable
from toolkit.data.unused_names import listed
from toolkit.errors import InputError

# macOS's zip and Synology's indexer fill these with files that have the images' own names.
_METADATA_FOLDERS = ("__MACOSX", "@eaDir")
_HOW_TO_LABEL = "Put each image in a folder named for its class, or give a `path label` list."


def read_images(path: Path, keep: Sequence[str] | None = None) -> Examples:
    """List the images that `path` stands for, without decoding any.

    `keep` names the columns of a list whose cells are carried into the result.
    """
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            return _read_folder(path)
        if not looks_like_image(path):
            return read_image_list(path, keep)
    except OSError as error:
        raise unreadable(error.filename or path, error) from error
    why = (f"{path} is a single image with no label.", _HOW_TO_LABEL)
    return Examples(path, (str(path.absolute()),), why_unlabelled=why)


def _read_folder(folder: Path) -> Examples:
    root = folder.absolute()
    images = list(_walk(root, frozenset(root.resolve().parents)))
    if not images:
        raise InputError(
            f"{folder} holds no images.",
            "Give a folder of JPEG, PNG, WebP or TIFF files, or of class folders that hold them.",
        )
    inputs = tuple(map(str, images))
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
