"""Image recipes: the named ones, reading Hugging Face's, and applying one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from toolkit.bundle import ImageRecipe
from toolkit.errors import InputError, first_words

_IMAGENET = ImageRecipe(
    resize=256,
    crop=(224, 224),
    resample="bilinear",
    scale=1 / 255,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)
_FIXED_RECIPES = {
    "imagenet": _IMAGENET,
    "imagenet-bicubic": _IMAGENET.model_copy(update={"resample": "bicubic"}),
}
# The last three are those of AMD's TensorFlow sample, and take their size from the model.
RECIPE_NAMES = (*_FIXED_RECIPES, "crop", "cropwithmeansub", "bilinear")

# Resizing a long thin strip by its short side would take gigabytes, nearly all cropped away.
_MAX_ASPECT = 32


def named_recipe(name: str, size: tuple[int, int]) -> ImageRecipe:
    if name in _FIXED_RECIPES:
        return _FIXED_RECIPES[name]
    fields: dict[str, Any] = {"resize": max(256, *size), "crop": size, "scale": 1, "std": (1, 1, 1)}
    fields["mean"] = (123.68, 116.78, 103.94) if name == "cropwithmeansub" else (0, 0, 0)
    if name == "bilinear":
        fields = {"resize": size, "crop": None, "central_fraction": 0.875, "scale": 1 / 255}
        fields |= {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
    return ImageRecipe(resample="tensorflow", **fields)


def recipe_from_config(config: Mapping[str, Any], origin: object) -> ImageRecipe:
    """The recipe in a `preprocessor_config.json`."""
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
        return ImageRecipe(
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


def apply_recipe(recipe: ImageRecipe, image: Image.Image) -> NDArray[np.float32]:
    """An RGB image as height x width x 3."""
    if recipe.central_fraction < 1:
        left, top = (int((side - side * recipe.central_fraction) / 2) for side in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
    if isinstance(recipe.resize, int):
        short = min(image.size)
        if max(image.size) > short * _MAX_ASPECT:
            image = _centre(image, *(min(side, short * _MAX_ASPECT) for side in image.size[::-1]))
        width, height = (int(recipe.resize * side / short) for side in image.size)
    else:
        height, width = recipe.resize
    if recipe.resample == "tensorflow":
        pixels = np.asarray(image)
        for axis, (side, kept) in enumerate(zip((height, width), recipe.size, strict=True)):
            pixels = _interpolated(pixels, axis, side, kept)
    else:
        image = image.resize((width, height), Image.Resampling[recipe.resample.upper()])
        pixels = np.asarray(_centre(image, *recipe.size), dtype=np.float32)
    pixels *= np.float32(recipe.scale)
    pixels -= np.array(recipe.mean, np.float32)
    pixels /= np.array(recipe.std, np.float32)
    return pixels


def _interpolated(pixels: NDArray[Any], axis: int, side: int, kept: int) -> NDArray[np.float32]:
    """The middle `kept` of an axis that is resized to `side`, each from its two nearest pixels."""
    old = pixels.shape[axis]
    places = ((np.arange(kept) + (side - kept) // 2 + 0.5) * old / side - 0.5).clip(0, old - 1)
    low, high = (
        pixels.take(f(places).astype(int), axis).astype(np.float32) for f in (np.floor, np.ceil)
    )
    shares = (places % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return np.asarray(low + (high - low) * shares, np.float32)


def _centre(image: Image.Image, height: int, width: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
