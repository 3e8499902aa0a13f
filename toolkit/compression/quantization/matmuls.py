"""Fixed int8 scales for the inputs of matmuls, and the tensors that cannot bear one.

A transformer has a few huge values that steer its attention. Clipping them costs far more than
their share of the squared error suggests, so these ranges clip nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from toolkit.compression.calibration.context import CalibrationContext
from toolkit.compression.costs import node_flops
from toolkit.compression.quantization.equalize import channel_gains
from toolkit.compression.quantization.marks import MINOR
from toolkit.compression.quantization.per_row import is_int8_matmul
from toolkit.graph.layers import Floats, Layer, find_layers
from toolkit.graph.nodes import name_of
from toolkit.graph.runtime import Subgraph, shape_of

# New inputs go somewhat past the extremes of any sample.
_HEADROOM = 1.25
# A channel that was small in the samples may be large on other inputs, so only the largest count.
_SMALL_SHARE = 0.75
_SAMPLES, _ROWS_A_SAMPLE = 24, 16
# Rounding noise, as a share of the variance that a typical row gives the consumers.
_MAX_NOISE = 0.02
# The share of a convolutional model's operations that its smallest matmuls may do in float.
_MINOR_SHARE = 0.04


def keep_minor_matmuls_in_float(context: CalibrationContext) -> None:
    """Leave in float the smallest matmuls of a transformer that follows convolutions.

    DETR's decoder is a hundredth of its operations, and would cause most of its int8 error. A layer
    with one row, such as a classifier's head, is not minor: its time goes to reading its weights.
    """
    nodes = (node for node in context.model.graph if is_int8_matmul(node))
    on_tokens = (node for node in nodes if math.prod(shape_of(node.outputs[0])[1:-1]) > 1)
    left = _MINOR_SHARE * context.flops
    for node in sorted(on_tokens, key=node_flops):
        if (left := left - node_flops(node)) < 0:
            return
        node.doc_string = MINOR


def channel_extremes(values: Iterable[Floats]) -> Floats:
    """Return the lowest and the highest value of each channel, as two rows."""
    found = np.zeros((2, 1), np.float32)
    for value in values:
        rows = value.reshape(-1, value.shape[-1])
        found = np.stack([np.minimum(found[0], rows.min(0)), np.maximum(found[1], rows.max(0))])
    return found


def equalized_range(consumers: Sequence[Layer], ends: Floats) -> tuple[Floats, float, float]:
    """Return the gain for each channel, and the range that then holds them all."""
    peaks = np.abs(ends).max(axis=0)
    gains = channel_gains(consumers, [np.maximum(peaks, np.quantile(peaks, _SMALL_SHARE))])
    return gains, _HEADROOM * float((ends * gains).min()), _HEADROOM * float((ends * gains).max())


def _rounding_noise(context: CalibrationContext) -> dict[str, float]:
    consumers = defaultdict(list)
    for layer in find_layers(context.model):
        if not layer.is_conv:
            consumers[name_of(layer.source)].append(layer)
    subgraph, random = Subgraph(context.model, context.typical, consumers), np.random.default_rng(0)
    ends, rows = defaultdict(list), defaultdict(list)
    for inputs in islice(context.inputs(), _SAMPLES):
        for name, value in subgraph(inputs).items():
            ends[name].append(channel_extremes([value]))
            rows[name].append(random.choice(value.reshape(-1, value.shape[-1]), _ROWS_A_SAMPLE))
    noise = {}
    for name, layers in consumers.items():
        gains, low, high = equalized_range(layers, channel_extremes(ends[name]))
        matrix = np.concatenate([layer.matrix() for layer in layers])
        outputs = np.concatenate(rows[name]) @ matrix.T
        signal = np.median(((outputs - np.median(outputs, axis=0)) ** 2).sum(axis=1))
        rounding = ((high - low) / 255) ** 2 / 12 * ((matrix / gains) ** 2).sum()
        noise[name] = float(rounding / (signal + 1e-30))
    return noise


def sensitive_inputs(context: CalibrationContext) -> set[str]:
    """Name the inputs in which a few rows are so large that one scale would erase the others."""
    return {name for name, noise in _rounding_noise(context).items() if noise > _MAX_NOISE}
