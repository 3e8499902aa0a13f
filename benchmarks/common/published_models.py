"""Four ONNX files as their authors published them: how to feed each, and what its outputs hold."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

Outputs = list[np.ndarray]


@dataclass(frozen=True)
class PublishedModel:
    input_name: str
    # The folder in DATA whose `calib` and `val` images suit this model.
    data_set: str
    size: tuple[int, int]
    to_array: Callable[[Image.Image], np.ndarray]
    # Splits the outputs into parts that have different meanings, which are scored separately.
    parts: Callable[[Outputs], dict[str, np.ndarray]]


def channels_first(image: Image.Image) -> np.ndarray:
    return np.asarray(image, np.float32).transpose(2, 0, 1)


PUBLISHED_MODELS = {
    "fastestdet": PublishedModel(
        "input.1",
        "coco",
        (352, 352),
        lambda image: channels_first(image)[::-1] / 255,
        lambda o: {"objectness": o[0][:, :1], "boxes": o[0][:, 1:5], "classes": o[0][:, 5:]},
    ),
    "ultraface": PublishedModel(
        "input",
        "coco",
        (320, 240),
        lambda image: (channels_first(image) - 127) / 128,
        lambda o: {"scores": o[0][..., 1], "boxes": o[1]},
    ),
    "twinlitenet": PublishedModel(
        "images",
        "camvid",
        (640, 360),
        lambda image: channels_first(image) / 255,
        lambda o: {"road": o[0], "lanes": o[1]},
    ),
    "super-resolution": PublishedModel(
        "input",
        "coco",
        (224, 224),
        lambda image: channels_first(image.convert("YCbCr"))[:1] / 255,
        lambda o: {"pixels": o[0]},
    ),
}


def image_arrays(model: PublishedModel, folder: Path, count: int | None = None) -> np.ndarray:
    """Return the images in a folder, or the first `count` of them, as the model takes them."""
    files = sorted(folder.rglob("*.jpg"))[:count]
    images = (Image.open(file).convert("RGB").resize(model.size, Image.BILINEAR) for file in files)
    return np.stack([model.to_array(image) for image in images])


def snr(reference: np.ndarray, found: np.ndarray) -> float:
    """Return the signal-to-noise ratio of `found` against `reference`, in dB."""
    return float(10 * np.log10(reference.var() / np.mean((reference - found) ** 2)))
