"""The processor for images."""

import os
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from toolkit.backends import Tensors
from toolkit.bundle import Bundle, BundleInfo, ImageSettings, TensorSpec
from toolkit.bundle.info import PROCESSOR_FILE
from toolkit.data import Columns, Examples, Feed, as_image, read_images
from toolkit.data.bad_rows import Faults, without_bad_rows
from toolkit.data.examples import concatenate
from toolkit.data.images.decoding import reduced_image
from toolkit.data.sources import DATA_SUFFIXES
from toolkit.data.tables import Fault, in_chunks
from toolkit.errors import InputError, first_words
from toolkit.files import file_digest
from toolkit.processors.base import FIRST_CHUNK, IN_MEMORY, Processor
from toolkit.processors.image_configs import (
    PROCESSORS,
    processor_name,
    settings_from_config,
    settings_from_timm,
)
from toolkit.processors.image_transforms import (
    PRESET_NAMES,
    Placement,
    placement,
    resized_size,
    transform,
)
from toolkit.processors.own_code import OwnProcessor
from toolkit.processors.raw_outputs import undecoded
from toolkit.processors.runner import Batch, BatchRunner, index_ranges

MAX_DOWNLOAD_BYTES = 64 * 2**20

_R = TypeVar("_R")
_BATCH = 4
_FREED_BLOCK_BYTES = 16 * 2**20
# The input by which an export of DETR marks the pixels that are not padding.
_MASK = "pixel_mask"
# Calibration images need not span all the values that preprocessing can give, but do this share.
_MIN_SHARED = 0.25
_GREY_PIXEL_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)


@dataclass(frozen=True)
class Photo:
    # The decoded pixels, which may be fewer than the width and height of the upright photo.
    image: Image.Image
    size: tuple[int, int]


