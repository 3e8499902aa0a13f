"""What the readers of annotated photos share: a photo with its boxes, and the checks on them."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from toolkit.data.class_joining import DataClasses
from toolkit.data.examples import Examples
from toolkit.data.images.decoding import upright_size
from toolkit.data.label_files import read_class_names
from toolkit.errors import InputError

CLASS_FILES = ("classes.txt", "labels.txt", "obj.names", "classes.names", "id2label.json")


class Box(NamedTuple):
    """An object, in the upright photo's pixels."""

    xmin: float
    ymin: float
    xmax: float
    ymax: float
    # The id that the data gives its class.
    category: int
    # A detection in a crowd, or on an object that is marked difficult, is neither right nor wrong.
    is_crowd: bool = False
    is_difficult: bool = False


@dataclass(frozen=True)
class Annotated:
    photo: Path
    boxes: Sequence[Box]
    # The file that holds the boxes, and the width and height that it gives for the photo.
    file: Path
    size: tuple[int, int] | None = None


def examples_with_boxes(
    source: Path, photos: Iterable[Annotated], classes: DataClasses
) -> Examples:
    """Check each photo against its boxes. An example's label is its boxes in JSON."""
    inputs, labels, ids = [], [], {number for number, _ in classes}
    for own in photos:
        _check(own, ids)
        inputs.append(str(own.photo.absolute()))
        labels.append(json.dumps(own.boxes))
    if not inputs:
        raise InputError(f"{source} lists no photos.", "Check that it is the right file.")
    return Examples(source, tuple(inputs), labels=tuple(labels), classes=tuple(classes))


def missing_photo(file: Path, photo: object) -> InputError:
    return InputError(
        f"{file} annotates {photo}, which is missing.", "Restore the photo, or remove its entry."
    )


def _check(own: Annotated, ids: set[int]) -> None:
    if not own.photo.is_file():
        raise missing_photo(own.file, own.photo)
    width, height = size = upright_size(own.photo)
    if own.size and own.size != size:
        raise InputError(
            f"{own.file} gives {own.size[0]}x{own.size[1]} for {own.photo}, which is "
            f"{width}x{height} when upright.",
            "Annotate the photos as they are, after any resizing or rotation by EXIF.",
        )
    for box in own.boxes:
        if not all(map(math.isfinite, box[:4])) or box.xmax < box.xmin or box.ymax < box.ymin:
            fault = "whose size is negative or not a number"
        elif box.xmin >= width or box.ymin >= height or box.xmax < 0 or box.ymax < 0:
            fault = f"that lies outside its {width}x{height} pixels"
        elif box.category not in ids:
            fault = f"of the class {box.category}, which is not among those listed"
        else:
            continue
        corners = ", ".join(f"{value:.6g}" for value in box[:4])
        raise InputError(
            f"{own.file} gives {own.photo.name} a box ({corners}) {fault}.", "Correct or remove it."
        )


def class_names_in(folders: Iterable[Path]) -> tuple[str, ...] | None:
    """Read the first file of class names that is in one of these folders."""
    files = (folder / name for folder in folders for name in CLASS_FILES)
    return next(map(read_class_names, filter(Path.is_file, files)), None)
