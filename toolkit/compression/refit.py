"""Refitting a changed model, layer by layer, to give what the float model gives.

Each layer sees the inputs that the changed layers before it really produce, so it also makes up
for their errors. With int8, its weights are then rounded, and its bias takes up the mean error.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from toolkit import progress
from toolkit.compression.calibration.activation_cache import Stream
from toolkit.compression.calibration.context import Subject
from toolkit.compression.calibration.moments import Moments
from toolkit.compression.pruning.groups import residual_of
from toolkit.compression.quantization.matmuls import evened, extremes
from toolkit.compression.quantization.per_row import is_int8_product
from toolkit.compression.quantization.ranges import range_of
from toolkit.compression.quantization.static import Grid, input_scale, min_scales
from toolkit.compression.quantization.trim import needless_biases
from toolkit.compression.quantization.weights import Rounded, round_compensating
from toolkit.graph.index import Graph
from toolkit.graph.layers import Floats, Indices, Layer, find_layers
from toolkit.graph.marks import has_mark

# The operations to spend on passing samples through the model, and on those that set ranges.
_FLOPS, _RANGE_FLOPS = 6e12, 1.2e12
_ROWS_PER_COLUMN, _MIN_ROWS = 16, 16384
# Times the median error of a row.
_OUTSIZE = 2


@dataclass(frozen=True)
class Int8:
    bits: int
    # For the tensors that the graph holds in int8.
    grids: Mapping[str, Grid]
    # Filled in by `refit`.
    rounded: dict[str, Rounded] = field(default_factory=dict)


def refit(subject: Subject, graph: Graph, kept: Mapping[str, Indices], int8: Int8 | None) -> None:
    """Change `graph`'s constants. `kept` has the outputs that its narrowed layers keep."""
    fitter = _Fitter(subject, graph, kept, int8)
    layers = {layer.node.output[0]: layer for layer in find_layers(graph)}
    grids = int8.grids if int8 else {}
    with progress.step("Refitting layers", len(layers)) as advance:
        for node in graph.nodes:
            if (grid := grids.get(node.output[0])) and grid.has_gains:
                fitter.even_out(node, grid)
            elif node.op_type == "QuantizeLinear" and (grid := grids.get(node.input[0])):
                if not grid.has_gains:
                    fitter.span(node.input[0], grid)
            elif layer := layers.get(node.output[0]):
                fitter.fit(layer)
                advance()


class _Fitter:
    def __init__(
        self, subject: Subject, graph: Graph, kept: Mapping[str, Indices], int8: Int8 | None
    ) -> None:
        self._samples = 0
        self._subject, self._graph, self._kept, self._int8 = subject, graph, kept, int8
        inputs = subject.samples()
        self._dense, self._changed = Stream(subject.graph, inputs), Stream(graph, inputs)
        self._originals = {layer.result: layer for layer in find_layers(subject.graph)}
        self._unfitted = {layer.node.output[0] for layer in find_layers(graph)}
        self._unbiased = needless_biases(subject.graph)
        self._random = np.random.default_rng(0)
        self._range_samples = subject.affordable(_RANGE_FLOPS)

    def even_out(self, node: NodeProto, grid: Grid) -> None:
        """Set the gains before some products' int8 input, and undo them in their weights."""
        graph, source = self._graph, node.input[0]
        held = graph.consumers[graph.consumers[node.output[0]][0].output[0]][0].output[0]
        readers = [layer for layer in find_layers(graph) if layer.source == held]
        batches = self._changed.read([source], max(self._range_samples, self._samples))
        gains, *span = evened(graph, readers, extremes(values[source] for values in batches))
        grid.span(graph, *span)
        graph.set_constant(node.input[1], gains.astype(np.float32))
        for layer in readers:
            layer.write(graph, layer.matrix(graph) / gains, layer.offsets(graph))

    def span(self, name: str, grid: Grid) -> None:
        batches = self._changed.read([name], self._range_samples)
        grid.span(self._graph, *range_of(name, (own[name] for own in batches), grid.rule))

    def fit(self, layer: Layer) -> None:
        if has_mark(layer.node, "float") and not self._kept:
            # It is too sensitive for int8, and so for the small errors of least squares too.
            self._unfitted.remove(layer.node.output[0])
            return
        graph, int8, moments = self._graph, self._int8, self._gather(layer)
        matrix = moments.refitted(layer.matrix(graph))
        scale = input_scale(graph, layer.node)
        if int8 and (scale is not None or is_int8_product(graph, layer.node)):
            floor = 0.0 if scale is None else min_scales(moments.offsets_for(matrix), scale)
            integers, scales = round_compensating(matrix, moments.damped(1e-2), int8.bits, floor)
            int8.rounded[layer.weights] = integers, scales
            matrix = integers * scales[:, None]
        layer.write(
            graph, matrix, moments.offsets_for(matrix) * (layer.result not in self._unbiased)
        )
        self._unfitted.remove(layer.node.output[0])

    def _gather(self, layer: Layer) -> Moments:
        subject, original = self._subject, self._originals[layer.result]
        rows_wanted = max(_ROWS_PER_COLUMN * layer.columns, _MIN_ROWS)
        draw = subject.draw(original, rows_wanted, self._samples, subject.affordable(_FLOPS))
        self._samples, moments = draw.samples, Moments()
        target, residual = self._aim(original)
        matrix, offsets = layer.matrix(self._graph), layer.offsets(self._graph)
        for dense, changed in zip(
            self._dense.read([target], draw.samples),
            self._changed.read([layer.source, *residual], draw.samples),
            strict=True,
        ):
            rows = draw.rows(layer.row_count(dense[target].shape), self._random)
            wanted = layer.result_rows(dense[target], rows)
            wanted = wanted[:, self._kept[layer.result]] if layer.result in self._kept else wanted
            for name in residual:
                wanted -= layer.result_rows(changed[name], rows)
            inputs = layer.source_rows(changed[layer.source], rows)
            if not layer.is_conv and len(rows):
                usual = thinned(wanted - inputs @ matrix.T - offsets, self._random)
                inputs, wanted = inputs[usual], wanted[usual]
            moments.add(inputs, wanted)
        return moments.finish()

    def _aim(self, original: Layer) -> tuple[str, list[str]]:
        """The float tensor to match, and what the changed model adds to the layer to make it."""
        subject = self._subject
        if found := residual_of(subject.graph, subject.shapes, original):
            total = found[0].output[0]
            other = self._graph.producers[total].input[found[1]]
            if all(n.output[0] not in self._unfitted for n in self._graph.between((), [other])):
                return total, [other]
        return original.result, []


def thinned(errors: Floats, random: np.random.Generator) -> Indices:
    """The rows to fit to: of those with outsize errors, too few to outweigh the others.

    A transformer parks huge values on a few tokens, and a small change moves them to others.
    Least squares would spoil every other row to chase them.
    """
    sizes = np.einsum("ij,ij->i", errors, errors)
    draws = random.random(len(sizes))
    return np.flatnonzero(~(draws * sizes > _OUTSIZE**2 * np.median(sizes)))