class ImageProcessor(Processor):
    calibration_hint = "a folder with some hundreds of typical images"
    defines_inputs = has_one_size = takes_files = True

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        _keep_freed_memory()
        info, self._input = bundle.info, bundle.info.main_input
        self.channels_first = self._input.size(3) != 3
        if info.processor:
            self.has_one_size = not self._input.free_axes
            return
        if info.image is None:
            raise InputError(
                f"It is not known how to resize and scale images for {info.name}.",
                f"Give --preprocess an image recipe, a preprocessor_config.json or one of: "
                f"{', '.join(PRESET_NAMES)}.",
            )
        self._settings, self.has_one_size = info.image, info.image.has_one_size
        # A model that sees photos at nearly their own size needs too much memory for each core.
        self.runs_batches_in_parallel = not info.image.longest
        height, width = self._settings.size if self.has_one_size else (None, None)
        axes = (1, 2, 3) if self.channels_first else (3, 1, 2)
        fits = len(self._input.shape) == 4 and all(
            self._input.fixed(axis) in (None, size)
            for axis, size in zip(axes, (3, height, width), strict=True)
        )
        # A model that takes bytes does its own scaling.
        self._takes_bytes = self._input.dtype == "uint8" and self._limits() == (0, 255)
        has_type = self._takes_bytes or self._input.dtype.startswith("float")
        if not fits or sum(spec.name != _MASK for spec in info.inputs) > 1 or not has_type:
            size = f"{height}x{width} RGB images" if height else "RGB images of varying sizes"
            raise InputError(
                f"The preprocessing makes one float input of {size}, but {info.name} takes "
                f"{', '.join(map(str, info.inputs))}.",
                "For a uint8 input, give a --preprocess that keeps values in 0..255, such as crop."
                if self._input.dtype == "uint8"
                else "Give the --task and --preprocess that the model was trained with.",
            )

    @cached_property
    def own(self) -> OwnProcessor | None:
        """The user's own processor. Its code is run when this is first read."""
        name = self.info.processor
        return OwnProcessor(self.bundle.path / PROCESSOR_FILE, name) if name else None

    def check(self) -> None:
        """Refuse preprocessing on another scale than the one that an input was quantized for."""
        if (quantized := self._input.quantized) and not self.info.processor:
            (low, high), (least, most) = self._limits(), quantized.limits
            shared = min(high, most) - max(low, least)
            if shared < (high - low) * _MIN_SHARED or shared < (most - least) * _MIN_SHARED:
                raise InputError(
                    f"The preprocessing gives values from {low:.3g} to {high:.3g}, but the input "
                    f"of {self.info.name} was quantized for {least:.3g} to {most:.3g}.",
                    "Give the --preprocess that the model was trained with, before quantization.",
                )

    def _limits(self) -> tuple[float, float]:
        """Return the least and the greatest value that the preprocessing can give."""
        settings = self._settings
        ends = (np.array([[0], [255]]) * settings.scale - settings.mean) / settings.std
        return float(ends.min()), float(ends.max())

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return cls.without_unreadable(read_images(path, columns), columns)

    @staticmethod
    def without_unreadable(examples: Examples, columns: Columns) -> Examples:
        """With --skip-bad-rows, set aside the images that cannot be decoded."""
        if columns.skip_bad_rows:
            (examples,) = without_bad_rows([(examples, _unreadable(examples))])
        return examples

    def faults(self, examples: Examples) -> Faults:
        return _unreadable(examples)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        parts = [read_images(Path(argument), columns) for argument in arguments]
        source = next((part for part in parts if not part.kept), parts[0]).source
        return Feed.of(replace(concatenate(parts), source=source, labels=None, label_places={}))

    @classmethod
    def from_memory(cls, source: Any, columns: Columns, options: Mapping[str, Any]) -> Feed:
        if isinstance(source, str | os.PathLike):
            return cls.from_arguments([os.fspath(source)], columns)

        def chunks() -> Iterator[Examples]:
            for images in in_chunks(source, options.get("batch_size") or FIRST_CHUNK):
                fetched = (_fetch_if_url(image, options.get("timeout")) for image in images)
                yield Examples(IN_MEMORY, tuple(fetched))

        return Feed(chunks(), len(source) if isinstance(source, Sized) else None)

    @classmethod
    def is_one_input(cls, given: Any) -> bool:
        if hasattr(given, "ndim") and not hasattr(given, "iloc"):
            return given.ndim in (2, 3) and given.dtype != object
        if isinstance(given, os.PathLike):
            return not (Path(given).is_dir() or str(given).lower().endswith(DATA_SUFFIXES))
        return super().is_one_input(given)

    def digests(self, examples: Examples) -> list[str]:
        return [file_digest(Path(image)) for image in examples.inputs]

    def with_paths(self, examples: Examples, convert: Callable[[Path], Path]) -> Examples:
        inputs, gallery = (
            tuple(str(convert(Path(image))) for image in images)
            for images in (examples.inputs, examples.gallery)
        )
        return replace(examples, inputs=inputs, gallery=gallery)

    def prepare(self, images: Iterable[Image.Image]) -> Tensors:
        """Make one batch. If sizes vary, all of its images get the first one's proportions."""
        first, *others = images
        if not self.has_one_size:
            others = [own.resize(first.size) for own in others]
        if self.own:
            rows = [self.own.inputs(self.info, own) for own in (first, *others)]
            return {k: np.concatenate([r[k] for r in rows]) for k in rows[0]} if others else rows[0]
        arrays = [transform(self._settings, own) for own in (first, *others)]
        arrays = [own.transpose(2, 0, 1) for own in arrays] if self.channels_first else arrays
        pixels = np.stack(arrays) if others else arrays[0][None]
        pixels = pixels.round() if self._takes_bytes else pixels
        tensors = {self._input.name: np.ascontiguousarray(pixels, self._input.dtype)}
        for spec in self.info.inputs:
            if spec.name == _MASK:
                sides = (spec.fixed(axis) or pixels.shape[axis + 1] for axis in (1, 2))
                tensors[_MASK] = np.ones((len(pixels), *sides), spec.dtype)
        return tensors

    def photo(self, source: object) -> Photo:
        if self.info.image and self.info.image.reduces_jpeg:
            return Photo(*reduced_image(source, partial(resized_size, self.info.image)))
        return Photo(image := as_image(source), image.size)

    def placement(self, photo: Photo) -> Placement:
        return placement(self._settings, photo.image.size)

    def batch(self, examples: Examples) -> Tensors:
        return self.prepare(self.photo(own).image for own in examples.inputs)

    def run(
        self, runner: BatchRunner, examples: Examples, counts_as: int | None = None
    ) -> Iterator[tuple[NDArray[Any], list[dict[str, Any]]]]:
        """Yield each batch's main output, and the other outputs of each image if they are kept.

        A model with a fixed batch size may give more rows than there are images. `counts_as` is
        the number of examples that the images stand for in the progress.
        """
        info, main = self.info, self.info.main_output.name
        batches = self._batches(runner, examples)
        for indices, outputs in runner.run(batches, len(examples), counts_as or len(examples)):
            count = len(indices)
            if outputs[main].dtype.kind == "f" and np.isnan(outputs[main]).any():
                raise self.nan_error(examples.inputs[indices[0]])
            others: list[dict[str, Any]] = [{}] * count
            if runner.keeps_outputs and len(info.outputs) > 1:
                rows = (undecoded(info, outputs, [main], row, count) for row in range(count))
                others = [{"outputs": row} for row in rows]
            yield outputs[main], runner.with_stages(others, outputs)

    def run_photos(
        self, runner: BatchRunner, examples: Examples, decode: Callable[[Photo, Tensors], _R]
    ) -> Iterator[_R]:
        """Run one photo at a time. `decode` gets it with its outputs, as a batch of one."""
        info = self.info

        def prepare(index: int) -> tuple[Tensors, Callable[[Tensors], _R]]:
            with runner.stage("reading"):
                photo = self.photo(source := examples.inputs[index])

            def finish(outputs: Tensors) -> _R:
                if any(
                    v.dtype.kind == "f" and v.size and np.isnan(v.max()) for v in outputs.values()
                ):
                    raise self.nan_error(source)
                return decode(photo, first_sample(info, outputs))

            return self.prepare([photo.image]), finish

        return runner.run_each(len(examples), prepare)

    def _batches(self, runner: BatchRunner, examples: Examples) -> Iterator[Batch]:
        def read(index: int) -> Image.Image:
            with runner.stage("reading"):
                return self.photo(examples.inputs[index]).image

        for indices in index_ranges(len(examples), runner.max_rows or runner.tuned_batch or _BATCH):
            yield indices, self.prepare(map(read, indices))

    def reference_inputs(self) -> list[Tensors]:
        first, *others = map(made_up_image, range(4))
        if self.own or not self._settings.longest:
            return [self.prepare([first]), self.prepare(others)]
        # Small photos in other proportions show that the size is free, and are quick to check.
        small = self._settings.model_copy(update={"resize": min(self._settings.size[0], 160)})
        other = type(self)(Bundle(self.bundle.path, self.info.model_copy(update={"image": small})))
        return [self.prepare([first]), other.prepare(own.resize((200, 280)) for own in others)]

    def write_sample(self, folder: Path, count: int, length: int | None) -> Path:
        made_up_image(0).resize((500, 375)).save(folder / "image.jpg", quality=90)
        (folder / "images.txt").write_text("image.jpg\n" * count)
        return folder / "images.txt"

    @classmethod
    def from_checkpoint(cls, checkpoint: Path, folder: Path, model: Any) -> dict[str, Any]:
        if model.config.model_type == "timm_wrapper":
            from timm.data import create_transform, resolve_data_config

            name, settings = "timm", settings_from_timm(model.config.pretrained_cfg)
            reference = create_transform(**resolve_data_config(model.config.pretrained_cfg))
        else:
            name, settings, reference = _transformers_processor(checkpoint)
        for image in (made_up_image(0), made_up_image(1).resize((151, 333))):
            theirs = np.asarray(reference(image))
            ours = transform(settings, image).transpose(2, 0, 1)
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=1e-4):
                raise InputError(
                    f"{name} does more to an image than resize, crop and scale it.",
                    "Export the model to ONNX yourself, with those steps in the graph.",
                )
        sides = settings.size if settings.has_one_size else ("height", "width")
        spec = TensorSpec(name="pixel_values", dtype="float32", shape=("batch", 3, *sides))
        return {"image": settings, "inputs": (spec,)}

    @classmethod
    def with_shape(cls, info: BundleInfo, spec: TensorSpec) -> TensorSpec | None:
        if info.image is None:
            return None
        size = info.image.size
        shape = ("batch", *size, 3) if info.format == "tensorflow" else ("batch", 3, *size)
        return spec.model_copy(update={"shape": shape})

    def example_instance(self) -> Any:
        return {"b64": _GREY_PIXEL_PNG}


