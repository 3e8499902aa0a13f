"""Reading boxes in Pascal VOC's layout, which has an XML file for each photo."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from toolkit import progress
from toolkit.data.examples import Examples
from toolkit.data.images.annotations import Annotated, Box, examples_with_boxes, missing_photo
from toolkit.data.images.listing import photos_in
from toolkit.data.text_files import numbered_lines, read_text
from toolkit.data.unused_names import listed
from toolkit.errors import InputError, first_words, plural

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(folder: Path, splits: Sequence[str]) -> Examples | None:
    """Read the XML files in a folder or in its Annotations/, or return None if there are none."""
    inner = (own for own in sorted(folder.glob("*/")) if own.name.lower() == "annotations")
    found = (sorted(own.glob("[!.]*.[xX][mM][lL]")) for own in (*inner, folder))
    if not (files := next(filter(None, found), None)):
        return None
    root = folder.absolute()
    root = root.parent if root.name.lower() == "annotations" else root
    apart = (root / name for name in ("JPEGImages", "images"))
    photos = {own.stem: own for own in photos_in(next(filter(Path.is_dir, apart), root))}
    if listing := split_list(root / "ImageSets" / "Main", splits):
        files = [files[0].with_name(f"{stem}.xml") for stem in listing]
    ids = dict[str, int]()
    annotated = [_read(file, photos, ids) for file in files]
    bare = sorted(own.name for own in {*photos.values()} - {own.photo for own in annotated})
    if bare and not listing:
        progress.warn(f"Skipping {plural(len(bare), 'photo')} with no XML file: {listed(bare)}.")
    # The format gives its classes no ids. Models for it number them in alphabetical order.
    order = {ids[name]: at for at, name in enumerate(sorted(ids))}
    renumbered = (
        Annotated(
            own.photo,
            [b._replace(category=order[b.category]) for b in own.boxes],
            own.file,
            own.size,
        )
        for own in annotated
    )
    return examples_with_boxes(folder, renumbered, [*enumerate(sorted(ids))])


def split_list(folder: Path, splits: Sequence[str]) -> list[str] | None:
    """Return the photos' names in the first of `splits` that has a list in `folder`."""
    if not (file := next(filter(Path.is_file, (folder / f"{own}.txt" for own in splits)), None)):
        if len(splits) == 1:
            raise InputError(f"There is no list {folder / splits[0]}.txt.", "Check --split.")
        return None
    progress.note(f"Reading the split {file}.")
    return [line for _, line in numbered_lines(read_text(file).split("\n"))]


def _read(file: Path, photos: dict[str, Path], ids: dict[str, int]) -> Annotated:
    try:
        text = read_text(file).strip()
        if "<!ENTITY" in text:
            raise ValueError("it defines entities")
        if (root := ElementTree.fromstring(text)).tag != "annotation":
            raise ValueError(f"it holds <{root.tag[:40]}>, not <annotation>")
        boxes = [_box(own, ids) for own in root.findall("object")]
        width, height = (int(float(root.findtext(f"size/{n}") or 0)) for n in ("width", "height"))
    except (ElementTree.ParseError, ValueError, OverflowError) as error:
        raise InputError(
            f"{file} is not in Pascal VOC's format: {first_words(error)}.", "Correct or remove it."
        ) from None
    named = PureWindowsPath((root.findtext("filename") or file.stem).strip())
    if not (photo := photos.get(file.stem) or photos.get(named.stem)):
        raise missing_photo(file, named.name)
    return Annotated(photo, boxes, file, (width, height) if width and height else None)


def _box(element: ElementTree.Element, ids: dict[str, int]) -> Box:
    texts = {
        key: (element.findtext(key) or "").strip()
        for key in ("name", *(f"bndbox/{c}" for c in _CORNERS))
    }
    if lacking := [key for key, text in texts.items() if not text]:
        raise ValueError(f"an object has no {lacking[0]}")
    name, *corners = texts.values()
    xmin, ymin, xmax, ymax = map(float, corners)
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Box(xmin, ymin, xmax, ymax, ids.setdefault(name, len(ids)), is_difficult=is_difficult)
