"""The range of values that an activation's 256 levels cover, chosen from a histogram."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.compression.jobs import Ranges
from toolkit.errors import InputError
from toolkit.graph.runtime import Subgraph

Histogram = NDArray[np.int64]
# What a range may leave out: whatever lowers the squared error, whatever lowers the cubed error
# (which spares rare peaks), only far outliers, or nothing.
Clipping = Literal["free", "sparing", "outliers", "none"]

# The top 16 bits of a float32 are a bin under 1% wide, whatever the tensor's range. So one pass
# is enough, nothing but counts is kept, and the order of the samples cannot matter.
_BINS = 1 << 16
_BIN_EDGES = (np.arange(_BINS, dtype=np.uint32) << 16).view(np.float32)
_BIN_CENTRES = (_BIN_EDGES.view(np.uint32) | 0x8000).view(np.float32)
_BIN_CENTRES[[0, _BINS // 2]] = 0
_CLIP_SHARES = np.geomspace(0.03, 1, 60)
# New inputs go somewhat past the extremes of any sample.
_HEADROOM = 1.1
# Outliers are far if they make the range this many times as wide.
_FAR = 3
_PIXEL_LEVELS = range(200, 257)


@dataclass(frozen=True)
class RangeRule:
    """How one tensor's range is chosen."""

    clipping: Clipping = "free"
    # Lower values are all the same to the tensor's consumers.
    floor: float = -math.inf


def measure_ranges(
    model: ir.Model, tensors: Mapping[str, RangeRule], inputs: Iterable[Tensors], count: int
) -> Ranges:
    """Stream `inputs` through the float model, and choose a range for each of the `tensors`."""
    with progress.step("Calibrating", count) as advance, blaming_the_model("calibrate"):
        found = histograms(model, list(tensors), inputs, advance)
    return {name: choose_range(name, own, tensors[name]) for name, own in found.items()}


def histograms(
    model: ir.Model,
    names: Sequence[str],
    inputs: Iterable[Tensors],
    advance: Callable[[], object] = lambda: None,
) -> dict[str, Histogram]:
    counts = {name: np.zeros(_BINS, np.int64) for name in names}
    subgraph = None
    for tensors in inputs if names else ():
        subgraph = subgraph or Subgraph(model, tensors, names)
        for name, value in subgraph(tensors).items():
            counts[name] += _histogram(value)
        advance()
    return counts


def histogram_of(values: Iterable[NDArray[np.float32]]) -> Histogram:
    return sum(map(_histogram, values), np.zeros(_BINS, np.int64))


def _histogram(value: NDArray[np.float32]) -> Histogram:
    return np.bincount(value.view(np.uint32).ravel() >> 16, None, _BINS)


def choose_range(name: str, histogram: Histogram, rule: RangeRule) -> tuple[float, float]:
    filled = np.flatnonzero(histogram)
    if not np.isfinite(_BIN_CENTRES[filled]).all():
        raise InputError(
            f"The calibration data makes the tensor {name!r} infinite or NaN.",
            "Check the data and its preprocessing.",
        )
    has_gaps = np.count_nonzero(np.diff(filled) > 1) > len(filled) / 4
    if len(filled) in _PIXEL_LEVELS and has_gaps and histogram.sum() > 100 * len(filled):
        # These are 8-bit pixels. With their own extremes as the range, none is rounded.
        return float(_BIN_EDGES[filled].min(initial=0)), float(_BIN_EDGES[filled].max(initial=0))
    values = np.maximum(_BIN_CENTRES[filled].astype(np.float64), rule.floor)
    whole = float(_HEADROOM * values.min(initial=0)), float(_HEADROOM * values.max(initial=0))
    if rule.clipping == "none":
        return whole
    if rule.clipping == "sparing":
        return _with_least_error(values, histogram[filled], whole, 3)
    extremes = values.min(initial=0), values.max(initial=0)
    low, high = _with_least_error(values, histogram[filled], extremes, 2)
    is_near = whole[1] - whole[0] < _FAR * (high - low)
    return whole if rule.clipping == "outliers" and is_near else (low, high)


def _with_least_error(
    values: NDArray[np.float64], counts: Histogram, widest: tuple[float, float], power: int
) -> tuple[float, float]:
    """Return the range with the least error of clipping plus rounding, each raised to `power`."""
    lows, highs = (_CLIP_SHARES[:, None] * end for end in widest)
    above = np.maximum(values - highs, 0) ** power @ counts
    below = np.maximum(lows - values, 0) ** power @ counts
    rounding = counts[values != 0].sum() * ((highs - lows.T) / 255 / 2) ** power / (power + 1)
    error = above[:, None] + below + rounding
    high, low = np.unravel_index(error.argmin(), error.shape)
    return float(f"{lows[low, 0]:.5g}"), float(f"{highs[high, 0]:.5g}")
