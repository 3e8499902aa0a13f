"""Semantic segmentation, which gives each pixel of a photo a class."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
from PIL import Image

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.data.images.masks import LAYOUTS, read_mask, read_masks
from toolkit.data.labels import given_labels
from toolkit.data.unused_names import listed
from toolkit.errors import InputError
from toolkit.files import value_digest
from toolkit.processors.image import Photo
from toolkit.processors.image_transforms import Placement
from toolkit.processors.own_code import OwnProcessor
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.call_forms import Keywords
from toolkit.tasks.common.heads import Head, float_outputs, write_config_labels
from toolkit.tasks.common.task import Answer, LabelMap, Options, Prediction, SampleScores
from toolkit.tasks.vision.boxes import Array
from toolkit.tasks.vision.drawing import with_masks
from toolkit.tasks.vision.mask_layouts import (
    BACKGROUND,
    MAX_CLASSES,
    MaskLayout,
    find_masks,
    packed,
    resampled,
    unpacked,
)
from toolkit.tasks.vision.overlap import IGNORED, OTHER, class_counts, mean_iou
from toolkit.tasks.vision.photo_task import PhotoCalls, PhotoTask

# The name of a class's IoU among the metrics starts with this.
CLASS_METRIC = "iou:"


class _Options(Options):
    # The value in the data's masks that marks pixels to leave out.
    ignore_index: int | None = None
    subtask: Literal["semantic"] | None = None


class ClassShare(TypedDict):
    index: int
    label: str
    # Its part of the photo's pixels, from 0 to 1.
    share: float


class Mask(TypedDict):
    """`predict` gives the mask as an array. `run` gives a PNG file in base64, or its path."""

    mask: str
    classes: list[ClassShare]


class NamedMask(Mask):
    name: str


class Segmented(Mask):
    # The further masks of a model that has several.
    other_masks: NotRequired[list[NamedMask]]


def masks_in(prediction: Prediction) -> list[Prediction]:
    return [prediction, *(prediction.get("other_masks") or ())]


class _Head(Head):
    loader = "AutoModelForSemanticSegmentation"
    architectures = ("ForSemanticSegmentation",)

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        write_config_labels(folder, config)
        return {"outputs": float_outputs(logits=())}


class _CallForms(PhotoCalls):
    # transformers takes the last three, and uses them only for instances.
    own_options = ("timeout", "threshold", "mask_threshold", "overlap_mask_area_threshold")

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        return [
            {"score": None, "label": own["label"]}
            | {
                "mask": Image.fromarray(
                    (found["mask"] == own["index"]).view(np.uint8) * np.uint8(255)
                )
            }
            for found in masks_in(prediction)
            for own in sorted(found["classes"], key=lambda own: own["index"])
            if own["index"] or found is prediction
        ]

    def as_json(self, result: Any) -> Any:
        def encoded(mask: Image.Image) -> str:
            mask.save(stream := io.BytesIO(), "PNG", compress_level=3)
            return base64.b64encode(stream.getvalue()).decode()

        return [own | {"mask": encoded(own["mask"])} for own in result]


class ImageSegmentation(PhotoTask):
    """An answer has each mask as a PNG file. What is expected is a mask's path, and its meaning."""

    name = "image-segmentation"
    output = Segmented
    head = _Head()
    call_forms = _CallForms()
    options = _Options
    metrics = ("miou",)
    layouts = LAYOUTS

    @classmethod
    def read_annotated(
        cls, path: Path, splits: Sequence[str], options: Mapping[str, Any]
    ) -> Examples | None:
        return read_masks(path, splits, _Options.of(options).ignore_index)

    @cached_property
    def _masks(self) -> tuple[list[MaskLayout], Sequence[str] | None]:
        if self.info.processor:
            return [], self.bundle.labels()
        return find_masks(
            self.info, self.reference, self.bundle.labels(), self.processor.channels_first
        )

    @property
    def classes(self) -> tuple[Sequence[str] | None, int | None]:
        names = self._masks[1]
        return names, len(names) if names else MAX_CLASSES

    def check(self) -> None:
        self._masks  # noqa: B018  (finding them is the check)

    def decoded_outputs(self) -> dict[str, Kind]:
        if self.info.processor:
            return {spec.name: "values" for spec in self.info.outputs}
        return {own.output: "classes" for own in self._masks[0]}

    def _segment(self, photo: Photo, outputs: Tensors) -> dict[str, Array]:
        if own := self.processor.own:
            return _own_masks(own, own.results(outputs, photo.image), photo.size)
        where = self.processor.placement(photo)
        return {m.output: m.decode(outputs[m.output], where, photo.size) for m in self._masks[0]}

    def _prediction(self, masks: Mapping[str, Array]) -> Prediction:
        def described(mask: Array) -> Prediction:
            counts = np.array(Image.fromarray(mask).histogram())
            found = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
            shares = [
                {"index": at, "label": self.label(at), "share": int(counts[at]) / mask.size}
                for at in found
            ]
            return {"mask": mask, "classes": shares}

        (_, first), *rest = masks.items()
        others = [{"name": name, **described(mask)} for name, mask in rest]
        return described(first) | ({"other_masks": others} if others else {})

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        def decode(photo: Photo, outputs: Tensors) -> Prediction:
            return self._prediction(self._segment(photo, outputs)) | self.other_outputs(
                runner, outputs
            )

        return list(self.processor.run_photos(runner, examples, decode))

    @classmethod
    def finish_run(
        cls, chunks: Iterable[list[Prediction]], options: Mapping[str, Any]
    ) -> Iterator[list[Prediction]]:
        for chunk in chunks:
            for own in (mask for row in chunk for mask in masks_in(row)):
                if isinstance(own["mask"], np.ndarray):
                    own["mask"] = packed(own["mask"])
            yield chunk

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        for found in masks_in(prediction):
            shown = (own for own in found["classes"] if own["index"] or found is prediction)
            yield from (f"{own['share']:6.1%}  {own['label']}" for own in shown)

    def draw(self, photo: Image.Image, prediction: Prediction, scale: float = 1) -> Image.Image:
        found = masks_in(prediction)
        names = {own["index"]: own["label"] for mask in found for own in mask["classes"]}
        if names.get(0, "").lower().strip("_") in (BACKGROUND, "0") or found[1:]:
            names.pop(0, None)
        return with_masks(photo, [own["mask"] for own in found], names)

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        files, indices = given_labels(examples), self.joined(examples, label_map)
        scored = set(indices.values())
        if spare := [m.output for m in self._masks[0] if scored.isdisjoint(m.classes[1:])]:
            progress.warn(
                f"No label judges the mask {listed(spare)}. To gate it by its agreement with "
                f"float, add --output-kind {spare[0]}=classes."
            )
        values = [[number, indices.get(number, OTHER)] for number, _ in examples.classes]
        # A class goes by the data's name for it, unless several of the data's are joined in it.
        names = [
            [name or str(n) for n, name in examples.classes if indices.get(n) == at]
            for at in sorted(scored)
        ]
        named = [
            [at, own[0] if len(own) == 1 and not own[0].isdecimal() else self.label(at)]
            for at, own in zip(sorted(scored), names, strict=True)
        ]
        return [{"mask": file, "values": values, "classes": named} for file in files]

    def check_expected(self, expected: Sequence[Answer]) -> None:
        if not any((_truth(own) < MAX_CLASSES).any() for own in expected):
            raise InputError(
                "No pixel of the masks has one of the model's classes.",
                "Check --label-map and --ignore-index.",
            )

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        found = self.processor.run_photos(runner, examples, self._segment)
        return [list(map(packed, masks.values())) for masks in found]

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        names = dict(expected[0]["classes"])
        pairs = zip(answers, map(_truth, expected), strict=True)
        counts = np.array(
            [class_counts([*map(unpacked, a)], truth)[:, [*names]] for a, truth in pairs]
        )
        return {"miou": SampleScores(counts, mean_iou)} | {
            CLASS_METRIC + name: SampleScores(counts[:, :, [at]], mean_iou)
            for at, name in enumerate(names.values())
            if counts[:, 1, at].any()
        }

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        counts = np.array(list(map(_shared_counts, answers, others)))
        return SampleScores(counts[:, :, counts[:, 1].any(axis=0)], mean_iou)

    @classmethod
    def predicted_loss(
        cls, answers: Sequence[Answer], floats: Sequence[Answer], expected: Sequence[Answer]
    ) -> float | None:
        """Take the measured loss. The agreement is no guide, as rare classes weigh much in it."""
        ours, theirs = (cls.score(own, expected)["miou"].points for own in (answers, floats))
        return 1 - ours / theirs if theirs else 0.0

    @classmethod
    def changed_and_wrong(
        cls, answers: Sequence[Answer], floats: Sequence[Answer], expected: Sequence[Answer]
    ) -> tuple[float, float] | None:
        """Count the pixels of the classes that are scored."""
        scored = [at for at, _ in expected[0]["classes"]]
        changed = sum(map(_shared_counts, answers, floats), np.zeros((2, MAX_CLASSES)))[:, scored]
        wrong = cls.score(floats, expected)["miou"].rows.sum(axis=0)
        return _percent_apart(changed), _percent_apart(wrong)

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        """Return a digest, as the masks themselves would make a Result too large."""
        return value_digest(answer)[:16]

    def as_prediction(self, answer: Answer) -> Prediction:
        return self._prediction({str(at): unpacked(own) for at, own in enumerate(answer)})

    @classmethod
    def difference(cls, answer: Answer, other: Answer) -> float:
        return sum(
            float(np.mean(unpacked(a) != unpacked(b))) for a, b in zip(answer, other, strict=False)
        )


