"""Reading re-identification data in Market-1501's layout: queries, and a gallery to search."""

import re
from pathlib import Path

from toolkit.data.columns import Columns
from toolkit.data.examples import Examples
from toolkit.data.images.listing import read_images
from toolkit.errors import InputError

# The id of a detection that is too poor to score. Id 0 is a distractor, and counts as wrong.
JUNK = -1

_QUERIES, _GALLERY = "query", "bounding_box_test"
_NAME = re.compile(r"(-1|\d{1,9})_c(\d{1,9})")
_LAYOUT = (
    f"Give a folder that holds {_QUERIES}/ and {_GALLERY}/, with images named as in "
    "0002_c1s1_000451_03.jpg: the person, and then the camera."
)


def person_and_camera(image: str) -> tuple[int, int]:
    found = _NAME.match(Path(image).name)
    if found is None:
        raise InputError(f"The name of {image} has no person and camera.", _LAYOUT)
    return int(found[1]), int(found[2])


def read_market1501(path: Path, columns: Columns) -> Examples:
    """Read the queries and the gallery. Other images are read unlabelled, for calibration."""
    root = next(
        (p for p in (path, path / "Market-1501-v15.09.15") if (p / _QUERIES).is_dir()), None
    )
    if root is None or not (root / _GALLERY).is_dir():
        why = (f"{path} has no {_QUERIES} and {_GALLERY} folders.", _LAYOUT)
        return Examples(path, read_images(path, columns).inputs, why_unlabelled=why)
    gallery = [p for p in read_images(root / _GALLERY).inputs if person_and_camera(p)[0] != JUNK]
    cameras: dict[int, set[int]] = {}
    for person, camera in map(person_and_camera, gallery):
        cameras.setdefault(person, set()).add(camera)
    # The protocol leaves out a query whose person no other camera has seen.
    queries = {
        image: person
        for image in read_images(root / _QUERIES).inputs
        for person, camera in [person_and_camera(image)]
        if person > 0 and cameras.get(person, set()) - {camera}
    }
    if not queries:
        raise InputError(f"No query of {path} is in its gallery from another camera.", _LAYOUT)
    labels = tuple(map(str, queries.values()))
    return Examples(path, tuple(queries), labels=labels, gallery=tuple(gallery))
