"""Refitting a changed model, layer by layer, to give what the float model gives.

Each layer sees the inputs that the changed layers before it really produce, so it also makes up
for their errors. With int8, its weights are then rounded, and its bias takes up the mean error.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from toolkit import progress
from toolkit.compression.calibration.activation_cache import ActivationCache
from toolkit.compression.calibration.context import CalibrationContext
from toolkit.compression.calibration.moments import Moments
from toolkit.compression.pruning.groups import residual_of
from toolkit.compression.quantization.folding import needless_biases
from toolkit.compression.quantization.marks import has_mark
from toolkit.compression.quantization.matmuls import channel_extremes, equalized_range
from toolkit.compression.quantization.per_row import is_int8_matmul
from toolkit.compression.quantization.ranges import choose_range, histogram_of
from toolkit.compression.quantization.static import QuantizationParameters, input_scale, min_scales
from toolkit.compression.quantization.weights import Rounded, round_with_gptq
from toolkit.graph.layers import Floats, Indices, Layer, as_layer, find_layers
from toolkit.graph.nodes import name_of, nodes_between, operand, set_constant

# The operations to spend on passing samples through the model, and on those that set ranges.
_FLOPS, _RANGE_FLOPS = 6e12, 1.2e12
_ROWS_PER_COLUMN, _MIN_ROWS = 16, 16384
# A row is an outlier if its error is this many times the median.
_OUTLIER = 2


@dataclass(frozen=True)
class Int8Fit:
    """What a refit needs to quantize the layers, and the weights that it rounds."""

    bits: int
    activations: Mapping[ir.Value, QuantizationParameters]
    # Filled in by `refit`.
    rounded: dict[ir.Value, Rounded] = field(default_factory=dict)


def refit(
    context: CalibrationContext, model: ir.Model, kept: Mapping[str, Indices], int8: Int8Fit | None
) -> None:
    """Change `model`'s initializers. `kept` has the outputs that its pruned layers keep."""
    fitter = _Fitter(context, model, kept, int8)
    layers = {layer.node: layer for layer in find_layers(model)}
    activations = int8.activations if int8 else {}
    with progress.step("Refitting layers", len(layers)) as advance:
        for node in model.graph:
            if (own := activations.get(node.outputs[0])) and own.has_gains:
                fitter.equalize(node, own)
            elif node.op_type == "QuantizeLinear" and (own := activations.get(operand(node, 0))):
                if not own.has_gains:
                    fitter.calibrate(name_of(operand(node, 0)), own)
            elif layer := layers.get(node):
                fitter.fit(layer)
                advance()


class _Fitter:
    def __init__(
        self,
        context: CalibrationContext,
        model: ir.Model,
        kept: Mapping[str, Indices],
        int8: Int8Fit | None,
    ) -> None:
        self._samples = 0
        self._context, self._graph, self._kept, self._int8 = context, model.graph, kept, int8
        inputs = context.batches()
        self._dense = ActivationCache(context.model, inputs)
        self._changed = ActivationCache(model, inputs)
        self._originals = {layer.name: layer for layer in find_layers(context.model)}
        self._unfitted = {layer.node for layer in find_layers(model)}
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._unbiased = needless_biases(context.model)
        self._random = np.random.default_rng(0)
        self._range_samples = context.affordable_samples(_RANGE_FLOPS)

    def equalize(self, gains_node: ir.Node, parameters: QuantizationParameters) -> None:
        """Set the gains before some matmuls' int8 input, and undo them in their weights."""
        (quantize,) = gains_node.successors()
        (dequantize,) = quantize.successors()
        layers = [layer for node in dequantize.successors() if (layer := as_layer(node))]
        source = name_of(operand(gains_node, 0))
        batches = self._changed.read([source], max(self._range_samples, self._samples))
        gains, low, high = equalized_range(layers, channel_extremes(own[source] for own in batches))
        parameters.set_range(low, high)
        set_constant(operand(gains_node, 1), gains.astype(np.float32))
        for layer in layers:
            layer.write(layer.matrix() / gains, layer.offsets())

    def calibrate(self, name: str, parameters: QuantizationParameters) -> None:
        batches = self._changed.read([name], self._range_samples)
        histogram = histogram_of(own[name] for own in batches)
        parameters.set_range(*choose_range(name, histogram, parameters.rule))

    def fit(self, layer: Layer) -> None:
        # A layer that is too sensitive for int8 cannot bear the errors of least squares either.
        if self._kept or not has_mark(layer.node, "float"):
            self._solve(layer, self._gather(layer))
        self._unfitted.remove(layer.node)

    def _solve(self, layer: Layer, moments: Moments) -> None:
        int8, matrix, scale = self._int8, moments.refitted(layer.matrix()), input_scale(layer.node)
        if int8 and (scale is not None or is_int8_matmul(layer.node)):
            floor = 0.0 if scale is None else min_scales(moments.offsets_for(matrix), scale)
            integers, scales = round_with_gptq(matrix, moments.damped(1e-2), int8.bits, floor)
            int8.rounded[layer.weights] = integers, scales
            matrix = integers * scales[:, None]
        offsets = moments.offsets_for(matrix)
        layer.write(matrix, np.zeros_like(offsets) if layer.name in self._unbiased else offsets)

    def _gather(self, layer: Layer) -> Moments:
        """Collect the statistics of the layer's inputs, and of the outputs that it should give."""
        context, original = self._context, self._originals[layer.name]
        rows_wanted = max(_ROWS_PER_COLUMN * layer.columns, _MIN_ROWS)
        limit = context.affordable_samples(_FLOPS)
        sampling = context.row_sampling(original, rows_wanted, self._samples, limit)
        self._samples, moments = sampling.samples, Moments()
        target, residual = self._target(original)
        source, matrix, offsets = name_of(layer.source), layer.matrix(), layer.offsets()
        for dense, changed in zip(
            self._dense.read([target], sampling.samples),
            self._changed.read([source, *residual], sampling.samples),
            strict=True,
        ):
            rows = sampling.rows(layer.row_count(dense[target].shape), self._random)
            wanted = layer.result_rows(dense[target], rows)
            wanted = wanted[:, self._kept[layer.name]] if layer.name in self._kept else wanted
            for name in residual:
                wanted -= layer.result_rows(changed[name], rows)
            inputs = layer.source_rows(changed[source], rows)
            if not layer.is_conv and len(rows):
                usual = subsample_outliers(wanted - inputs @ matrix.T - offsets, self._random)
                inputs, wanted = inputs[usual], wanted[usual]
            moments.add(inputs, wanted)
        return moments.finish()

    def _target(self, original: Layer) -> tuple[str, list[str]]:
        """Name the float tensor to match, and what the changed model adds to the layer to make it.

        A layer that feeds a residual sum can so make up for the error in the other term too.
        """
        if residual := residual_of(original):
            total = name_of(residual.node.outputs[0])
            adder = self._values[total].producer()
            assert adder is not None
            other = name_of(operand(adder, residual.other_input))
            if self._unfitted.isdisjoint(nodes_between(self._graph, (), [other])):
                return total, [other]
        return original.name, []


def subsample_outliers(errors: Floats, random: np.random.Generator) -> Indices:
    """Return the rows to fit to, with too few of the outliers left to outweigh the others.

    A transformer puts huge values on a few tokens, and a small change moves them to other tokens.
    Least squares would spoil every other row to follow them.
    """
    sizes = np.einsum("ij,ij->i", errors, errors)
    draws = random.random(len(sizes))
    return np.flatnonzero(~(draws * sizes > _OUTLIER**2 * np.median(sizes)))
