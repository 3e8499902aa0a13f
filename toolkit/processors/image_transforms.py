"""Resizing, cropping and scaling an image, and the presets for that."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError

from toolkit.bundle import ImageSettings
from toolkit.errors import first_words

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_SIDE = 8192

_Pair = tuple[int, int]

_IMAGENET = ImageSettings(
    resize=256,
    crop=(224, 224),
    resample="bilinear",
    scale=1 / 255,
    mean=IMAGENET_MEAN,
    std=IMAGENET_STD,
)
_FIXED_PRESETS = {
    "imagenet": _IMAGENET,
    "imagenet-bicubic": _IMAGENET.model_copy(update={"resample": "bicubic"}),
}
# The last three are those of AMD's TensorFlow sample, and take their size from the model.
PRESET_NAMES = (*_FIXED_PRESETS, "crop", "cropwithmeansub", "bilinear")

# Resizing a long thin strip by its short side would take gigabytes, nearly all cropped away.
_MAX_ASPECT = 32


def preset(name: str, size: tuple[int, int]) -> ImageSettings:
    if name in _FIXED_PRESETS:
        return _FIXED_PRESETS[name]
    fields: dict[str, Any] = {"resize": max(256, *size), "crop": size, "scale": 1, "std": (1, 1, 1)}
    fields["mean"] = (123.68, 116.78, 103.94) if name == "cropwithmeansub" else (0, 0, 0)
    if name == "bilinear":
        fields = {"resize": size, "crop": None, "central_fraction": 0.875, "scale": 1 / 255}
        fields |= {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
    return ImageSettings(resample="tensorflow", **fields)


def within_limit(settings: ImageSettings) -> ImageSettings:
    if max(np.max(settings.resize), *settings.size, settings.longest or 0) > MAX_SIDE:
        raise ValueError(f"a side is over the limit of {MAX_SIDE:,} pixels")
    return settings


def first_problem(error: Exception) -> str:
    """Return an error's cause on one line, with the key that it is about if it has one."""
    if not isinstance(error, ValidationError):
        return first_words(error)
    problem = error.errors()[0]
    return f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"


@dataclass(frozen=True)
class Placement:
    """Where a whole image lies in a model's input. It reaches past the edges if it is cropped."""

    # The input's width and height, and the image's corners in the input's pixels.
    size: tuple[int, int]
    corners: tuple[float, float, float, float]


