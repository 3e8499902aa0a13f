"""A float model that is ready to be compressed, with the data that guides the compression."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from toolkit.backends import Tensors
from toolkit.bundle import Bundle
from toolkit.compression.calibration.activation_cache import InputBatches
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.costs import count_flops
from toolkit.graph.layers import Indices, Layer, give_layers_own_parameters
from toolkit.graph.optimizations.folding import load_simplified
from toolkit.graph.runtime import shape_of, trace_shapes

# Rows from one sample resemble each other, so a few images are never enough, however large.
_MIN_SAMPLES = 48
# The mean length of inputs that vary in length is estimated from this many.
_LENGTH_SAMPLES = 256


@dataclass(frozen=True)
class RowSampling:
    """How many samples a layer is measured on, and the share of their rows that it keeps."""

    samples: int
    share: float

    def rows(self, count: int, random: np.random.Generator) -> Indices:
        return np.flatnonzero(random.random(count) < self.share)


class CalibrationContext:
    """A Bundle's float model, with its shapes traced on a typical calibration sample."""

    def __init__(self, bundle: Bundle, calibration: Calibration) -> None:
        self.bundle, self.calibration = bundle, calibration
        self.model = load_simplified(bundle.model_path)
        give_layers_own_parameters(self.model)
        self.typical = self._typical_input()
        trace_shapes(self.model, self.typical)
        self.flops = max(count_flops(self.model), 1)

    def inputs(self) -> Iterator[Tensors]:
        return self.calibration.inputs(self.bundle)

    def batches(self, start: int = 0, stop: int | None = None) -> InputBatches:
        info = self.bundle.info
        stackable = info.fixed_batch is None and all(s.batch_axis == 0 for s in info.inputs)
        return InputBatches(islice(self.inputs(), start, stop), stackable)

    def affordable_samples(self, flops: float) -> int:
        """Return how many of the samples can pass through the model for so many operations."""
        samples = int(self.calibration.effort * flops / self.flops)
        return min(max(samples, _MIN_SAMPLES), self.calibration.count)

    def row_sampling(self, layer: Layer, rows: float, at_least: int, at_most: int) -> RowSampling:
        """Plan to take about so many `rows`, from a number of samples within these limits."""
        each = layer.row_count(shape_of(layer.result))
        samples = min(max(math.ceil(rows / each), at_least, _MIN_SAMPLES), at_most)
        return RowSampling(samples, rows / (each * samples))

    def _typical_input(self) -> Tensors:
        """Return a sample of about the mean size. Only sequences of ids differ in size."""
        varies = any(s.free_axes and s.dtype.startswith("int") for s in self.bundle.info.inputs)
        few = list(islice(self.inputs(), _LENGTH_SAMPLES if varies else 1))
        sizes = np.array([sum(value.size for value in row.values()) for row in few])
        return few[int(np.abs(sizes - sizes.mean()).argmin())]
