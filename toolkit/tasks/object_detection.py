"""Object detection."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypedDict

import numpy as np
from PIL import Image
from pydantic import Field

from toolkit.backends import Tensors
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.data.images.annotations import Box as Annotation
from toolkit.data.images.boxes import LAYOUTS, read_boxes
from toolkit.data.labels import given_labels
from toolkit.errors import InputError
from toolkit.processors.image import Photo
from toolkit.processors.own_code import OwnProcessor
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.call_forms import Keywords
from toolkit.tasks.common.heads import Head, float_outputs, write_config_labels
from toolkit.tasks.common.task import Answer, LabelMap, Options, Prediction, SampleScores
from toolkit.tasks.vision.average_precision import IOUS, Matches, Objects
from toolkit.tasks.vision.box_layouts import DEFAULTS, BoxLayout, Defaults, find_layout
from toolkit.tasks.vision.boxes import MAX_DETECTIONS, Detections, overlaps, suppressed
from toolkit.tasks.vision.drawing import with_boxes
from toolkit.tasks.vision.photo_task import PhotoCalls, PhotoTask

_Share = Annotated[float, Field(ge=0, le=1)]
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_OWN_DEFAULTS = DEFAULTS["yolov5"]
# Boxes that move a little match their objects about as well as before, so the share of mAP that
# is lost grows with the square of the share of agreement that is. This is the factor.
_LOSS_PER_SQUARE = 0.5


class _Options(Options):
    threshold: _Share | None = None
    iou: _Share | None = None
    # Whether the best come first. Otherwise DETR's are in its own order, as transformers has them.
    sort: bool = False


class Box(TypedDict):
    xmin: float
    ymin: float
    xmax: float
    ymax: float


class Detection(TypedDict):
    label: str
    score: float
    box: Box


class Detected(TypedDict):
    detections: list[Detection]


class _Head(Head):
    loader = "AutoModelForObjectDetection"
    architectures = ("ForObjectDetection",)

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        write_config_labels(folder, config)
        return {"outputs": float_outputs(logits=(), pred_boxes=())}


class _CallForms(PhotoCalls):
    default_model = "detr-resnet50"

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        return [
            {"score": own["score"], "label": own["label"]}
            | {"box": {key: int(value) for key, value in own["box"].items()}}
            for own in prediction["detections"]
        ]


class ObjectDetection(PhotoTask):
    """An answer is the usual threshold, and a row of corners, score and class for each box."""

    name = "object-detection"
    output = Detected
    head = _Head()
    call_forms = _CallForms()
    options = _Options
    run_options: ClassVar[Mapping[str, Any]] = {"sort": True}
    metrics = ("map", "map50")
    layouts = LAYOUTS

    @classmethod
    def read_annotated(
        cls, path: Path, splits: Sequence[str], options: Mapping[str, Any]
    ) -> Examples | None:
        return read_boxes(path, splits)

    @cached_property
    def layout(self) -> BoxLayout:
        return find_layout(self.info, self.reference, self.bundle.labels())

    @cached_property
    def classes(self) -> tuple[Sequence[str] | None, int | None]:
        names = self.bundle.labels()
        count = None if self.info.processor else self.layout.count
        # SSD's labels may begin with its background.
        return names and names[-(count or 0) :], count or (len(names) if names else None)

    @cached_property
    def _defaults(self) -> Defaults:
        if not (own := self.processor.own):
            return DEFAULTS[self.layout.format]
        given = {
            name: own.setting(name, vars(_OWN_DEFAULTS)[name]) for name in ("threshold", "iou")
        }
        return replace(_OWN_DEFAULTS, **_Options.validated(given))

    def check(self) -> None:
        if not self.info.processor:
            self.layout  # noqa: B018  (finding it is the check)

    def decoded_outputs(self) -> dict[str, Kind]:
        if self.info.processor:
            return {spec.name: "values" for spec in self.info.outputs}
        kinds: dict[str, Kind] = {self.layout.boxes: "values"}
        if self.layout.scores:
            kinds[self.layout.scores] = "scores"
        return kinds

    def self_check_drops(self) -> dict[Kind, float]:
        """Most boxes hold no object. DETR's then move far at the least noise, and do no harm."""
        is_detr = not self.info.processor and "detr" in self.layout.format
        return {"values": 10 if is_detr else 5, "classes": 10}

    def _detect(self, options: _Options, photo: Photo, outputs: Tensors) -> Detections:
        threshold = self._defaults.threshold if options.threshold is None else options.threshold
        iou = self._defaults.iou if options.iou is None else options.iou
        if own := self.processor.own:
            found = self._own_detections(own, own.results(outputs, photo.image))
            found = found[found.scores > threshold]
            return found.best_first()[:MAX_DETECTIONS] if iou is None else suppressed(found, iou)
        where = self.processor.placement(photo)
        found = self.layout.decode(outputs, where.size, threshold)
        found = found if iou is None else suppressed(found, iou)
        left, top, right, bottom = where.corners
        scale = photo.size[0] / (right - left), photo.size[1] / (bottom - top)
        boxes = (found.boxes - (left, top) * 2) * (scale * 2)
        # transformers leaves a box that reaches past the photo's edge as it is.
        if "detr" not in self.layout.format:
            boxes = boxes.clip(0, photo.size * 2)
        found = replace(found, boxes=boxes)
        return found.best_first() if options.sort else found

    def _own_detections(self, own: OwnProcessor, results: Any) -> Detections:
        with own.expecting(
            "arrays of boxes, scores and classes, or a list of dicts with `box`, `score` and a "
            "`label` that is an index or is among the class's `labels`"
        ):
            if not (isinstance(results, tuple) and len(results) == 3):
                rows = results["detections"] if isinstance(results, Mapping) else list(results)
                indices = {name: at for at, name in enumerate(own.labels or self.classes[0] or ())}
                results = (
                    [
                        [b[key] for key in _CORNERS] if isinstance(b := row["box"], Mapping) else b
                        for row in rows
                    ],
                    [row["score"] for row in rows],
                    [indices[n] if isinstance(n := row["label"], str) else n for row in rows],
                )
            boxes, scores, classes = (np.asarray(values, float) for values in results)
            count = len(scores)
            return Detections(
                boxes.reshape(count, 4), scores.reshape(count), classes.reshape(count).astype(int)
            )

    def _listed(self, found: Detections) -> list[Detection]:
        rows = zip(found.classes.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
        return [
            {
                "label": self.label(index),
                "score": score,
                "box": Box(xmin=x1, ymin=y1, xmax=x2, ymax=y2),
            }
            for index, score, (x1, y1, x2, y2) in rows
        ]

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options = _Options.of(examples.options)

        def decode(photo: Photo, outputs: Tensors) -> Prediction:
            detections = self._listed(self._detect(options, photo, outputs))
            return {"detections": detections, **self.other_outputs(runner, outputs)}

        return list(self.processor.run_photos(runner, examples, decode))

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        width = max((len(own["label"]) for own in prediction["detections"]), default=0)
        for own in prediction["detections"]:
            x1, y1, x2, y2 = map(round, own["box"].values())
            yield f"{own['score']:6.1%}  {own['label']:{width}}  ({x1}, {y1}) to ({x2}, {y2})"
        if not prediction["detections"]:
            yield "No object scores above the threshold."

    def draw(self, photo: Image.Image, prediction: Prediction, scale: float = 1) -> Image.Image:
        return with_boxes(photo, prediction["detections"], scale)

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        labels, indices = given_labels(examples), self.joined(examples, label_map)
        photos = ([Annotation(*row) for row in json.loads(label)] for label in labels)
        return [
            [
                [*box._replace(category=indices[box.category])]
                for box in own
                if box.category in indices
            ]
            for own in photos
        ]

    def check_expected(self, expected: Sequence[Answer]) -> None:
        if not any(not _objects(own).is_ignored.all() for own in expected):
            raise InputError(
                "The photos have no object of the model's classes, so there is no mAP.",
                "Give photos that have some.",
            )

    def check_baseline(self, answers: Sequence[Answer]) -> None:
        if not any(map(self.as_expected, answers)):
            raise InputError(
                "The baseline finds no object in these photos, so there is nothing to agree with.",
                "Give photos in which it finds something, or lower --threshold.",
            )

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        """Keep boxes of low scores too, as mAP needs. A threshold that is given applies to both."""
        options, usual = _Options.of(examples.options), self._defaults
        lowest, confident = usual.scoring_threshold, usual.threshold
        if options.threshold is not None:
            lowest = confident = options.threshold
        detect = partial(self._detect, options.model_copy(update={"threshold": lowest}))
        return [
            [confident, np.column_stack([own.boxes, own.scores, own.classes]).tolist()]
            for own in self.processor.run_photos(runner, examples, detect)
        ]

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        matches = Matches(zip(map(_detections, answers), map(_objects, expected), strict=True))
        return {"map": matches.scores(len(IOUS)), "map50": matches.scores(1)}

    @classmethod
    def predicted_loss(
        cls, answers: Sequence[Answer], floats: Sequence[Answer], expected: Sequence[Answer]
    ) -> float | None:
        return _LOSS_PER_SQUARE * (1 - cls.agreement(answers, floats).points / 100) ** 2

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        """Return the confident detections as annotations. One with no area could match nothing."""
        return [
            [*Annotation(x1, y1, x2, y2, int(index))]
            for x1, y1, x2, y2, score, index in answer[1]
            if score > answer[0] and x2 > x1 and y2 > y1
        ]

    def as_prediction(self, answer: Answer) -> Prediction:
        found = _detections(answer)
        return {"detections": self._listed(found[found.scores > answer[0]])}

    @classmethod
    def difference(cls, answer: Answer, other: Answer) -> float:
        """Sum what each confident box lacks of a whole overlap with one of the other model's."""
        ours, theirs = (_objects(cls.as_expected(own)) for own in (answer, other))
        ious = overlaps(ours.boxes, theirs.boxes) * (ours.classes[:, None] == theirs.classes)
        return round(sum(float((1 - ious.max(axis, initial=0)).sum()) for axis in (0, 1)), 6)


def _detections(answer: Answer) -> Detections:
    rows = np.array(answer[1], float).reshape(-1, 6)
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))


def _objects(expected: Answer) -> Objects:
    rows = np.array(expected, float).reshape(-1, len(Annotation._fields))
    return Objects(rows[:, :4], rows[:, 4].astype(int), rows[:, 5] > 0, rows[:, 5] + rows[:, 6] > 0)
