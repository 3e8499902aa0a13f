"""Drawing boxes and masks on a photo."""

import zlib
from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from toolkit.tasks.vision.boxes import Array

# Steps of the golden ratio keep the hues of neighbouring classes far apart. The first is black.
PALETTE = np.array(
    [
        (0, 0, 0),
        *(hsv_to_rgb(at * 0.618 % 1, 0.85 - at % 3 / 6, 255 - at % 2 * 35) for at in range(255)),
    ],
    np.uint8,
)
_OPACITY = 0.5
_LUMA = 0.3, 0.59, 0.11
_LONGEST_LABEL = 40


class _Pen:
    """Draws at a size that suits the photo."""

    def __init__(self, image: Image.Image) -> None:
        self._size, self.draw = image.size, ImageDraw.Draw(image)
        self.line_height = max(round(max(image.size) / 40), 13)
        self._font = ImageFont.load_default(0.8 * self.line_height)

    def label(self, x: float, y: float, text: str, colour: tuple[int, ...]) -> None:
        text = " ".join(text.split())
        width = self.draw.textlength(text, self._font) + 6
        x, y = max(min(x, self._size[0] - width), 0), max(y, 0)
        self.draw.rectangle((x, y, x + width, y + self.line_height), colour)
        is_light = np.dot(colour, _LUMA) > 128
        self.draw.text((x + 3, y), text, "black" if is_light else "white", self._font)


def with_boxes(
    photo: Image.Image, detections: Sequence[Mapping[str, Any]], scale: float
) -> Image.Image:
    """Return a copy with each box and its label. `scale` is its size against the boxes' photo."""
    pen = _Pen(image := photo.copy())
    for own in sorted(detections, key=lambda own: own["score"]):
        colour = tuple(
            PALETTE[1 + zlib.crc32(own["label"].encode(errors="replace")) % 255].tolist()
        )
        left, top, right, bottom = (scale * value for value in own["box"].values())
        pen.draw.rectangle(
            (left, top, max(right, left), max(bottom, top)), None, colour, pen.line_height // 6
        )
        text = f"{own['label'][:_LONGEST_LABEL]} {own['score']:.2f}"
        pen.label(left, top - pen.line_height, text, colour)
    return image


def with_masks(photo: Image.Image, masks: Sequence[Array], names: Mapping[int, str]) -> Image.Image:
    """Return a copy in which the classes in `names` are tinted, with a legend."""
    pixels, is_shown = np.array(photo), np.isin(np.arange(len(PALETTE)), [*names])
    for mask in masks:
        classes = np.asarray(Image.fromarray(mask).resize(photo.size, Image.Resampling.NEAREST))
        where = is_shown[classes]
        pixels[where] = (1 - _OPACITY) * pixels[where] + _OPACITY * PALETTE[classes[where]]
    pen = _Pen(image := Image.fromarray(pixels))
    for row, (index, name) in enumerate(names.items()):
        pen.label(0, row * pen.line_height, name[:_LONGEST_LABEL], tuple(PALETTE[index].tolist()))
    return image
