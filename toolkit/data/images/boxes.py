"""Telling which layout a set of photos with boxes is in."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.data.examples import Examples
from toolkit.data.images import yolo
from toolkit.data.images.coco import is_coco, read_coco
from toolkit.data.images.voc import read_voc
from toolkit.data.unused_names import listed
from toolkit.errors import InputError

LAYOUTS = "a COCO JSON file, YOLO's data.yaml, or a folder in Pascal VOC's layout"


def read_boxes(path: Path, splits: Sequence[str]) -> Examples | None:
    """Read photos with their boxes, or return None if `path` has no annotations.

    `splits` are in order of preference. If there is only one, the user has asked for it.
    """
    if path.is_dir():
        files = sorted([*path.glob("[!.]*.*"), *path.glob("annotations/[!.]*.*")])
        described = [own for own in files if own.suffix.lower() in yolo.SUFFIXES]
        described = [own for own in described if own.stem in ("data", "dataset")] or described
        if not (found := described or list(filter(is_coco, files))):
            return read_voc(path, splits) or yolo.read_yolo_folder(path)
        path = _chosen(path, found, () if described else splits)
    if path.suffix.lower() in yolo.SUFFIXES:
        return yolo.read_yolo(path, splits)
    return read_coco(path) if is_coco(path) else None


def _chosen(folder: Path, files: list[Path], splits: Sequence[str]) -> Path:
    files = [own for own in files if own.name.startswith("instances")] or files
    of_splits = ([own for own in files if split in own.stem] for split in splits)
    fitting = next(filter(None, of_splits), [] if len(splits) == 1 else files)
    if len(fitting) != 1:
        raise InputError(
            f"It is not clear which annotations of {folder} are meant: it has "
            f"{listed(own.name for own in files)}.",
            "Give --data one of those files.",
        )
    return fitting[0]
