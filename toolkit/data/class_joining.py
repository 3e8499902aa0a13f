"""Joining the classes of annotated photos to those of a model."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from toolkit import progress
from toolkit.data.labels import Classes, fold
from toolkit.data.unused_names import listed
from toolkit.errors import InputError, suggest

# Each class of a data set: its id, and its name, which may be empty.
DataClasses = Sequence[tuple[int, str]]

_PLACEHOLDER = re.compile(r"(label|class)?[ _]?\d+", re.IGNORECASE)
_UNUSED_SLOT = "N/A"
_MOST_CLASSES = 100_000
# COCO has 80 classes, whose ids run from 1 to 90.
_COCO_CLASSES, _COCO_SLOTS = 80, (90, 91)
# Pascal VOC and Darknet have other names for some of COCO's classes.
_SYNONYMS = (
    ("aeroplane", "airplane"),
    ("motorbike", "motorcycle"),
    ("sofa", "couch"),
    ("pottedplant", "potted plant"),
    ("diningtable", "dining table"),
    ("tvmonitor", "tv"),
)
_OTHER_NAME = {a: b for pair in _SYNONYMS for a, b in (pair, pair[::-1])}


def join_classes(
    source: Path,
    classes: DataClasses,
    names: Sequence[str] | None,
    count: int | None,
    label_map: Mapping[str, str] | None,
) -> dict[int, int]:
    """Map the data's ids to the model's indices, and warn of the classes that the model lacks.

    Names decide wherever both sides have them, as ids mean different things in different files.
    """
    model = Classes(names or (), len(names) if names else count or _MOST_CLASSES)
    found = _mapped(source, classes, model, label_map or {})
    if _are_named(names or ()) and _are_named([name for _, name in classes]):
        for number, name in classes:
            if number not in found and name != _UNUSED_SLOT:
                tries = (
                    model.find(n, str(source)) for n in (name, _OTHER_NAME.get(fold(name))) if n
                )
                if (index := next((own for own in tries if own is not None), None)) is not None:
                    found[number] = index
    elif classes and not label_map:
        return _by_number(source, classes, model.count)
    left_out = [name or str(number) for number, name in classes if number not in found]
    if classes and not found:
        raise InputError(
            f"None of the classes of {source} is one of the model's: it has {listed(left_out)}.",
            f"Join them with --label-map LABEL=CLASS. The model has {listed(names or ())}.",
        )
    if left_out := [name for name in left_out if name != _UNUSED_SLOT]:
        progress.warn(f"The model has no class for {listed(left_out)}, so those are not scored.")
    return found


def _are_named(names: Sequence[str]) -> bool:
    return any(name and not _PLACEHOLDER.fullmatch(name) for name in names)


def _mapped(
    source: Path, classes: DataClasses, model: Classes, label_map: Mapping[str, str]
) -> dict[int, int]:
    found = dict[int, int]()
    for key, target in label_map.items():
        numbers = [number for number, name in classes if fold(name) == fold(key)]
        numbers = numbers or [number for number, _ in classes if str(number) == fold(key)]
        if not numbers:
            raise InputError(
                f"--label-map names {key!r}, which is not a class of {source}.",
                suggest(key, (name or str(number) for number, name in classes)),
            )
        found |= dict.fromkeys(numbers, model.target(key, target))
    return found


def _by_number(source: Path, classes: DataClasses, count: int) -> dict[int, int]:
    ids = sorted(number for number, _ in classes)
    # Black and white masks.
    if ids == [0, 255] and count < 255:
        return {0: 0, 255: 1}
    if not _are_named([name for _, name in classes]):
        if count in _COCO_SLOTS and ids[-1] < _COCO_CLASSES:
            raise InputError(
                f"The classes of {source} have no names, so they may be COCO's 80 indices or the "
                "model's 91 ids.",
                "Name them in data.yaml or classes.txt. Or give --label-map LABEL=CLASS.",
            )
        if ids[0] < 0 or ids[-1] >= count:
            raise InputError(
                f"{source} has classes from {ids[0]} to {ids[-1]}, and the model's run from 0 to "
                f"{count - 1}.",
                "Name the classes on both sides. Or give --label-map LABEL=CLASS.",
            )
        return {number: number for number in ids}
    if len(ids) == count:
        how, found = "in their order", {number: at for at, number in enumerate(ids)}
    elif ids[0] > 0 and count - ids[-1] in (0, 1):
        how, found = "by their ids", {number: number + count - ids[-1] - 1 for number in ids}
    else:
        raise InputError(
            f"The model's classes have no names, and cannot be told from the {len(ids):,} of "
            f"{source}.",
            "Name them with --labels. Or give --label-map LABEL=CLASS.",
        )
    progress.warn(f"The model's classes have no names, so they are taken to be the data's, {how}.")
    return found
