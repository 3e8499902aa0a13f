"""Reading boxes in COCO's JSON."""

import os
import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from pydantic import BaseModel, ValidationError

from toolkit.data.examples import Examples
from toolkit.data.images.annotations import Annotated, Box, examples_with_boxes, missing_photo
from toolkit.data.text_files import read_text
from toolkit.errors import InputError

_SNIFFED_BYTES = 1 << 16


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False


class _Category(BaseModel):
    id: int
    name: str = ""


class _Document(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


def is_coco(path: Path) -> bool:
    """Whether a file is JSON with one of COCO's lists near its start, as no list of photos has."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as stream:
        start = stream.read(_SNIFFED_BYTES).replace(b"\0", b"")
    return bool(
        re.match(rb'(?s)[^\[{]*\{.*"(images|annotations|categories)"\s*:\s*\[\s*[{\]]', start)
    )


def read_coco(path: Path) -> Examples:
    try:
        document = _Document.model_validate_json(read_text(path))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the document"
        raise InputError(
            f"{path} is not in COCO's format: {place}: {problem['msg']}.",
            "It needs `images`, and `annotations` that have a bbox of x, y, width and height.",
        ) from None
    boxes = defaultdict[str, list[Box]](list)
    for own in document.annotations:
        x, y, width, height = own.bbox
        boxes[str(own.image_id)].append(
            Box(x, y, x + width, y + height, own.category_id, own.iscrowd)
        )
    ids = {str(image.id) for image in document.images}
    if len(ids) < len(document.images):
        raise InputError(f"{path} gives two photos the same id.", "Give each its own.")
    if unknown := boxes.keys() - ids:
        raise missing_photo(path, f"the photo with the id {min(unknown)}")
    # pycocotools breaks ties between scores in this order.
    images = sorted(document.images, key=lambda own: (isinstance(own.id, str), own.id))
    files = _photos(path, [image.file_name for image in images])
    photos = (
        Annotated(
            file,
            boxes[str(own.id)],
            path,
            (own.width, own.height) if own.width and own.height else None,
        )
        for own, file in zip(images, files, strict=True)
    )
    named = {own.id: own.name for own in document.categories}
    classes = named or {own.category_id: "" for own in document.annotations}
    return examples_with_boxes(path, photos, sorted(classes.items()))


def _photos(path: Path, names: list[str]) -> list[Path]:
    """Find the folder of the photos, which the format does not name."""
    here, split = path.absolute().parent, path.stem.rpartition("_")[2]
    roots = here, here.parent
    usual = (root / own for root in roots for own in (split, f"images/{split}", "", "images"))
    folders = [*usual, *(own for root in roots for own in sorted(root.glob("*/")))]
    # Labelling tools write paths of the machine that they ran on.
    as_given = [name.replace("\\", "/") for name in names]
    for relative in as_given, [PureWindowsPath(name).name for name in names]:
        some = relative[:: len(relative) // 20 + 1]
        counts = {own: sum(os.path.isfile(own / name) for name in some) for own in folders}  # noqa: PTH113  (it never raises)
        if counts[best := max(counts, key=counts.__getitem__)] or not names:
            return [best / name for name in relative]
    raise InputError(
        f"The photos of {path}, such as {names[0]}, are not found.",
        "Put them beside it, or in a folder that is beside it or beside its own.",
    )
