"""What the tasks on photos share: preparing them in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from toolkit.backends import Tensors
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, Feed, as_image, read_images
from toolkit.errors import InputError
from toolkit.files import file_digest
from toolkit.tasks.base import Prediction, Task
from toolkit.tasks.engine import Batch, Engine
from toolkit.tasks.image_recipes import RECIPE_NAMES, apply_recipe
from toolkit.tasks.raw_outputs import undecoded

_BATCH = 4


class PhotoTask(Task):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        info = bundle.info
        if info.image is None:
            raise InputError(
                f"It is not known how to resize and scale photos for {info.name}.",
                f"Give --preprocess a preprocessor_config.json or one of: "
                f"{', '.join(RECIPE_NAMES)}.",
            )
        self._recipe, self._input = info.image, info.main_input
        self.can_batch = info.fixed_batch is None
        self._channels_first = self._input.size(3) != 3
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

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        parts = [read_images(Path(argument), columns.keep) for argument in arguments]
        photos = tuple(photo for part in parts for photo in part.inputs)
        kept = tuple(cells for part in parts for cells in part.kept or ())
        bare = next((part for part in parts if not part.kept), None)
        return Feed.of(Examples((bare or parts[0]).source, photos, kept=None if bare else kept))

    def prepare(self, images: Iterable[Image.Image]) -> Tensors:
        pixels = np.stack([apply_recipe(self._recipe, image) for image in images])
        pixels = pixels.transpose(0, 3, 1, 2) if self._channels_first else pixels
        return {self._input.name: np.ascontiguousarray(pixels, self._input.dtype)}

    def digests(self, examples: Examples) -> list[str]:
        return [file_digest(Path(photo)) for photo in examples.inputs]

    def moved(self, examples: Examples, move: Callable[[Path], Path]) -> Examples:
        inputs, gallery = (
            tuple(str(move(Path(photo))) for photo in own)
            for own in (examples.inputs, examples.gallery)
        )
        return replace(examples, inputs=inputs, gallery=gallery)

    def _batches(self, engine: Engine, examples: Examples) -> Iterator[Batch]:
        def photo(row: int) -> Image.Image:
            with engine.stage("reading"):
                return as_image(examples.inputs[row])

        places, size = range(len(examples)), engine.most_rows or _BATCH
        for rows in (places[start : start + size] for start in places[::size]):
            yield rows, self.prepare(map(photo, rows))

    def _undecoded(self, engine: Engine, outputs: Tensors, count: int) -> list[Prediction]:
        """Return what each photo of a batch adds to its prediction: the other outputs, if asked."""
        if not (engine.keeps_outputs and self.info.outputs[1:]):
            return [{}] * count
        main = [self.info.main_output.name]
        return [{"outputs": undecoded(self.info, outputs, main, at, count)} for at in range(count)]

    def singly(self, examples: Examples) -> Iterator[Tensors]:
        return (self.prepare([as_image(photo)]) for photo in examples.inputs)

    def together(self, examples: Examples) -> Tensors:
        return self.prepare(map(as_image, examples.inputs))

    def write_sample(
        self, folder: Path, count: int, length: int | None
    ) -> tuple[Path, dict[str, Any]]:
        made_up_photo(0).resize((500, 375)).save(folder / "photo.jpg", quality=90)
        (folder / "photos.txt").write_text("photo.jpg\n" * count)
        return folder / "photos.txt", {}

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