def transform(settings: ImageSettings, image: Image.Image) -> NDArray[np.float32]:
    """Turn an RGB image into an array of height x width x 3."""
    if settings.central_fraction < 1:
        left, top = _margins(settings, image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
    if isinstance(settings.resize, int) and not settings.longest:
        short = min(image.size)
        if max(image.size) > short * _MAX_ASPECT:
            width, height = (min(side, short * _MAX_ASPECT) for side in image.size)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
    resized, (width, height), (left, top) = _geometry(settings, image.size)
    if settings.letterbox:
        colour = np.array(settings.letterbox, np.float32)[:, None, None]
        planes = np.broadcast_to(colour, (3, height, width)).copy()
        inner = _resized(image, settings.resample, resized, (0, 0, *resized))
        planes[:, top : top + resized[1], left : left + resized[0]] = inner
    else:
        kept = -left, -top, width - left, height - top
        planes = _resized(image, settings.resample, resized, kept)
    # NumPy is several times as fast on whole planes as on pixels of three values.
    ordered = planes[:: -1 if settings.channel_order == "bgr" else 1]
    planes = np.ascontiguousarray(ordered, np.float32)
    if settings.scale != 1:
        planes *= np.float32(settings.scale)
    if any(settings.mean):
        planes -= np.array(settings.mean, np.float32)[:, None, None]
    if settings.std != (1, 1, 1):
        planes /= np.array(settings.std, np.float32)[:, None, None]
    return planes.transpose(1, 2, 0)


def placement(settings: ImageSettings, size: tuple[int, int]) -> Placement:
    """Return where `transform` puts an image of this width and height."""
    margins = np.array(_margins(settings, size))
    inner = np.array(size) - 2 * margins
    resized, input_size, corner = _geometry(settings, (int(inner[0]), int(inner[1])))
    start = corner - margins * resized / inner
    left, top, right, bottom = np.concatenate([start, start + np.array(size) * resized / inner])
    return Placement(input_size, (left, top, right, bottom))


def resized_size(settings: ImageSettings, size: tuple[int, int]) -> tuple[int, int]:
    """Return the width and height that an image is resized to, before any crop or fill."""
    if not isinstance(side := settings.resize, int):
        if not settings.letterbox:
            return side[::-1]
        ratio = min(side[0] / size[1], side[1] / size[0])
        return max(round(size[0] * ratio), 1), max(round(size[1] * ratio), 1)
    short, long, step = min(size), max(size), settings.stride or 1
    exact = float(side)
    if settings.longest and long / short * side > settings.longest:
        side = round(exact := settings.longest * short / long)
    other = long if settings.longest and side == short else int(exact * long / short)
    side, other = (max(own - own % step, step) for own in (side, other))
    return (side, other) if size[0] < size[1] else (other, side)


def _margins(settings: ImageSettings, size: tuple[int, int]) -> list[int]:
    return [int((side - side * settings.central_fraction) / 2) for side in size]


def _geometry(settings: ImageSettings, size: tuple[int, int]) -> tuple[_Pair, _Pair, _Pair]:
    """Return the resized image's size, the input's size, and the former's corner in the latter."""
    resized, whole = resized_size(settings, size), settings.size[::-1]
    if settings.longest:
        return resized, resized, (0, 0)
    spare = [total - own for total, own in zip(whole, resized, strict=True)]
    if settings.letterbox:
        wide, high = (own % settings.stride if settings.stride else own for own in spare)
        return resized, (resized[0] + wide, resized[1] + high), (wide // 2, high // 2)
    left, top = (round(-own / 2) if settings.rounds_crop else -own // 2 for own in spare)
    return resized, whole, (-left, -top)


def _resized(
    image: Image.Image, resample: str, size: _Pair, kept: tuple[int, int, int, int]
) -> NDArray[Any]:
    """Resize an image to a width and a height, and return the three planes of the part `kept`."""
    if resample != "tensorflow" and size != image.size:
        image = image.resize(size, Image.Resampling[resample.upper()])
    if size == image.size:
        return np.asarray(image if kept == (0, 0, *size) else image.crop(kept)).transpose(2, 0, 1)
    # One plane at a time, the arrays stay in the CPU's cache.
    planes = np.empty((3, kept[3] - kept[1], kept[2] - kept[0]), np.float32)
    for plane, band in zip(planes, image.split(), strict=True):
        rows = interpolated(np.asarray(band), 0, size[1], kept[1::2])
        plane[:] = interpolated(rows, 1, size[0], kept[::2])
    return planes


def interpolated(pixels: NDArray[Any], axis: int, side: int, kept: _Pair) -> NDArray[Any]:
    """Resize an axis to `side` by linear interpolation, and return the range `kept` of it."""
    *indices, weights = _neighbours(pixels.shape[axis], side, kept)
    low, high = (
        pixels.take(own, axis, mode="clip").astype(np.float32, copy=False) for own in indices
    )
    high -= low
    high *= weights.reshape(-1, *[1] * (pixels.ndim - 1 - axis))
    return np.asarray(np.add(low, high, out=low))


@lru_cache(256)
def _neighbours(old: int, new: int, kept: _Pair) -> tuple[NDArray[Any], ...]:
    """For each new position, return the old ones before and after it, and the latter's weight."""
    positions = ((np.arange(*kept) + 0.5) * old / new - 0.5).clip(0, old - 1)
    low, high = (rounded(positions).astype(int) for rounded in (np.floor, np.ceil))
    return low, high, (positions % 1).astype(np.float32)
