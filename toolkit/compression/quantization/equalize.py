"""Cross-layer equalization of the channels that share one int8 scale. Float outputs stay the same.

A channel of small values beside one of large values gets few of the 256 levels. So it is scaled up
in the layers that write it, and down again in those that read it.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from toolkit.compression.calibration.context import CalibrationContext
from toolkit.compression.pruning.groups import find_groups
from toolkit.graph.layers import Floats, Layer
from toolkit.graph.nodes import name_of
from toolkit.graph.runtime import Subgraph

_SAMPLES = 64
# All the way (1) would suit the activations best, but would spread the consumers' weights instead.
_STRENGTH = 0.5
_MAX_GAIN = 16
_RARE_SHARE = 0.25


def equalize(context: CalibrationContext) -> None:
    """Equalize the channels between the convolutions of the context's model."""
    groups = [
        group
        for group in find_groups(context.model, depthwise=True)
        if group.is_homogeneous and all(layer.is_conv for layer in group.producers)
    ]
    peaks = _peaks(
        context, [name_of(layer.source) for group in groups for layer in group.consumers]
    )
    for group in groups:
        own = [peaks[name_of(layer.source)] for layer in group.consumers]
        if dense := [layer for layer in group.consumers if not layer.is_depthwise]:
            gains = channel_gains(dense, own)
        else:
            # Each channel of a depthwise convolution has its own weight scale, so this is free.
            gains = 1 / np.maximum(_relative(np.max(own, axis=0)), 1 / _MAX_GAIN)
        for layer in group.producers:
            layer.write(layer.matrix() * gains[:, None], layer.offsets() * gains)
        for layer in group.consumers:
            undone = gains[:, None] if layer.is_depthwise else gains.repeat(layer.window)
            layer.write(layer.matrix() / undone, layer.offsets())


def channel_gains(consumers: Sequence[Layer], peaks: Sequence[Floats]) -> Floats:
    """Return a gain for each channel, given its `peaks` in the tensors that `consumers` read."""
    magnitudes = np.max([_relative(own) for own in peaks], axis=0)
    columns = (
        _relative(np.abs(layer.matrix())).reshape(layer.outputs, len(magnitudes), -1)
        for layer in consumers
    )
    weight_sizes = np.max([_relative(np.sqrt(np.mean(c**2, axis=(0, 2)))) for c in columns], axis=0)
    gains = (
        np.maximum(weight_sizes, 1e-3) ** (1 - _STRENGTH)
        / np.maximum(magnitudes, 1e-3) ** _STRENGTH
    )
    # No channel may come out larger than the largest was.
    capped: Floats = np.minimum(gains / max((gains * magnitudes).max(), 1e-6), _MAX_GAIN)
    return capped


def _relative(values: Floats) -> Floats:
    shares: Floats = values / np.maximum(values.max(axis=-1, keepdims=True), 1e-30)
    return shares


def _peaks(context: CalibrationContext, names: list[str]) -> dict[str, Floats]:
    """For each channel of these tensors, return a magnitude that few samples exceed."""
    subgraph = Subgraph(context.model, context.typical, names)
    found: dict[str, list[Floats]] = {name: [] for name in names}
    for inputs in islice(context.inputs(), _SAMPLES):
        for name, value in subgraph(inputs).items():
            others = (0, *range(2, value.ndim))
            found[name].append(np.maximum(value.max(axis=others), -value.min(axis=others)))
    return {name: _usual_peaks(np.array(rows)) for name, rows in found.items()}


def _usual_peaks(by_sample: Floats) -> Floats:
    peaks = np.maximum(np.quantile(by_sample, 0.97, axis=0), by_sample.max(axis=0) / 2)
    # Too little is known of a channel that is nearly always zero. It may be large when it fires.
    is_rare = np.mean(by_sample > 0, axis=0) < _RARE_SHARE
    usual: Floats = np.where(is_rare, peaks.max(), peaks)
    return usual