@cache
def _keep_freed_memory() -> None:
    """Have glibc keep a photo's freed arrays for the next photo, and not return them to the system.

    It keeps up to twice the largest block that was ever freed (see mallopt(3)). Without this, page
    faults can take longer than a small model does. The block is never touched, so it costs nothing.
    """
    np.empty(_FREED_BLOCK_BYTES, np.uint8)


def first_sample(info: BundleInfo, outputs: Tensors) -> Tensors:
    """Return the outputs as a batch of one, though the model may have had to run more."""
    if (info.fixed_batch or 1) == 1:
        return outputs
    return {k: v[:1] if info.batch_axis(k) == 0 else v for k, v in outputs.items()}


def _transformers_processor(checkpoint: Path) -> tuple[str, ImageSettings, Callable[..., Any]]:
    """Return a checkpoint's processor: its name, its settings, and a function that applies it."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(
        checkpoint, backend="pil", local_files_only=True, trust_remote_code=False
    )
    name, config = type(processor).__name__.removesuffix("Pil"), processor.to_dict()
    if processor_name(name) not in PROCESSORS:
        # It may have only the usual steps, as ViT's has. A comparison with it decides.
        config["image_processor_type"] = "ViTImageProcessor"
    settings = settings_from_config(config, f"its {name}")
    return name, settings, lambda image: processor(image)["pixel_values"][0]


def _unreadable(examples: Examples) -> Faults:
    faults = {}
    for index, image in enumerate(examples.inputs):
        try:
            as_image(image)
        except InputError as error:
            faults[index] = Fault(image if isinstance(image, str) else "", error.message)
    return faults


def made_up_image(seed: int) -> Image.Image:
    """Return an image of random blotches, to compare two runs of a model. Never calibrate on it."""
    random = np.random.default_rng(seed)
    pixels = np.zeros((240, 320, 3))
    for side, share in ((4, 0.5), (14, 0.3), (56, 0.2)):
        coarse = Image.fromarray(random.integers(0, 256, (side, side, 3), dtype=np.uint8))
        pixels += share * np.asarray(coarse.resize((320, 240), Image.Resampling.BICUBIC))
    return Image.fromarray(pixels.astype(np.uint8))


def _fetch_if_url(image: Any, timeout: float | None) -> Any:
    if not isinstance(image, str) or not image.startswith(("http://", "https://", "data:")):
        return image
    try:
        with urllib.request.urlopen(image, timeout=timeout or 60) as response:
            content = response.read(MAX_DOWNLOAD_BYTES + 1)
        if len(content) > MAX_DOWNLOAD_BYTES:
            raise ValueError(f"it is over the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB")
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(
            f"{image[:100]} could not be fetched: {first_words(error)}.", "Check the address."
        ) from error
    return content
