"""Resizing, cropping and scaling an image, and the presets for that."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError

from toolkit.bundle import ImageSettings
from toolkit.errors import first_words

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_SIDE = 8192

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
    if max(np.max(settings.resize), *settings.size) > MAX_SIDE:
        raise ValueError(f"a side is over the limit of {MAX_SIDE:,} pixels")
    return settings


def first_problem(error: Exception) -> str:
    """Return an error's cause on one line, with the key that it is about if it has one."""
    if not isinstance(error, ValidationError):
        return first_words(error)
    problem = error.errors()[0]
    return f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"


def transform(settings: ImageSettings, image: Image.Image) -> NDArray[np.float32]:
    """Turn an RGB image into an array of height x width x 3."""
    if settings.central_fraction < 1:
        left, top = (int((side - side * settings.central_fraction) / 2) for side in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
    if isinstance(settings.resize, int):
        short = min(image.size)
        if max(image.size) > short * _MAX_ASPECT:
            image = _centre(image, *(min(side, short * _MAX_ASPECT) for side in image.size[::-1]))
        width, height = (int(settings.resize * side / short) for side in image.size)
    else:
        height, width = settings.resize
    if settings.letterbox:
        pixels = _letterboxed(settings, image)
    else:
        pixels = _resized(image, settings.resample, (height, width), settings.size)
    if settings.channel_order == "bgr":
        pixels = pixels[..., ::-1].copy()
    pixels *= np.float32(settings.scale)
    pixels -= np.array(settings.mean, np.float32)
    pixels /= np.array(settings.std, np.float32)
    return pixels


def _resized(
    image: Image.Image, resample: str, size: tuple[int, int], kept: tuple[int, int]
) -> NDArray[np.float32]:
    """Resize an image to a height and a width, and return the `kept` part at its centre."""
    if resample != "tensorflow":
        image = image.resize(size[::-1], Image.Resampling[resample.upper()])
        return np.asarray(_centre(image, *kept), dtype=np.float32)
    rows = _interpolated(np.asarray(image), 0, size[0], kept[0])
    return _interpolated(rows, 1, size[1], kept[1])


def _letterboxed(settings: ImageSettings, image: Image.Image) -> NDArray[np.float32]:
    """Fit the whole image into the middle of the size, and fill the rest with one colour."""
    height, width = settings.size
    ratio = min(height / image.height, width / image.width)
    inner = max(round(image.height * ratio), 1), max(round(image.width * ratio), 1)
    top, left = (height - inner[0]) // 2, (width - inner[1]) // 2
    pixels = np.full((height, width, 3), settings.letterbox, np.float32)
    fitted = _resized(image, settings.resample, inner, inner)
    pixels[top : top + inner[0], left : left + inner[1]] = fitted
    return pixels


def _interpolated(pixels: NDArray[Any], axis: int, side: int, kept: int) -> NDArray[np.float32]:
    """Resize an axis to `side` by linear interpolation, and return its middle `kept` pixels."""
    old = pixels.shape[axis]
    positions = ((np.arange(kept) + (side - kept) // 2 + 0.5) * old / side - 0.5).clip(0, old - 1)
    low, high = (
        pixels.take(f(positions).astype(int), axis).astype(np.float32) for f in (np.floor, np.ceil)
    )
    shares = (positions % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return np.asarray(low + (high - low) * shares, np.float32)


def _centre(image: Image.Image, height: int, width: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
