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
NAMED_RECIPES = {
    "imagenet": _IMAGENET,
    "imagenet-bicubic": _IMAGENET.model_copy(update={"resample": "bicubic"}),
}

# Resizing a long thin strip by its short side would take gigabytes, nearly all cropped away.
_MAX_ASPECT = 32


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
    if isinstance(recipe.resize, int):
        short = min(image.size)
        if max(image.size) > short * _MAX_ASPECT:
            image = _centre(image, *(min(side, short * _MAX_ASPECT) for side in image.size[::-1]))
        width, height = (int(recipe.resize * side / short) for side in image.size)
    else:
        height, width = recipe.resize
    image = image.resize((width, height), Image.Resampling[recipe.resample.upper()])
    pixels = np.asarray(_centre(image, *recipe.size), dtype=np.float32)
    pixels *= np.float32(recipe.scale)
    pixels -= np.array(recipe.mean, np.float32)
    pixels /= np.array(recipe.std, np.float32)
    return pixels


def _centre(image: Image.Image, height: int, width: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
