"""The layouts in which detectors give their boxes: recognizing each, and decoding it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import Case
from toolkit.bundle import BundleInfo
from toolkit.bundle.processing import BOX_FORMATS, BoxFormat
from toolkit.errors import InputError
from toolkit.tasks.common.task import softmax
from toolkit.tasks.vision.boxes import Array, Detections, corners


@dataclass(frozen=True)
class Defaults:
    """The least scores to show and to score by, and the IoU at which a box suppresses another."""

    threshold: float
    scoring_threshold: float
    iou: float | None


DEFAULTS: dict[BoxFormat, Defaults] = {
    "yolov5": Defaults(0.25, 0.001, 0.45),
    "yolov8": Defaults(0.25, 0.001, 0.7),
    "end-to-end": Defaults(0.25, 0.001, None),
    "ssd": Defaults(0.5, 0.01, 0.45),
    "detr": Defaults(0.5, 0.0, None),
    "rt-detr": Defaults(0.5, 0.0, None),
}
# The numbers before the classes' scores in one of YOLO's rows.
_LEADING: dict[BoxFormat, int] = {"yolov5": 5, "yolov8": 4}
_END_TO_END_WIDTH = 6
# Coordinates that stay below this are shares of the input, and not its pixels.
_MAX_SHARE = 4


@dataclass(frozen=True)
class BoxLayout:
    format: BoxFormat
    # The output with the boxes. Where the scores are apart from them, the output with those.
    boxes: str
    scores: str | None = None
    # The number of classes, without SSD's background. An end-to-end model does not show it.
    count: int | None = None
    # Whether each box is a column, and whether its coordinates are pixels of the input.
    has_columns: bool = False
    in_pixels: bool = False

    def decode(self, outputs: Tensors, size: tuple[int, int], threshold: float) -> Detections:
        """Return the boxes that score above `threshold`, in the pixels of an input of this size."""
        rows = _matrix(outputs[self.boxes])
        rows = rows.T if self.has_columns else rows
        if self.format == "end-to-end":
            at = np.flatnonzero(rows[:, 4] > threshold)
            scores, classes = rows[at, 4], rows[at, 5].round().astype(int)
        elif self.scores is None:
            at, classes, scores = _best_in_yolo_rows(rows, _LEADING[self.format], threshold)
        else:
            at, classes, scores = self._chosen(_matrix(outputs[self.scores]), threshold)
        boxes = rows[at, :4].astype(float)
        boxes = boxes if self.format in ("end-to-end", "ssd") else corners(boxes)
        return Detections(boxes * (1 if self.in_pixels else size * 2), scores, classes)

    def _chosen(self, table: Array, threshold: float) -> tuple[Array, Array, Array]:
        """Return the row, the class and the score of each detection."""
        if self.format == "ssd":
            at, classes = np.nonzero(table[:, 1:] > threshold)
            return at, classes, table[at, classes + 1]
        if self.format == "detr":
            chances = softmax(table)[:, :-1]
            at, classes = np.arange(len(table)), chances.argmax(axis=1)
        else:
            chances = np.exp(-np.logaddexp(0, -table.astype(float)))
            best = np.argsort(-chances, axis=None, kind="stable")[: len(table)]
            at, classes = np.divmod(best, table.shape[1])
        is_kept = chances[at, classes] > threshold
        return at[is_kept], classes[is_kept], chances[at, classes][is_kept]


def _best_in_yolo_rows(rows: Array, leading: int, threshold: float) -> tuple[Array, Array, Array]:
    has_objectness = leading == _LEADING["yolov5"]
    at = np.flatnonzero((rows[:, 4] if has_objectness else rows[:, 4:].max(axis=1)) > threshold)
    chances = rows[at, leading:] * (rows[at, 4:5] if has_objectness else 1)
    is_kept = (scores := chances.max(axis=1)) > threshold
    return at[is_kept], chances.argmax(axis=1)[is_kept], scores[is_kept]


def _matrix(output: Array) -> Array:
    """Return the first sample of an output, which may have no batch axis."""
    return output[0] if output.ndim == 3 else output


def find_layout(info: BundleInfo, case: Case, labels: Sequence[str] | None) -> BoxLayout:
    """Tell the layout from the outputs for one image, unless `info` states it."""
    tables = {
        k: _matrix(v) for k, v in case.outputs.items() if v.ndim in (2, 3) and v.dtype.kind == "f"
    }
    count, given = len(labels) if labels else None, info.box_format
    found = [] if info.output_name else _pairs(tables, count, given)
    if not found and (name := info.main_output.name) in tables:
        found = _single(name, tables[name], count, given)
    found = [own for own in found if given in (None, own.format)]
    if len(found) > 1:
        raise InputError(
            f"The output {info.main_output} of {info.name} fits more than one layout of boxes.",
            f"Choose with {' or '.join(f'--box-format {own.format}' for own in found)}.",
        )
    if not found:
        layout = f"the layout {given}" if given else "a known layout"
        classes = f" with {count:,} classes" if count else ""
        raise InputError(
            f"The outputs of {info.name} are not boxes in {layout}"
            f"{classes}: {', '.join(map(str, info.outputs))}.",
            f"Check --labels, and --box-format, which is one of {', '.join(BOX_FORMATS)}. "
            "For any other layout, give a --processor of your own.",
        )
    return found[0]


def _pairs(tables: dict[str, Array], count: int | None, given: str | None) -> list[BoxLayout]:
    """Return the layouts that fit a model with one output for boxes and another for scores."""
    names = sorted(
        (k for k, v in tables.items() if v.shape[1] == 4), key=lambda k: "box" not in k.lower()
    )
    alike = (
        k for k in tables if names and k != names[0] and len(tables[k]) == len(tables[names[0]])
    )
    if not (scores := next(alike, None)):
        return []
    boxes, table = tables[names[0]], tables[scores]
    width, found = table.shape[1], list[BoxLayout]()
    # SSD's raw offsets from its anchors are often negative, and their corners are in no order.
    is_decoded = table.min(initial=0) >= 0 and table.max(initial=0) <= 1
    is_decoded &= bool((boxes[:, 2:] >= boxes[:, :2]).all()) and names[0] != "pred_boxes"
    if (is_decoded or given == "ssd") and width > 1 and count in (None, width, width - 1):
        in_pixels = bool(np.abs(boxes).max(initial=0) > _MAX_SHARE)
        found.append(BoxLayout("ssd", names[0], scores, width - 1, in_pixels=in_pixels))
    if names[0] == "pred_boxes" or given:
        if count in (None, width - 1):
            found.append(BoxLayout("detr", names[0], scores, width - 1))
        if count in (None, width):
            found.append(BoxLayout("rt-detr", names[0], scores, width))
    return found


def _single(name: str, table: Array, count: int | None, given: str | None) -> list[BoxLayout]:
    """Return those of YOLO's layouts that fit a single output."""
    found: list[BoxLayout] = []
    forms: tuple[tuple[BoxFormat, bool], ...] = (
        ("yolov5", False),
        ("yolov8", True),
        ("yolov8", False),
    )
    for box_format, has_columns in forms:
        rows, leading = table.T if has_columns else table, _LEADING[box_format]
        own, chances = rows.shape[1] - leading, rows[:, 4:]
        # Without the number of classes, only the usual orientation can be told by its shape.
        is_usual = has_columns == (box_format == "yolov8")
        fits = (
            own == count if count else own > 0 and len(rows) > rows.shape[1] and (is_usual or given)
        )
        is_scores = chances.min(initial=0) >= 0 and chances.max(initial=0) <= 1
        if fits and (given or is_scores) and all(other.format != box_format for other in found):
            found.append(BoxLayout(box_format, name, None, own, has_columns, _is_in_pixels(rows)))
    if table.shape[1] == _END_TO_END_WIDTH and (given or _has_class_indices(table)):
        # A sigmoid does not give exactly 0 for every box.
        found = found if given or table[:, 5].any() else []
        found.append(BoxLayout("end-to-end", name, in_pixels=_is_in_pixels(table)))
    return found


def _is_in_pixels(rows: Array) -> bool:
    return not 0 < np.abs(rows[:, :4]).max(initial=0) <= _MAX_SHARE


def _has_class_indices(table: Array) -> bool:
    return bool((table[:, 5] % 1 == 0).all() and table[:, 4].max(initial=0) <= 1)
