"""The models of `vision.py`, and the halves of their data."""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import toolkit
from toolkit.bundle import Bundle
from toolkit.data import Columns
from toolkit.errors import flag_for

_PROCESSOR = f"{Path(__file__).parents[2] / 'examples/fastestdet.py'}:FastestDet"
_HALVES = "tuning", "scoring"


@dataclass(frozen=True)
class VisionCase:
    name: str
    model: str | Path
    tuning: Path
    scoring: Path
    calibration: Path
    at_least: float
    described: Mapping[str, str] = field(default_factory=dict)
    label_map: Mapping[str, str] | None = None
    # Whether a call is a list of files, against a plain script. Otherwise it is one photo.
    is_from_files: bool = False
    # The photos that a round times, and those that a peer calibrates on.
    round_photos: int = 5
    peer_photos: int = 48
    columns = Columns()

    @property
    def flags(self) -> list[str]:
        joined = ",".join(map("=".join, (self.label_map or {}).items()))
        options = {**self.described, "label_map": joined}
        return [f"{flag_for(name)}={value}" for name, value in options.items() if value]

    @cached_property
    def source(self) -> Bundle:
        return toolkit.get(self.model, variant="float", **self.described).bundle


def cases_in(shared: Path, work: Path) -> dict[str, VisionCase]:
    data, models = shared / "data", shared / "models"
    folders = [work / half for half in _HALVES]
    if not (folders[1] / "done").exists():
        _write_halves(data, folders)
        (folders[1] / "done").touch()

    def parts(name: str) -> list[Path]:
        return [*(folder / name for folder in folders), data / name.partition("/")[0] / "calib"]

    road = {"task": "image-segmentation", "preprocess": "size=360x640,scale=1/255"}
    recipe = "size=240x320,scale=1,mean=127,std=128,filter=bilinear-no-antialias"
    faces = {"task": "object-detection", "preprocess": recipe}
    own = {"processor": _PROCESSOR, "labels": "coco"}
    cases = (
        VisionCase(
            "detr-resnet50", "detr-resnet50", *parts("coco"), 1.5, round_photos=2, peer_photos=20
        ),
        VisionCase("dinov2-small", "dinov2-small", *parts("imagenet"), 1.4, round_photos=20),
        VisionCase(
            "twinlitenet", models / "twinlitenet.onnx", *parts("camvid"), 1.2, road, {"road": "da"}
        ),
        VisionCase(
            "fastestdet", models / "fastestdet.onnx", *parts("coco"), 1.5, own, is_from_files=True
        ),
        VisionCase(
            "ultraface",
            models / "ultraface.onnx",
            *parts("coco/val"),
            1.5,
            faces,
            is_from_files=True,
        ),
    )
    return {case.name: case for case in cases}


def _write_halves(data: Path, folders: list[Path]) -> None:
    """Halve COCO by photo, ImageNet by class, and CamVid's video in the middle."""
    document = json.loads((data / "coco/instances_val.json").read_text())
    frames, classes = sorted(data.glob("camvid/val/*")), sorted(data.glob("imagenet/val/*"))
    middle = len(frames) // 2
    for at, folder in enumerate(folders):
        images = document["images"][at::2]
        _copy((data / "coco/val" / own["file_name"] for own in images), folder / "coco/val")
        ids = {own["id"] for own in images}
        annotations = [own for own in document["annotations"] if own["image_id"] in ids]
        half = document | {"images": images, "annotations": annotations}
        (folder / "coco/instances_val.json").write_text(json.dumps(half))
        for own in classes[at::2]:
            _copy(own.iterdir(), folder / "imagenet" / own.name)
        _copy(some := frames[middle:] if at else frames[:middle], folder / "camvid/val")
        masks = (data / f"camvid/val_masks/{own.stem}.png" for own in some)
        _copy(masks, folder / "camvid/val_masks")
        _copy([data / "camvid/classes.txt"], folder / "camvid")


def _copy(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
