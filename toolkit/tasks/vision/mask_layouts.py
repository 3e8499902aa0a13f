"""Finding the masks among a segmenter's outputs, and decoding them at a photo's size."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from PIL import Image

from toolkit.backends.checks.parity import Case
from toolkit.bundle import BundleInfo
from toolkit.errors import InputError
from toolkit.processors.image_transforms import Placement, interpolated
from toolkit.tasks.vision.boxes import Array
from toolkit.tasks.vision.drawing import PALETTE

# A mask has a byte for each pixel, and 255 usually marks pixels to ignore.
MAX_CLASSES = 255
BACKGROUND = "background"


@dataclass(frozen=True)
class MaskLayout:
    output: str
    # The axis of one sample that holds the classes' scores, or None if it holds their indices.
    axis: int | None
    # The index, among all the model's classes, of each class of this output.
    classes: tuple[int, ...]
    # For a single channel: the value above which a pixel is in the second class.
    level: float = 0.0

    def decode(self, output: Array, where: Placement, size: tuple[int, int]) -> Array:
        """Return a class for each pixel of the photo. Scores are resized before one is chosen."""
        if self.axis is None:
            plane = np.squeeze(output[0]).clip(0, len(self.classes) - 1)
            best = resampled(plane.astype(np.uint8), where, size)
        else:
            planes = np.moveaxis(output[0] if output.ndim == 4 else output[:1], self.axis, 0)
            best = _best_classes(planes.astype(np.float32, copy=False), self.level, where, size)
        is_plain = self.classes == tuple(range(len(self.classes)))
        return best if is_plain else np.array(self.classes, np.uint8)[best]


def _best_classes(planes: Array, level: float, where: Placement, size: tuple[int, int]) -> Array:
    if len(planes) <= 2:
        margin = planes[1] - planes[0] if len(planes) == 2 else planes[0] - np.float32(level)
        return (resampled(margin, where, size) > 0).view(np.uint8)
    # Between pixels, only a class that is first or second somewhere has a fair chance to win.
    likely = np.unique(np.argpartition(-planes, 1, axis=0)[:2]).tolist()
    best, highest = (
        np.full(size[::-1], likely[0], np.uint8),
        resampled(planes[likely[0]], where, size),
    )
    for index in likely[1:]:
        scores = resampled(planes[index], where, size)
        best[scores > highest] = index
        highest = np.maximum(highest, scores)
    return best


def resampled(plane: Array, where: Placement, size: tuple[int, int]) -> Array:
    """Map a plane that covers the input onto the photo. Any part that was cropped away gets 0."""
    scale = np.array(plane.shape[::-1]) / where.size
    left, top, right, bottom = (np.array(where.corners) * np.tile(scale, 2)).tolist()
    is_inside = min(left, top) >= 0 and right <= plane.shape[1] and bottom <= plane.shape[0]
    image, extent = Image.fromarray(plane), (left, top, right, bottom)
    resample = Image.Resampling.BILINEAR if plane.dtype.kind == "f" else Image.Resampling.NEAREST
    # `resize` is faster, but would smooth a plane that it shrinks.
    if is_inside and right - left <= size[0] and bottom - top <= size[1]:
        return np.asarray(image.resize(size, resample, extent))
    if plane.dtype.kind == "f" and extent == (0, 0, *image.size):
        rows = plane if size[1] == len(plane) else interpolated(plane, 0, size[1], (0, size[1]))
        return interpolated(rows, 1, size[0], (0, size[0]))
    return np.asarray(image.transform(size, Image.Transform.EXTENT, extent, resample))


def find_masks(
    info: BundleInfo, case: Case, labels: Sequence[str] | None, channels_first: bool
) -> tuple[list[MaskLayout], tuple[str, ...]]:
    """Return the outputs that are masks, and the names of all their classes together."""
    shape = case.inputs[info.main_input.name].shape
    height, width = shape[2:] if channels_first else shape[1:3]
    masks = [
        _layout(info, name, value, width / height, channels_first, len(labels or ()))
        for name, value in case.outputs.items()
        if info.output_name in (None, name)
        and sum(side > 1 for side in value.shape[1:]) > 1
        and value.ndim < 5
    ]
    if not masks:
        raise InputError(
            f"None of the outputs of {info.name} is a mask: {', '.join(map(str, info.outputs))}.",
            "Check --task, or decode them with a --processor of your own.",
        )
    masks, names = _numbered(masks) if masks[1:] else (masks, tuple(map(str, masks[0].classes)))
    if labels and len(labels) == len(names) - 1 and len(masks) == len(labels):
        labels = BACKGROUND, *labels
    if (labels and len(labels) != len(names)) or len(names) > MAX_CLASSES:
        raise InputError(
            f"The masks of {info.name} have {len(names):,} classes"
            + (f", and there are {len(labels):,} labels." if labels else "."),
            f"Give --labels one name for each class, of at most {MAX_CLASSES}. If only one output "
            "is a mask, name it with --output-name.",
        )
    return masks, tuple(labels or names)


def _layout(
    info: BundleInfo, name: str, value: Array, aspect: float, channels_first: bool, labels: int
) -> MaskLayout:
    if value.dtype.kind != "f":
        return MaskLayout(
            name, None, tuple(range(2 if value.dtype == bool else max(labels or MAX_CLASSES, 2)))
        )
    axis, channels = 0, 1
    if value.ndim == 4:
        first, last = (abs(np.log(value.shape[at + 1] / value.shape[at] / aspect)) for at in (2, 1))
        axis = 0 if (channels_first if abs(first - last) < 0.1 else first < last) else 2
        channels = value.shape[1 + axis]
    is_chance = info.activations.get(name) == "none" or 0 <= value.min() <= value.max() <= 1
    return MaskLayout(name, axis, tuple(range(max(channels, 2))), 0.5 if is_chance else 0.0)


def _numbered(masks: list[MaskLayout]) -> tuple[list[MaskLayout], tuple[str, ...]]:
    """Number the classes of several masks in one list. They share the first, the background."""
    numbers, names, found = count(1), [BACKGROUND], []
    for own in masks:
        others = own.classes[1:]
        names += [f"{own.output}:{at}" for at in others] if others[1:] else [own.output]
        found.append(replace(own, classes=(0, *(next(numbers) for _ in others))))
    return found, tuple(names)


def as_png(mask: Array) -> bytes:
    """Encode a mask as a palette PNG, which both shows its classes and holds their indices."""
    image, stream = Image.fromarray(mask), io.BytesIO()
    image.putpalette(PALETTE.tobytes())
    image.save(stream, "PNG", compress_level=3)
    return stream.getvalue()


def packed(mask: Array) -> str:
    return base64.b64encode(as_png(mask)).decode()


def unpacked(text: str) -> Array:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))
