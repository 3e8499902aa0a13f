"""Photos in, classes out."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image

from toolkit.backends import Tensors
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, open_photo, read_photos
from toolkit.errors import InputError
from toolkit.tasks.image_recipes import NAMED_RECIPES, apply_recipe


class ImageClassification:
    metrics: ClassVar[dict[str, int]] = {"top1": 1, "top5": 5}

    def __init__(self, bundle: Bundle) -> None:
        info = bundle.info
        if info.image is None:
            raise InputError(
                f"It is not known how to resize and scale photos for {info.name}.",
                f"Give --preprocess a preprocessor_config.json or one of: "
                f"{', '.join(NAMED_RECIPES)}.",
            )
        self._recipe, self._input = info.image, info.main_input
        self.can_batch = info.fixed_batch is None
        self._channels_first = self._input.fixed(3) != 3
        axes = (1, 2, 3) if self._channels_first else (3, 1, 2)
        fits = len(self._input.shape) == 4 and all(
            self._input.fixed(axis) in (None, size)
            for axis, size in zip(axes, (3, *self._recipe.size), strict=True)
        )
        if not fits or len(info.inputs) > 1 or not self._input.dtype.startswith("float"):
            height, width = self._recipe.size
            raise InputError(
                f"The preprocessing makes one float input of {height}x{width} RGB photos, but "
                f"{info.name} takes {', '.join(map(str, info.inputs))}.",
                "Give the --task and --preprocess that the model was trained with.",
            )

    @staticmethod
    def read(path: Path, columns: Columns) -> Examples:
        return read_photos(path)

    @staticmethod
    def from_arguments(arguments: Sequence[str], columns: Columns) -> Examples:
        photos = [photo for argument in arguments for photo in read_photos(Path(argument)).inputs]
        return Examples(Path(arguments[0]), tuple(photos))

    def prepare(self, images: Iterable[Image.Image]) -> Tensors:
        pixels = np.stack([apply_recipe(self._recipe, image) for image in images])
        pixels = pixels.transpose(0, 3, 1, 2) if self._channels_first else pixels
        return {self._input.name: np.ascontiguousarray(pixels, self._input.dtype)}

    def batches(self, examples: Examples, size: int) -> Iterator[tuple[Sequence[int], Tensors]]:
        for start in range(0, len(examples), size):
            rows = range(start, min(start + size, len(examples)))
            yield rows, self.prepare(open_photo(examples.inputs[row]) for row in rows)

    def singly(self, examples: Examples) -> Iterator[Tensors]:
        return (tensors for _, tensors in self.batches(examples, 1))

    def together(self, examples: Examples) -> Tensors:
        return self.prepare(map(open_photo, examples.inputs))

    def reference_inputs(self) -> list[Tensors]:
        return [self.prepare(map(made_up_photo, seeds)) for seeds in ([0], [1, 2, 3])]


def made_up_photo(seed: int) -> Image.Image:
    """Blotches of several sizes. Good for comparing two runs of a model; never to calibrate."""
    random = np.random.default_rng(seed)
    pixels = np.zeros((240, 320, 3))
    for side, share in ((4, 0.5), (14, 0.3), (56, 0.2)):
        coarse = Image.fromarray(random.integers(0, 256, (side, side, 3), dtype=np.uint8))
        pixels += share * np.asarray(coarse.resize((320, 240), Image.Resampling.BICUBIC))
    return Image.fromarray(pixels.astype(np.uint8))
