"""Reading boxes in YOLO's layout: a text file for each photo, and data.yaml."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.data.byte_streams import import_reader
from toolkit.data.examples import Examples
from toolkit.data.images.annotations import (
    CLASS_FILES,
    Annotated,
    Box,
    class_names_in,
    examples_with_boxes,
    missing_photo,
)
from toolkit.data.images.decoding import upright_size
from toolkit.data.images.listing import photos_in
from toolkit.data.text_files import NoRows, excerpt, numbered_lines, read_text
from toolkit.errors import InputError, first_words, suggest

SUFFIXES = (".yaml", ".yml")
_SPLITS = ("train", "val", "test")
_MAX_BYTES = 1 << 20


def read_yolo(path: Path, splits: Sequence[str]) -> Examples:
    """Read the first of `splits` that data.yaml lists and that is on disk."""
    document = _document(path)
    if not (listed := [name for name in splits if document.get(name)]):
        known = [name for name in _SPLITS if document.get(name)]
        raise InputError(
            f"{path} has no split named {splits[0]!r}.", suggest(splits[0], known or _SPLITS)
        )
    for split in listed:
        entries = document[split] if isinstance(document[split], list) else [document[split]]
        places = [_place(path, str(document.get("path") or ""), str(own)) for own in entries]
        if all(places):
            progress.note(f"Reading the split {split} of {path}.")
            return _examples(path, list(filter(None, places)), _names(path, document.get("names")))
    raise InputError(
        f"The photos of {path} are not found at {excerpt(str(document[listed[0]]))}.",
        f"Correct its `path` or `{listed[0]}`.",
    )


def read_yolo_folder(folder: Path) -> Examples | None:
    """Read photos that have text files, beside them or under labels/, with no data.yaml."""
    photos = photos_in(folder)
    if not (found := next(filter(Path.is_file, map(_label_file, photos)), None)):
        return None
    names = class_names_in([folder, *found.parents[:3]])
    return _examples(folder, [folder], dict(enumerate(names)) if names else None)


def _document(path: Path) -> dict[str, Any]:
    yaml, text = import_reader("yaml", "A data.yaml"), read_text(path)
    try:
        if len(text) > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES:,} characters")
        # Every value stays a text, so that a class named `no` does not become False.
        if isinstance(document := yaml.load(text, yaml.BaseLoader), dict):
            return document
        raise ValueError("it has no keys")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {first_words(error)}.", "Correct it.") from None


def _names(path: Path, names: Any) -> dict[int, str] | None:
    if not names:
        return None
    pairs = [*names.items()] if isinstance(names, dict) else [*enumerate(names)]
    if isinstance(names, str) or not all(
        str(k).isdecimal() and isinstance(v, str) for k, v in pairs
    ):
        raise InputError(f"The `names` of {path} are not understood.", "Give a list of names.")
    return {int(number): name for number, name in pairs}


def _place(path: Path, root: str, entry: str) -> Path | None:
    """Find a split. `path` often names another machine's folder, and Roboflow adds a `../`."""
    here, entry = path.absolute().parent, entry.replace("\\", "/")
    roots = here / root, here, here.parent / root
    tries = (base / own for base in roots for own in (entry, entry.removeprefix("../")))
    return next((own for own in tries if own.exists()), None)


def _label_file(photo: Path) -> Path:
    beside, parts = photo.with_suffix(".txt"), list(photo.absolute().with_suffix(".txt").parts)
    if "images" not in parts[:-1] or beside.is_file():
        return beside
    parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _photos_at(place: Path) -> list[Path]:
    if not place.is_dir():
        photos = [place.parent / line for _, line in numbered_lines(read_text(place).split("\n"))]
        if lost := next((own for own in photos if not own.is_file()), None):
            raise missing_photo(place, lost)
        return photos
    files = set(map(_label_file, photos := photos_in(place)))
    # Only a folder of labels alone shows that a photo is lost. Others hold notes and lists too.
    for folder in sorted({own.parent for own in files} - {own.parent for own in photos}):
        for file in sorted(folder.glob("[!.]*.txt")):
            if file not in files and file.name not in CLASS_FILES:
                raise missing_photo(file, f"a photo named {file.stem} in {place}")
    return photos


def _examples(source: Path, places: Sequence[Path], names: dict[int, str] | None) -> Examples:
    pairs = [(photo, _label_file(photo)) for place in places for photo in _photos_at(place)]
    if not any(file.is_file() for _, file in pairs):
        raise InputError(
            f"None of the photos of {source} has a file of labels.",
            "Put NAME.txt under labels/ for each photo under images/.",
        )
    photos = [Annotated(photo, [*_boxes(file, photo)], file) for photo, file in pairs]
    names = names or {box.category: "" for own in photos for box in own.boxes}
    return examples_with_boxes(source, photos, sorted(names.items()))


def _boxes(file: Path, photo: Path) -> Iterator[Box]:
    """Read a photo's boxes. A missing or empty file means that it has no objects."""
    try:
        lines = read_text(file).split("\n") if file.is_file() else []
    except NoRows:
        return
    width, height = upright_size(photo)
    for number, line in numbered_lines(lines):
        try:
            category, *values = map(float, line.split())
            if len(values) == 4:
                xs, ys = (
                    (at - size / 2, at + size / 2) for at, size in (values[::2], values[1::2])
                )
                corners = xs[0], ys[0], xs[1], ys[1]
            elif len(values) >= 6 and len(values) % 2 == 0:
                corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
            else:
                raise ValueError
            if not category.is_integer() or max(values) > 2:
                raise ValueError
        except ValueError:
            raise InputError(
                f"{file}, line {number}, is not a box: {excerpt(line)}.",
                "Give a class's index, and then the centre, width and height as shares of the "
                "photo, or a polygon.",
            ) from None
        left, top, right, bottom = corners
        yield Box(left * width, top * height, right * width, bottom * height, int(category))
