"""Reducing one sample's output to a summary, which is as much as a comparison needs.

An output can be megabytes a sample, and the two models may run in different containers, so each
model's outputs are reduced to a few kilobytes where they are computed.
"""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from toolkit.bundle import OutputKind

_SAMPLED_VALUES, _MIN_POSITIONS, _MAX_CHANNELS = 2048, 4, 4096
# Scores are kept to 2% of their size, and those under the floor as 0.
_SCORE_FLOOR, _STEPS_AN_OCTAVE = 1 / 64, 32
# A class is sure where it leads the next by this share of the output's standard deviation.
_SURE_MARGIN = 0.05
# Beside a detector's scores, a class means something only where the score reaches this.
_OBJECT_SCORE = 0.3

# How much a position's class counts.
NOT_COUNTED, CLOSE_CALL, SURE = 0, 1, 2


@dataclass(frozen=True)
class Summary:
    """One part of one sample's output. Its arrays are compressed text, to travel as JSON."""

    channels: int
    positions: int
    packed_values: str = ""
    packed_scores: str = ""
    packed_classes: str = ""

    def values(self) -> NDArray[np.float64]:
        """Return the values at the sampled positions, with a row for each channel."""
        flat = _unpack(self.packed_values, np.float32).astype(np.float64)
        return flat.reshape(min(self.channels, _MAX_CHANNELS), -1) if flat.size else flat[:, None]

    def scores(self) -> NDArray[np.float32]:
        """Return every score, position by position."""
        steps = _unpack(self.packed_scores, np.int16)
        found = np.zeros(len(steps), np.float32)
        kept = np.flatnonzero(steps)
        found[kept] = _SCORE_FLOOR * np.exp2(steps[kept] / _STEPS_AN_OCTAVE)
        return found

    def classes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the class at each position, and how much it counts."""
        return np.divmod(_unpack(self.packed_classes, np.int64), 4)


def as_matrix(value: NDArray[Any], kind: OutputKind) -> NDArray[Any]:
    """Return the part of an output that `kind` describes, with a row for each channel."""
    if kind.axis is None or not -value.ndim <= kind.axis < value.ndim:
        return value.reshape(1, -1)
    moved = np.moveaxis(value, kind.axis, 0)[slice(*kind.channels or (None,))]
    return moved.reshape(len(moved), moved.size // max(len(moved), 1))


def summarize(value: NDArray[Any], kinds: Sequence[OutputKind], with_values: bool) -> list[Summary]:
    """Summarize each part of one output. Classes and scores need values only for their SNR."""
    if value.dtype.kind in "OSU":
        codes = [zlib.crc32(str(text).encode(errors="replace")) for text in value.ravel()]
        value = np.array(codes, np.int64).reshape(value.shape)
    matrices = [as_matrix(value, kind) for kind in kinds]
    scores = {
        index: _as_scores(matrices[index], kind)
        for index, kind in enumerate(kinds)
        if "scores" in (kind.kind, *kind.alternatives)
    }
    objects = [own.max(axis=0, initial=0) >= _OBJECT_SCORE for own in scores.values()]
    found = []
    for index, (kind, matrix) in enumerate(zip(kinds, matrices, strict=True)):
        readings = {kind.kind, *kind.alternatives}
        packed = {}
        if with_values or readings != {"classes"}:
            packed["packed_values"] = _pack(_subsample(matrix), np.float32)
        if index in scores:
            packed["packed_scores"] = _pack(_score_steps(scores[index].T), np.int16)
        if "classes" in readings:
            classes, weights = _as_classes(matrix, kind)
            if objects and index not in scores:
                weights = np.where(np.any(objects, axis=0), weights, NOT_COUNTED)
            packed["packed_classes"] = _pack(4 * classes + weights, np.int64)
        found.append(Summary(matrix.shape[0], matrix.shape[1], **packed))
    return found


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    scores: NDArray[Any] = 0.5 + 0.5 * np.tanh(0.5 * logits)
    return scores


def _as_scores(matrix: NDArray[Any], kind: OutputKind) -> NDArray[Any]:
    values = matrix.astype(np.float32, copy=False)
    return np.nan_to_num(sigmoid(values) if kind.is_logit else values, nan=0).clip(-1e15, 1e15)


def _score_steps(scores: NDArray[Any]) -> NDArray[np.int16]:
    steps, is_kept = np.zeros(scores.shape, np.int16), scores > _SCORE_FLOOR
    steps[is_kept] = np.rint(_STEPS_AN_OCTAVE * (np.log2(scores[is_kept]) - np.log2(_SCORE_FLOOR)))
    return steps


def _as_classes(matrix: NDArray[Any], kind: OutputKind) -> tuple[NDArray[Any], NDArray[Any]]:
    if matrix.dtype.kind != "f" and kind.axis is None:
        return matrix[0].astype(np.int64), np.full(matrix.shape[1], SURE)
    values = matrix.astype(np.float32, copy=False)
    if not values.size:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    if len(values) == 1:
        if not kind.is_logit and np.array_equal(values, np.rint(values)):
            return values[0].astype(np.int64), np.full(values.shape[1], SURE)
        # A lone score is the second of two classes.
        values = np.concatenate([np.full_like(values, 0 if kind.is_logit else 0.5), values])
    is_nan = np.isnan(values).any(axis=0)
    values = values.clip(-1e15, 1e15)
    best, top = values.argmax(axis=0), values.max(axis=0)
    margin = _SURE_MARGIN * np.nan_to_num(_subsample(values)).std()
    is_sure = (values >= top - margin).sum(axis=0) == 1
    return np.where(is_nan, -1, best), np.where(is_sure, SURE, CLOSE_CALL)


def _subsample(matrix: NDArray[Any]) -> NDArray[Any]:
    channels, positions = matrix.shape
    wanted = max(_SAMPLED_VALUES // max(channels, 1), _MIN_POSITIONS)
    return matrix[
        np.ix_(_spread_indices(channels, _MAX_CHANNELS), _spread_indices(positions, wanted))
    ]


@lru_cache(256)
def _spread_indices(total: int, wanted: int) -> NDArray[np.int64]:
    """Pick `wanted` of `total` indices. Even steps could all fall on one column of an image."""
    if total <= wanted:
        return np.arange(total)
    golden_steps = np.arange(wanted) * 0.6180339887498949 % 1
    return ((np.arange(wanted) + golden_steps) * (total / wanted)).astype(np.int64)


def _pack(array: NDArray[Any], dtype: DTypeLike) -> str:
    with np.errstate(over="ignore"):
        content = array.astype(dtype, copy=False).tobytes()
    return base64.b64encode(zlib.compress(content, 1)).decode()


def _unpack(text: str, dtype: DTypeLike) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)) if text else b"", dtype)
