"""Reading photos with masks, whose pixels hold the index of a class."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.data.examples import Examples
from toolkit.data.images.annotations import class_names_in, missing_photo
from toolkit.data.images.decoding import open_as_stored, upright_size
from toolkit.data.images.listing import photos_in
from toolkit.data.images.voc import split_list
from toolkit.data.unused_names import listed
from toolkit.errors import InputError, plural

LAYOUTS = "a folder of photos that has NAME_masks beside it, or one that holds images/ and masks/"
USUAL_IGNORE_INDEX = 255

_PHOTO_FOLDERS = ("images", "JPEGImages", "img", "imgs", "img_dir")
_MASK_FOLDERS = ("masks", "labels", "annotations", "SegmentationClass", "mask", "ann_dir")
_ENDINGS = ("_masks", "_mask", "_labels", "_label", "annot", "-masks")
_IGNORED_NAMES = ("unlabelled", "unlabeled", "void", "ignore", "__ignore__")
_LONG_NAMES = {"val": "validation", "train": "training"}


def read_masks(path: Path, splits: Sequence[str], ignore_index: int | None) -> Examples | None:
    """Read photos with their masks' paths as labels, or return None if `path` has no masks.

    The examples' `classes` leave out the values that are to be ignored.
    """
    root = path.absolute()
    if not path.is_dir() or not (folders := next(_folder_pairs(root, splits), None)):
        return None
    pairs = _pairs(*folders, splits)
    first_seen = dict[int, Path]()
    for photo, file in pairs.items():
        mask, size = read_mask(file), upright_size(photo)
        if mask.shape[::-1] != size:
            raise InputError(
                f"The mask {file} is {mask.shape[1]}x{mask.shape[0]}, and its photo is "
                f"{size[0]}x{size[1]} when upright.",
                "Give each mask its photo's size. Resize it with the nearest-neighbour filter.",
            )
        first_seen = (
            dict.fromkeys(np.flatnonzero(np.bincount(mask.ravel())).tolist(), file) | first_seen
        )
    names = class_names_in([root, folders[1], *folders[1].parents[:2]])
    classes = _classes(first_seen, names, ignore_index)
    return Examples(
        path, tuple(map(str, pairs)), labels=tuple(map(str, pairs.values())), classes=classes
    )


def read_mask(file: Path) -> NDArray[Any]:
    image = open_as_stored(file)
    pixels = np.asarray(image)
    if pixels.ndim == 3:
        colours, pixels = pixels[..., : 1 if image.mode == "LA" else 3], pixels[..., 0]
        is_index = bool((colours == pixels[..., None]).all())
    else:
        is_index = pixels.dtype.kind != "f" and 0 <= pixels.min() <= pixels.max() < 1 << 16
    if not is_index or image.format == "JPEG":
        raise InputError(
            f"The mask {file} is {'a JPEG file' if is_index else 'in colour'}, so its pixels are "
            "not classes.",
            "Save it as a palette or grey PNG, with a class's index in each pixel.",
        )
    return pixels.astype(np.uint16)


def _folder_pairs(root: Path, splits: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """Yield each folder of photos that `root` may mean, with the folder of its masks."""
    names = [own for split in splits for own in (split, _LONG_NAMES.get(split)) if own]
    inner = [
        *names,
        *(f"{a}/{b}" for n, own in product(names, _PHOTO_FOLDERS) for a, b in ((own, n), (n, own))),
    ]
    for photos in filter(Path.is_dir, (root / own for own in (*inner, *_PHOTO_FOLDERS, ""))):
        tries = [photos.parent / f"{photos.name}{ending}" for ending in _ENDINGS]
        if photos.name in _PHOTO_FOLDERS:
            tries += [photos.parent / own for own in _MASK_FOLDERS]
        if photos.parent.name in _PHOTO_FOLDERS:
            tries += [photos.parent.parent / own / photos.name for own in _MASK_FOLDERS]
        yield from ((photos, own) for own in tries if own.is_dir() and photos_in(own))


def _pairs(photo_folder: Path, mask_folder: Path, splits: Sequence[str]) -> dict[Path, Path]:
    photos, masks = (
        {own.relative_to(folder).with_suffix("").as_posix(): own for own in photos_in(folder)}
        for folder in (photo_folder, mask_folder)
    )
    lists = photo_folder.parent / "ImageSets" / "Segmentation"
    if wanted := lists.is_dir() and split_list(lists, splits):
        if lacking := [name for name in wanted if name not in masks]:
            raise InputError(
                f"{mask_folder} has no mask for {lacking[0]}.", "Check the split's list."
            )
        masks = {name: masks[name] for name in wanted}
    pairs = {}
    for name, file in masks.items():
        bare = (name.removesuffix(ending) for ending in ("", *_ENDINGS))
        if not (photo := next(filter(None, map(photos.get, bare)), None)):
            raise missing_photo(file, f"a photo named {name} in {photo_folder}")
        pairs[photo] = file
    if not wanted and (others := [own.name for own in photos.values() if own not in pairs]):
        progress.warn(f"Skipping {plural(len(others), 'photo')} with no mask: {listed(others)}.")
    return pairs


def _classes(
    first_seen: dict[int, Path], names: Sequence[str] | None, ignore_index: int | None
) -> tuple[tuple[int, str], ...]:
    if ignore_index is None and first_seen.keys() == {0, 255} and len(names or "01") == 2:
        progress.note("The masks are black and white, so white is taken for the second class.")
        return (0, names[0] if names else ""), (255, names[1] if names else "")
    ignored = {USUAL_IGNORE_INDEX if ignore_index is None else ignore_index}
    if not names:
        return tuple((value, "") for value in sorted(first_seen.keys() - ignored))
    if unknown := first_seen.keys() - ignored - {*range(len(names))}:
        raise InputError(
            f"The mask {first_seen[min(unknown)]} holds {min(unknown)}, and the classes run from 0 "
            f"to {len(names) - 1}.",
            f"If it marks pixels to leave out, add --ignore-index {min(unknown)}.",
        )
    if ignore_index is None and (void := [n for n in names if n.lower() in _IGNORED_NAMES]):
        progress.note(f"Pixels of the class {listed(void)} are left out.")
        ignored.update(map(names.index, void))
    return tuple(pair for pair in enumerate(names) if pair[0] not in ignored)
