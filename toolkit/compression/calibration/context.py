"""A float model made ready to be changed, with the data that guides the change."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from toolkit.backends import Tensors
from toolkit.bundle import Bundle
from toolkit.compression.calibration.activation_cache import Samples
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.costs import count_flops
from toolkit.graph.index import Graph
from toolkit.graph.layers import Indices, Layer, own_parameters
from toolkit.graph.onnx_files import read_model
from toolkit.graph.optimizations.streamline import simplified
from toolkit.graph.subgraphs import shapes_in

# Rows from one sample resemble each other, so a few photos are never enough, however large.
_MIN_SAMPLES = 48


@dataclass(frozen=True)
class Draw:
    """How many samples a layer is measured on, and the share of their rows that it keeps."""

    samples: int
    share: float

    def rows(self, count: int, random: np.random.Generator) -> Indices:
        return np.flatnonzero(random.random(count) < self.share)


class Subject:
    def __init__(self, bundle: Bundle, calibration: Calibration) -> None:
        self.bundle, self.calibration = bundle, calibration
        self.model = simplified(read_model(bundle.model_path))
        own_parameters(self.model)
        self.graph = Graph(self.model)
        self.typical = self._typical_input()
        self.shapes = shapes_in(self.graph, self.typical)
        self.flops = max(count_flops(self.graph, self.shapes), 1)

    def inputs(self) -> Iterator[Tensors]:
        return self.calibration.inputs(self.bundle)

    def samples(self, start: int = 0, stop: int | None = None) -> Samples:
        info = self.bundle.info
        stackable = info.fixed_batch is None and all(s.batch_axis == 0 for s in info.inputs)
        return Samples(islice(self.inputs(), start, stop), stackable)

    def affordable(self, flops: float) -> int:
        """How many of the samples can pass through the model for so many operations."""
        return min(
            max(int(self.calibration.effort * flops / self.flops), _MIN_SAMPLES),
            self.calibration.count,
        )

    def draw(self, layer: Layer, rows: float, at_least: int, at_most: int) -> Draw:
        """About so many `rows`, from a number of samples within these limits."""
        each = layer.row_count(self.shapes[layer.result])
        samples = min(max(math.ceil(rows / each), at_least, _MIN_SAMPLES), at_most)
        return Draw(samples, rows / (each * samples))

    def _typical_input(self) -> Tensors:
        """A sample of about the mean size."""
        few = list(islice(self.inputs(), 256 if self.bundle.info.text else 1))
        sizes = np.array([sum(value.size for value in row.values()) for row in few])
        return few[int(np.abs(sizes - sizes.mean()).argmin())]
