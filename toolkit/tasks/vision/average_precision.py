"""COCO's mean average precision, in a form that can be worked out again for resampled photos.

pycocotools gives the same figures, but takes seconds for each, and an interval needs thousands.
"""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.tasks.common.task import SampleScores
from toolkit.tasks.vision.boxes import Array, Detections, overlaps

IOUS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
# So many detections of one class count in one photo.
_MAX_COUNTED = 100
_MISS, _HIT, _IGNORED = 0, 1, 2


@dataclass(frozen=True)
class Objects:
    boxes: Array
    classes: Array
    # A crowd may take any number of detections. Those on any ignored object do not count.
    is_crowd: Array
    is_ignored: Array


class Matches:
    """Every detection in some photos, with its outcome at each IoU."""

    def __init__(self, photos: Iterable[tuple[Detections, Objects]]) -> None:
        parts, outcomes, objects, digests = [], [], [], []
        for photo, (found, truth) in enumerate(photos):
            counted, own = _matched(found, truth)
            parts.append(
                np.column_stack([counted.classes, counted.scores, np.full(len(own), photo)])
            )
            outcomes.append(own)
            objects += [(photo, category) for category in truth.classes[~truth.is_ignored].tolist()]
            digests.append(zlib.crc32(parts[-1].tobytes() + own.tobytes()))
        table = np.concatenate(parts)
        order = np.lexsort((-table[:, 1], table[:, 0]))
        self._classes, self._photos = table[order, 0].astype(int), table[order, 2].astype(int)
        self._outcomes = np.concatenate(outcomes)[order]
        self._objects = np.array(objects, int).reshape(-1, 2)
        # The digest lets two models with the same detections be told from two that merely tie.
        self._rows = np.column_stack([np.arange(len(digests)), digests])

    def scores(self, ious: int) -> SampleScores:
        """Return the mean average precision over the first `ious` of IOUS."""
        levels, places = np.nonzero(self._outcomes[:, :ious].T)
        categories = self._classes[places]
        is_hit, photos = self._outcomes[places, levels] == _HIT, self._photos[places]
        # A group is one class at one IoU, and lists its detections that are not misses.
        is_first = np.diff(levels * (categories.max(initial=0) + 1) + categories, prepend=-1) != 0
        groups = np.cumsum(is_first) - 1
        starts, class_starts = (
            np.flatnonzero(is_first)[groups],
            self._classes.searchsorted(categories),
        )
        size = max(categories.max(initial=0), self._objects[:, 1].max(initial=0)) + 1

        def so_far(values: Array, first: Array, last: Any) -> Array:
            sums = np.concatenate([[0], np.cumsum(values)])
            return np.asarray(sums[1:][last] - sums[first])

        def overall(rows: Array) -> float:
            weights = np.bincount(rows[:, 0], minlength=len(self._rows))
            totals = np.bincount(self._objects[:, 1], weights[self._objects[:, 0]], size)
            if not totals.any():
                return overall(self._rows) if len(self._objects) else 1.0
            hits = so_far(weights[photos] * is_hit, starts, slice(None))
            ignored = so_far(weights[photos] * ~is_hit, starts, slice(None))
            counted = so_far(weights[self._photos], class_starts, places) - ignored
            # The offset keeps each group's running maximum from reaching the group before it.
            lowered = hits / np.maximum(counted, 1) - 2 * groups
            precisions = np.maximum.accumulate(lowered[::-1])[::-1] + 2 * groups
            reached = _RECALLS.searchsorted(hits / np.maximum(totals[categories], 1), "right")
            gained = np.where(is_first, reached, np.diff(reached, prepend=0))
            return float(precisions @ gained / (len(_RECALLS) * ious * np.count_nonzero(totals)))

        return SampleScores(self._rows, overall)


def _matched(found: Detections, truth: Objects) -> tuple[Detections, Array]:
    """Return the detections that count, and a row of outcomes for each."""
    found = found[np.lexsort((-found.scores, found.classes))]
    found = found[
        np.arange(len(found.classes)) - found.classes.searchsorted(found.classes) < _MAX_COUNTED
    ]
    outcomes = np.full((len(found.classes), len(IOUS)), _MISS, np.int8)
    ious = overlaps(found.boxes, truth.boxes, truth.is_crowd) * (
        found.classes[:, None] == truth.classes
    )
    for row, outcome in _assigned(ious, truth):
        outcomes[row] = outcome
    return found, outcomes


def _assigned(ious: Array, truth: Objects) -> Iterator[tuple[int, Array]]:
    """Give each detection in turn the free object that it overlaps most, at every IoU at once."""
    is_taken, levels = np.zeros((len(IOUS), ious.shape[1]), bool), np.arange(len(IOUS))
    for row in np.flatnonzero(ious.max(axis=1, initial=0) >= IOUS[0]).tolist():
        is_free = (ious[row] >= IOUS[:, None]) & (~is_taken | truth.is_crowd)
        is_real = is_free & ~truth.is_ignored
        is_hit, is_any = is_real.any(axis=1), is_free.any(axis=1)
        choices = np.where(is_hit[:, None], is_real, is_free) * ious[row]
        # Of equal overlaps, pycocotools takes the last.
        best = ious.shape[1] - 1 - choices[:, ::-1].argmax(axis=1)
        is_taken[levels[is_any], best[is_any]] = True
        yield row, np.where(is_hit, _HIT, np.where(is_any, _IGNORED, _MISS))
