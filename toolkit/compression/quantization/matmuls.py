"""Fixed int8 scales for what matrix products read, and the tensors that cannot bear one.

A transformer has a few huge values that steer its attention. Clipping them does far more harm than
their share of the squared error suggests, so these ranges clip nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from toolkit.compression.calibration.context import Subject
from toolkit.compression.quantization.equalize import channel_gains
from toolkit.graph.index import Graph
from toolkit.graph.layers import Floats, Layer, find_layers
from toolkit.graph.subgraphs import Part

# New inputs go somewhat past the extremes of any sample.
_HEADROOM = 1.25
# A channel that was quiet in the sample may just not have had its turn, so only the loudest count.
_QUIET_SHARE = 0.75
_SAMPLES, _ROWS_A_SAMPLE = 24, 16
# Rounding noise, as a share of the variance that a typical row gives the readers.
_MAX_NOISE = 0.02


def extremes(values: Iterable[Floats]) -> Floats:
    """The lowest and the highest value of each channel, as two rows."""
    found = np.zeros((2, 1), np.float32)
    for value in values:
        rows = value.reshape(-1, value.shape[-1])
        found = np.stack([np.minimum(found[0], rows.min(0)), np.maximum(found[1], rows.max(0))])
    return found


def evened(graph: Graph, readers: Sequence[Layer], ends: Floats) -> tuple[Floats, float, float]:
    """The gain for each channel, and the range to hold them all in."""
    peaks = np.abs(ends).max(axis=0)
    gains = channel_gains(graph, readers, [np.maximum(peaks, np.quantile(peaks, _QUIET_SHARE))])
    return gains, _HEADROOM * float((ends * gains).min()), _HEADROOM * float((ends * gains).max())


def _rounding_noise(subject: Subject) -> dict[str, float]:
    graph, readers = subject.graph, defaultdict(list)
    for layer in find_layers(graph):
        if not layer.is_conv:
            readers[layer.source].append(layer)
    part, random = Part(graph, subject.typical, readers), np.random.default_rng(0)
    ends, rows = defaultdict(list), defaultdict(list)
    for inputs in islice(subject.inputs(), _SAMPLES):
        for name, value in part(inputs).items():
            ends[name].append(extremes([value]))
            rows[name].append(random.choice(value.reshape(-1, value.shape[-1]), _ROWS_A_SAMPLE))
    noise = {}
    for name, layers in readers.items():
        gains, low, high = evened(graph, layers, extremes(ends[name]))
        matrix = np.concatenate([layer.matrix(graph) for layer in layers])
        outputs = np.concatenate(rows[name]) @ matrix.T
        signal = np.median(((outputs - np.median(outputs, axis=0)) ** 2).sum(axis=1))
        rounding = ((high - low) / 255) ** 2 / 12 * ((matrix / gains) ** 2).sum()
        noise[name] = float(rounding / (signal + 1e-30))
    return noise


def sensitive_inputs(subject: Subject) -> set[str]:
    """Those in which a few rows are so loud that one scale would drown the others."""
    return {name for name, noise in _rounding_noise(subject).items() if noise > _MAX_NOISE}
