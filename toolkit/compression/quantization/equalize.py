"""Evening out the channels that share one int8 scale. The float model's answers stay the same.

A quiet channel beside a loud one gets few of the 256 levels. So it is made louder in the layers
that write it, and quieter again in those that read it.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from toolkit.compression.calibration.context import Subject
from toolkit.compression.pruning.groups import find_groups
from toolkit.graph.index import Graph
from toolkit.graph.layers import Floats, Layer
from toolkit.graph.subgraphs import Part

_SAMPLES = 64
# All the way (1) would suit the activations best, but would spread the readers' weights instead.
_STRENGTH = 0.5
_MAX_GAIN = 16
_RARE_SHARE = 0.25


def equalize(subject: Subject) -> None:
    graph = subject.graph
    groups = [
        group
        for group in find_groups(graph, subject.shapes, depthwise=True)
        if group.is_homogeneous and all(layer.is_conv for layer in group.producers)
    ]
    peaks = _peaks(subject, [layer.source for group in groups for layer in group.consumers])
    for group in groups:
        own = [peaks[layer.source] for layer in group.consumers]
        if dense := [layer for layer in group.consumers if not layer.is_depthwise]:
            gains = channel_gains(graph, dense, own)
        else:
            # Each channel of a depthwise convolution has its own weight scale, so this is free.
            gains = 1 / np.maximum(_relative(np.max(own, axis=0)), 1 / _MAX_GAIN)
        for layer in group.producers:
            layer.write(graph, layer.matrix(graph) * gains[:, None], layer.offsets(graph) * gains)
        for layer in group.consumers:
            undone = gains[:, None] if layer.is_depthwise else gains.repeat(layer.window)
            layer.write(graph, layer.matrix(graph) / undone, layer.offsets(graph))


def channel_gains(graph: Graph, readers: Sequence[Layer], peaks: Sequence[Floats]) -> Floats:
    """For channels that reach these `peaks` in the tensors that `readers` read."""
    loudness = np.max([_relative(own) for own in peaks], axis=0)
    columns = (
        _relative(np.abs(layer.matrix(graph))).reshape(layer.outputs, len(loudness), -1)
        for layer in readers
    )
    reach = np.max([_relative(np.sqrt(np.mean(c**2, axis=(0, 2)))) for c in columns], axis=0)
    gains = np.maximum(reach, 1e-3) ** (1 - _STRENGTH) / np.maximum(loudness, 1e-3) ** _STRENGTH
    # No channel may come out louder than the loudest was.
    capped: Floats = np.minimum(gains / max((gains * loudness).max(), 1e-6), _MAX_GAIN)
    return capped


def _relative(values: Floats) -> Floats:
    shares: Floats = values / np.maximum(values.max(axis=-1, keepdims=True), 1e-30)
    return shares


def _peaks(subject: Subject, names: list[str]) -> dict[str, Floats]:
    """For each channel, a size that few samples pass."""
    part = Part(subject.graph, subject.typical, names)
    found: dict[str, list[Floats]] = {name: [] for name in names}
    for inputs in islice(subject.inputs(), _SAMPLES):
        for name, value in part(inputs).items():
            others = (0, *range(2, value.ndim))
            found[name].append(np.maximum(value.max(axis=others), -value.min(axis=others)))
    return {name: _usual_peaks(np.array(rows)) for name, rows in found.items()}


def _usual_peaks(by_sample: Floats) -> Floats:
    peaks = np.maximum(np.quantile(by_sample, 0.97, axis=0), by_sample.max(axis=0) / 2)
    # Too little is known of a channel that is nearly always zero. It may be loud when it fires.
    is_rare = np.mean(by_sample > 0, axis=0) < _RARE_SHARE
    usual: Floats = np.where(is_rare, peaks.max(), peaks)
    return usual