def _shared_counts(ours: Answer, theirs: Answer) -> Array:
    """Return `class_counts` of one model's masks against another's."""
    pairs = zip(map(unpacked, ours), map(unpacked, theirs), strict=False)
    first, *rest = (class_counts([a], b) for a, b in pairs)
    return np.asarray(first + sum(rest) * (np.arange(MAX_CLASSES) > 0))


def _percent_apart(counts: Array) -> float:
    shared, union = counts.sum(axis=1)
    return float(100 * (union - shared) / max(union, 1))


def _truth(expected: Answer) -> Array:
    """Read a mask with the model's indices. A value that is not among its classes is ignored."""
    indices = np.full(1 << 16, IGNORED, np.uint16)
    for value, index in expected["values"]:
        indices[value] = index
    return indices.take(read_mask(Path(expected["mask"])))


def _own_masks(own: OwnProcessor, results: Any, size: tuple[int, int]) -> dict[str, Array]:
    """Read what the user's `postprocess` gave, and stretch each mask over the photo."""
    masks = {}
    with own.expecting(
        f"a 2-D array of class indices below {MAX_CLASSES}, or a dict of such masks"
    ):
        for name, given in (results if isinstance(results, Mapping) else {"mask": results}).items():
            mask = np.asarray(given)
            if (
                mask.ndim != 2
                or mask.dtype.kind not in "biu"
                or not 0 <= mask.min() <= mask.max() < MAX_CLASSES
            ):
                raise ValueError(f"it is {mask.dtype} of the shape {mask.shape}")
            whole = Placement(size, (0, 0, *size))
            masks[str(name)] = resampled(mask.astype(np.uint8), whole, size)
        if not masks:
            raise ValueError("it is empty")
    return masks
