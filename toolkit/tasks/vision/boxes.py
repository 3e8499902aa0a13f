"""Boxes as arrays: their overlaps, and non-maximum suppression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_DETECTIONS = 300
# Suppression starts from no more than this many of the best boxes.
_MAX_CANDIDATES = 10_000
_BLOCK = 256


@dataclass(frozen=True)
class Detections:
    # A row of xmin, ymin, xmax and ymax for each.
    boxes: Array
    scores: Array
    classes: Array

    def __getitem__(self, rows: Any) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows])

    def best_first(self) -> "Detections":
        return self[np.argsort(-self.scores, kind="stable")]


def corners(centred: Array) -> Array:
    """Convert rows of a centre, a width and a height."""
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def overlaps(boxes: Array, others: Array, is_crowd: Array | bool = False) -> Array:
    """Return each box's IoU with each other. With a crowd, it is the share of the box inside."""
    (x1, y1, x2, y2), (u1, v1, u2, v2) = boxes.T[:4, :, None], others.T[:4]
    width, height = np.minimum(x2, u2) - np.maximum(x1, u1), np.minimum(y2, v2) - np.maximum(y1, v1)
    shared, areas = np.maximum(width, 0) * np.maximum(height, 0), (x2 - x1) * (y2 - y1)
    unions = np.where(is_crowd, areas, areas + (u2 - u1) * (v2 - v1) - shared)
    return np.asarray(shared / np.maximum(unions, 1e-30))


def suppressed(found: Detections, iou: float) -> Detections:
    """Drop each box that overlaps a better one of its class by more than `iou`. Best come first."""
    found, kept = found.best_first()[:_MAX_CANDIDATES], list[int]()
    for start in range(0, len(found.scores), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(found.scores)))
        rivals = np.concatenate([np.array(kept, int), block])
        clashes = overlaps(found.boxes[rivals], found.boxes[block]) > iou
        clashes &= found.classes[rivals, None] == found.classes[block]
        is_out = np.asarray(clashes[: len(kept)].any(axis=0))
        for at, own in enumerate(clashes[len(kept) :]):
            if not is_out[at]:
                kept.append(start + at)
                is_out |= own
        if len(kept) >= MAX_DETECTIONS:
            break
    return found[kept[:MAX_DETECTIONS]]
