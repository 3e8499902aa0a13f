"""The data that a user calibrates on, and the activation ranges that come of it."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import onnx
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.loading import blaming_the_model
from toolkit.backends.shapes import conform
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, count_arrays, holds_arrays, read_arrays
from toolkit.data.arrays import unread_arrays
from toolkit.errors import InputError
from toolkit.files import file_digest, value_digest
from toolkit.optimize.graph import Graph
from toolkit.optimize.parts import Part
from toolkit.tasks import task_of
from toolkit.tasks.engine import fit_batch

# More would cost time and gain little. A text brings far fewer rows than a photo.
MAX_SAMPLES, MAX_TEXTS = 1000, 6000
_MIN_TO_JOIN, _SHORT_TEXT = 200, 80

# The top 16 bits of a float32 are a bin under 1% wide, whatever the tensor's range. So one pass
# is enough, nothing but counts is kept, and the order of the samples cannot matter.
_BINS = 1 << 16
_BIN_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << 16) | 0x8000).view(np.float32)
_BIN_CENTRES[[0, _BINS // 2]] = 0
_CLIP_SHARES = np.geomspace(0.03, 1, 60)
# New inputs go somewhat past the extremes of any sample.
_HEADROOM = 1.1


@dataclass(frozen=True)
class Calibration:
    path: Path
    count: int
    # None for ready-made arrays.
    examples: Examples | None = None
    # How many of the user's samples went into them.
    drawn: int = 0
    # Scales the work that pruning and fitting put in.
    effort: float = 1.0

    def __str__(self) -> str:
        return f"{self.drawn or self.count:,} samples of {self.path.name}"

    def first(self, count: int) -> "Calibration":
        return replace(self, count=count, drawn=0) if count < self.count else self

    def digest(self, bundle: Bundle) -> str:
        if (own := self.examples) is None:
            files = sorted(self.path.rglob("*.npz")) if self.path.is_dir() else [self.path]
            return value_digest([self.count, *map(file_digest, files)])
        if bundle.info.text:
            return value_digest([self.count, own.inputs, own.pairs, *sorted(own.options.items())])
        return value_digest([self.count, *task_of(bundle).digests(own)])

    def inputs(self, bundle: Bundle) -> Iterator[Tensors]:
        """One sample at a time. Any first few are a fair draw, except from arrays."""
        if self.examples is None:
            rows: Iterable[Tensors] = read_arrays(self.path, bundle.info.inputs)
        else:
            rows = task_of(bundle).singly(self.examples.shuffled())
        return (
            conform(bundle.info, fit_batch(bundle.info, tensors))
            for tensors in islice(rows, self.count)
        )


def sample_limit(bundle: Bundle) -> int:
    return MAX_TEXTS if bundle.info.text else MAX_SAMPLES


def read_calibration(path: Path, bundle: Bundle, columns: Columns) -> Calibration:
    if holds_arrays(path):
        if warning := unread_arrays(path, bundle.info.inputs):
            progress.warn(warning)
        return Calibration(path, min(count_arrays(path), MAX_SAMPLES))
    examples = task_of(bundle).read(path, columns)
    return calibration_of(examples, bundle)


def calibration_of(examples: Examples, bundle: Bundle) -> Calibration:
    drawn = examples.sample(sample_limit(bundle))
    used = _joined(drawn) if bundle.info.text else drawn
    return Calibration(examples.source, len(used), used, len(drawn))


def _joined(texts: Examples) -> Examples:
    """Short texts in pairs. Alone, each tends to have a sure answer, which hides any damage."""
    inputs = texts.shuffled().inputs
    if texts.pairs or len(inputs) < _MIN_TO_JOIN or fmean(map(len, inputs)) > _SHORT_TEXT:
        return texts
    joined = tuple(" ".join(inputs[i : i + 2]) for i in range(0, len(inputs), 2))
    return Examples(texts.source, joined, options=texts.options)


def measure_ranges(
    model: onnx.ModelProto,
    names: Sequence[str],
    inputs: Iterable[Tensors],
    count: int,
    unclipped: Container[str] = (),
) -> dict[str, tuple[float, float]]:
    """Stream `inputs` through the float model, and choose a range for each named tensor."""
    with progress.step("Calibrating", count) as advance, blaming_the_model("calibrate"):
        found = histograms(model, names, inputs, advance)
    return {name: range_in(name, own, name in unclipped) for name, own in found.items()}


def histograms(
    model: onnx.ModelProto,
    names: Sequence[str],
    inputs: Iterable[Tensors],
    advance: Callable[[], object] = lambda: None,
) -> dict[str, NDArray[np.int64]]:
    counts = {name: np.zeros(_BINS, np.int64) for name in names}
    part = None
    for tensors in inputs:
        part = part or Part(Graph(model), tensors, names)
        for name, value in part(tensors).items():
            counts[name] += _histogram(value)
        advance()
    return counts


def range_of(
    name: str, values: Iterable[NDArray[np.float32]], is_unclipped: bool
) -> tuple[float, float]:
    return range_in(name, sum(map(_histogram, values), np.zeros(_BINS, np.int64)), is_unclipped)


def _histogram(value: NDArray[np.float32]) -> NDArray[np.int64]:
    return np.bincount(value.view(np.uint32).ravel() >> 16, None, _BINS)


def range_in(name: str, histogram: NDArray[np.int64], is_unclipped: bool) -> tuple[float, float]:
    """The whole range, or else the one with the least squared error of clipping plus rounding."""
    filled = np.flatnonzero(histogram)
    if not np.isfinite(_BIN_CENTRES[filled]).all():
        raise InputError(
            f"The calibration data makes the tensor {name!r} infinite or NaN.",
            "Check the data and its preprocessing.",
        )
    values, counts = _BIN_CENTRES[filled].astype(np.float64), histogram[filled]
    if is_unclipped:
        return _HEADROOM * values.min(initial=0), _HEADROOM * values.max(initial=0)
    highs = _CLIP_SHARES[:, None] * values.max(initial=0)
    lows = _CLIP_SHARES[:, None] * values.min(initial=0)
    above = np.maximum(values - highs, 0) ** 2 @ counts
    below = np.maximum(lows - values, 0) ** 2 @ counts
    rounding = counts[values != 0].sum() * ((highs - lows.T) / 255) ** 2 / 12
    error = above[:, None] + below + rounding
    high, low = np.unravel_index(error.argmin(), error.shape)
    return float(f"{lows[low, 0]:.5g}"), float(f"{highs[high, 0]:.5g}")
