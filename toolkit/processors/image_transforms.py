"""Resizing, cropping and scaling an image, by a preset or by Hugging Face's settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from toolkit.bundle import ImageSettings
from toolkit.errors import InputError, first_words

_IMAGENET = ImageSettings(
    resize=256,
    crop=(224, 224),
    resample="bilinear",
    scale=1 / 255,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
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


def settings_from_config(config: Mapping[str, Any], origin: object) -> ImageSettings:
    """Read the settings in a `preprocessor_config.json`."""
    try:
        size = config["size"]
        short_side = size if isinstance(size, int) else size.get("shortest_edge")
        resize: int | tuple[int, int]
        if config.get("crop_pct") and short_side < 384:
            resize, crop = int(short_side / config["crop_pct"]), _pair(short_side)
        elif config.get("do_center_crop"):
            resize, crop = short_side or _pair(size), _pair(config["crop_size"])
        else:
            resize, crop = _pair(short_side or size), None
        normalize = config.get("do_normalize", True)
        return ImageSettings(
            resize=resize,
            crop=crop,
            resample=Image.Resampling(config["resample"]).name.lower(),  # type: ignore[arg-type]
            scale=config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
            mean=config["image_mean"] if normalize else (0, 0, 0),
            std=config["image_std"] if normalize else (1, 1, 1),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_words(error)
        raise InputError(
            f"The image preprocessing in {origin} is not understood: {cause}.",
            "It needs size, resample, image_mean and image_std.",
        ) from None


def _pair(size: int | Mapping[str, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])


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
    if settings.resample == "tensorflow":
        pixels = np.asarray(image)
        for axis, (side, kept) in enumerate(zip((height, width), settings.size, strict=True)):
            pixels = _interpolated(pixels, axis, side, kept)
    else:
        image = image.resize((width, height), Image.Resampling[settings.resample.upper()])
        pixels = np.asarray(_centre(image, *settings.size), dtype=np.float32)
    pixels *= np.float32(settings.scale)
    pixels -= np.array(settings.mean, np.float32)
    pixels /= np.array(settings.std, np.float32)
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
