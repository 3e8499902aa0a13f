"""What detection and segmentation share: annotated data, one photo at a time, and drawings."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import Case, read_cases
from toolkit.data import Columns, Examples, Feed
from toolkit.data.class_joining import join_classes
from toolkit.errors import InputError
from toolkit.processors.image import ImageProcessor, first_sample
from toolkit.processors.raw_outputs import undecoded
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.call_forms import CallForms
from toolkit.tasks.common.task import Answer, LabelMap, Prediction, Task

_TEST_SPLITS, _TRAINING_SPLITS = ("val", "test", "train"), ("train", "val", "test")
_TIMED_PHOTOS = 24


def whole_photos(examples: Examples) -> list[Examples]:
    """Return calls to time from the file on, as decoding can cost as much as the model."""
    few = replace(examples.sample(_TIMED_PHOTOS), labels=None, classes=())
    return [few.take([row]) for row in range(len(few))]


class PhotoCalls(CallForms):
    input_names = ("inputs", "images", "image")
    own_options: ClassVar[tuple[str, ...]] = ("timeout",)


class PhotoTask(Task):
    """A task that finds things in a photo, and gives them in the photo's own pixels."""

    processor_type = ImageProcessor
    processor: ImageProcessor
    # The layouts of annotated data that it reads, in words.
    layouts: ClassVar[str]
    infers_output_kinds = True
    tunes_input_size = True

    @classmethod
    @abstractmethod
    def read_annotated(
        cls, path: Path, splits: Sequence[str], options: Mapping[str, Any]
    ) -> Examples | None:
        """Read photos with their annotations, or return None if `path` has none."""

    @classmethod
    def read(
        cls, path: Path, columns: Columns, options: Mapping[str, Any] | None = None
    ) -> Examples:
        """Read data to calibrate, tune or time on, which by default is the training split."""
        return cls._read(path, columns, options or {}, _TRAINING_SPLITS)

    @classmethod
    def read_chunks(
        cls, path: Path, columns: Columns, options: Mapping[str, Any]
    ) -> Iterator[Examples]:
        return iter(Feed.of(cls._read(path, columns, options, _TEST_SPLITS)).chunks)

    @classmethod
    def _read(
        cls, path: Path, columns: Columns, options: Mapping[str, Any], splits: Sequence[str]
    ) -> Examples:
        own = cls.options.validated({k: v for k, v in options.items() if k != "split"})
        split = options.get("split")
        if found := cls.read_annotated(path, [str(split)] if split else splits, own):
            return replace(cls.processor_type.without_unreadable(found, columns), options=own)
        why = f"{path} has no annotations for {cls.name}.", f"Give --data {cls.layouts}."
        if split:
            raise InputError(f"{why[0][:-1]} in a split named {split!r}.", why[1])
        photos = cls.processor_type.read(path, columns)
        return replace(photos, labels=None, label_places={}, why_unlabelled=why, options=own)

    @cached_property
    def reference(self) -> Case:
        case = read_cases(self.bundle.path)[0]
        return Case(case.inputs, first_sample(self.info, case.outputs))

    @property
    @abstractmethod
    def classes(self) -> tuple[Sequence[str] | None, int | None]:
        """The names and the number of the model's classes, as far as they are known."""

    def label(self, index: int) -> str:
        names, _ = self.classes
        return names[index] if names and 0 <= index < len(names) else str(index)

    def joined(self, examples: Examples, label_map: LabelMap) -> dict[int, int]:
        """Map the ids of the data's classes to the model's indices."""
        return join_classes(examples.source, examples.classes, *self.classes, label_map)

    def other_outputs(self, runner: BatchRunner, outputs: Tensors) -> Prediction:
        """Return the outputs that the task does not decode, if the runner keeps them."""
        decoded = self.decoded_outputs()
        if not runner.keeps_outputs or outputs.keys() <= decoded.keys():
            return {}
        return {"outputs": undecoded(self.info, outputs, decoded, 0, 1)}

    def keeps_cores_busy(self, examples: Examples, cores: int) -> bool:
        return self.processor.runs_batches_in_parallel and len(examples) >= 2 * cores

    def timed_calls(self, examples: Examples) -> list[Examples]:
        return whole_photos(examples)

    def answer_space(self) -> object:
        return self.name, self.classes[1]

    @abstractmethod
    def draw(self, photo: Image.Image, prediction: Prediction, scale: float = 1) -> Image.Image:
        """Return a copy of the photo, which is at `scale` times its size, with the prediction."""

    @abstractmethod
    def as_prediction(self, answer: Answer) -> Prediction:
        """Return as much of the prediction behind an answer as `draw` needs."""

    @classmethod
    @abstractmethod
    def difference(cls, answer: Answer, other: Answer) -> float:
        """Return how far apart two answers for one photo are, which is 0 for equal ones."""
