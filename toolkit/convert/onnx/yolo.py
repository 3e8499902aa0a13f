"""What a YOLO file says of itself in its metadata, and the letterbox that it was trained with."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from toolkit import progress
from toolkit.bundle import BundleInfo, ImageSettings, write_labels
from toolkit.convert.describe import Description
from toolkit.errors import InputError
from toolkit.processors.image_transforms import MAX_SIDE

_TASK = "object-detection"
_FILL, _USUAL_SIDE, _USUAL_STRIDE = (114, 114, 114), 640, 32
_MAX_CHARACTERS = 1 << 20


def with_yolo_settings(
    model: ir.Model, folder: Path, info: BundleInfo, given: Description
) -> BundleInfo:
    """Fill in what the user has not said of a YOLO detector. Any other model stays as it is."""
    metadata = model.metadata_props
    is_stated = {"names", "stride"} <= metadata.keys() and metadata.get(
        "task", "detect"
    ) == "detect"
    if is_stated and not (given.task or given.has_array_inputs):
        info = info.model_copy(update={"task": _TASK})
    if info.task != _TASK or info.processor:
        return info
    if is_stated and not given.labels:
        write_labels(folder, _names(info, metadata))
    if is_stated and not info.box_format and _is_end_to_end(metadata):
        info = info.model_copy(update={"box_format": "end-to-end"})
    is_like_yolo = len(model.graph.outputs) == 1 and info.box_format not in (
        "ssd",
        "detr",
        "rt-detr",
    )
    if info.image or not (is_stated or is_like_yolo):
        return info
    image = _letterbox(info, metadata)
    if not is_stated:
        progress.warn(
            f"{info.name} does not say how to prepare photos, so they are letterboxed as for YOLO. "
            "--preprocess overrules that."
        )
    return info.model_copy(update={"image": image})


def _literal(metadata: Mapping[str, str], key: str) -> Any:
    """Read a value, which is written as in Python. One that is missing or damaged gives None."""
    try:
        return ast.literal_eval(metadata.get(key, "")[:_MAX_CHARACTERS].strip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _names(info: BundleInfo, metadata: Mapping[str, str]) -> tuple[str, ...]:
    names = _literal(metadata, "names")
    if isinstance(names, dict):
        by_text = {str(index): name for index, name in names.items()}
        names = [by_text.get(str(index)) for index in range(len(names))]
    if not (names and isinstance(names, list | tuple)) or None in names:
        raise InputError(
            f"The class names in the metadata of {info.name} cannot be read.", "Give --labels."
        )
    return tuple(map(str, names))


def _is_end_to_end(metadata: Mapping[str, str]) -> bool:
    arguments = _literal(metadata, "args")
    has_nms = isinstance(arguments, dict) and arguments.get("nms")
    return bool(has_nms or _literal(metadata, "end2end") is True)


def _letterbox(info: BundleInfo, metadata: Mapping[str, str]) -> ImageSettings:
    spec, stated, stride = (
        info.main_input,
        _literal(metadata, "imgsz"),
        _literal(metadata, "stride"),
    )
    stated = stated if isinstance(stated, list | tuple) else [stated] * 2
    axes = (1, 2) if spec.size(3) == 3 else (2, 3)
    sides = [spec.size(axis) or own or _USUAL_SIDE for axis, own in zip(axes, stated, strict=False)]
    numbers = [*sides, stride := stride or _USUAL_STRIDE]
    if len(sides) != 2 or not all(isinstance(own, int) and 0 < own <= MAX_SIDE for own in numbers):
        raise InputError(
            f"The size or the stride in the metadata of {info.name} cannot be read.",
            "Give --preprocess size=640,resize=letterbox,fill=114,scale=1/255, with its own size.",
        )
    is_free = not any(map(spec.fixed, axes))
    height, width = (side + -side % stride if is_free else side for side in sides)
    return ImageSettings(
        resize=(height, width),
        resample="tensorflow",
        letterbox=_FILL,
        stride=stride if is_free else None,
        scale=1 if spec.dtype == "uint8" else 1 / 255,
        mean=(0, 0, 0),
        std=(1, 1, 1),
    )
