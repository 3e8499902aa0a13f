"""The data that a user calibrates on, and the activation ranges that come of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Settings, Tensors
from toolkit.backends.loading import blaming_the_model
from toolkit.backends.onnxruntime import open_session
from toolkit.backends.shapes import conform
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, count_arrays, read_arrays
from toolkit.errors import InputError
from toolkit.files import file_digest, value_digest
from toolkit.hardware import default_threads, detect
from toolkit.tasks import task_of
from toolkit.tasks.classify import fit_batch

# Ranges have settled long before this many samples.
MAX_SAMPLES = 1000

# The top 16 bits of a float32 are a bin under 1% wide, whatever the tensor's range. So one pass
# is enough, nothing but counts is kept, and the order of the samples cannot matter.
_BINS = 1 << 16
_BIN_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << 16) | 0x8000).view(np.float32)
_BIN_CENTRES[[0, _BINS // 2]] = 0
_CLIP_SHARES = np.geomspace(0.03, 1, 60)


@dataclass(frozen=True)
class Calibration:
    path: Path
    count: int
    # None for ready-made arrays.
    examples: Examples | None = None

    def digest(self, bundle: Bundle) -> str:
        if self.examples is None:
            files = sorted(self.path.rglob("*.npz")) if self.path.is_dir() else [self.path]
        elif bundle.info.image:
            files = list(map(Path, self.examples.inputs))
        else:
            return value_digest([self.examples.inputs, self.examples.pairs])
        return value_digest([file_digest(file) for file in files])

    def inputs(self, bundle: Bundle) -> Iterator[Tensors]:
        if self.examples is None:
            rows: Iterable[Tensors] = islice(read_arrays(self.path), self.count)
        else:
            rows = (tensors for _, tensors in task_of(bundle).batches(self.examples, 1))
        return (conform(bundle.info, fit_batch(bundle.info, tensors)) for tensors in rows)


def read_calibration(path: Path, bundle: Bundle, columns: Columns) -> Calibration:
    if path.suffix == ".npz" or (path.is_dir() and any(path.glob("*.npz"))):
        return Calibration(path, min(count_arrays(path), MAX_SAMPLES))
    examples = task_of(bundle).read(path, columns).sample(MAX_SAMPLES)
    return Calibration(path, len(examples), examples)


def measure_ranges(
    model: onnx.ModelProto, names: Sequence[str], inputs: Iterable[Tensors], count: int
) -> dict[str, tuple[float, float]]:
    """Stream `inputs` through the float model, and choose a range for each named tensor."""
    known = {value.name for value in (*model.graph.input, *model.graph.output)}
    own_outputs = len(model.graph.output)
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in known)
    watched = model.SerializeToString()
    del model.graph.output[own_outputs:]

    counts = {name: np.zeros(_BINS, np.int64) for name in names}
    with progress.step("Calibrating", count) as advance, blaming_the_model("calibrate"):
        session = open_session(watched, Settings(default_threads(detect())))
        del watched
        for tensors in inputs:
            values = {**tensors, **session.infer(tensors)}
            for name, histogram in counts.items():
                histogram += np.bincount(values[name].view(np.uint32).ravel() >> 16, None, _BINS)
            advance()
    return {name: _least_error_range(name, histogram) for name, histogram in counts.items()}


def _least_error_range(name: str, histogram: NDArray[np.int64]) -> tuple[float, float]:
    """The range with the least squared error: clipping's outside it, plus rounding's inside."""
    filled = np.flatnonzero(histogram)
    if not np.isfinite(_BIN_CENTRES[filled]).all():
        raise InputError(
            f"The calibration data makes the tensor {name!r} infinite or NaN.",
            "Check the data and its preprocessing.",
        )
    values, counts = _BIN_CENTRES[filled].astype(np.float64), histogram[filled]
    highs = _CLIP_SHARES[:, None] * values.max(initial=0)
    lows = _CLIP_SHARES[:, None] * values.min(initial=0)
    above = np.maximum(values - highs, 0) ** 2 @ counts
    below = np.maximum(lows - values, 0) ** 2 @ counts
    rounding = counts[values != 0].sum() * ((highs - lows.T) / 255) ** 2 / 12
    error = above[:, None] + below + rounding
    high, low = np.unravel_index(error.argmin(), error.shape)
    return float(f"{lows[low, 0]:.5g}"), float(f"{highs[high, 0]:.5g}")
