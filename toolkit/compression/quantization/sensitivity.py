"""Sensitivity analysis: which layers cause an int8 graph's error, and the cheapest remedy.

A group of layers is measured by running the model with only that group in int8. Errors from
different layers add up, near enough, so the groups with the most are halved until the layers at
fault stand alone.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from numpy.typing import NDArray

from toolkit import progress
from toolkit.agreement import metrics
from toolkit.agreement.recording import Kinds
from toolkit.bundle import Bundle, Repair
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.costs import node_flops
from toolkit.compression.quantization.check import Fault, Reference
from toolkit.compression.quantization.embedding_tables import is_table_lookup, quantize_tables
from toolkit.compression.quantization.per_row import is_int8_product, quantize_products
from toolkit.compression.quantization.ranges import histograms, range_in
from toolkit.compression.quantization.static import (
    int8_tensors,
    is_int8_conv,
    quantize_convolutions,
    range_rules,
)
from toolkit.graph.index import Graph, copy_of
from toolkit.graph.marks import LayerMarks, Mark, set_marks
from toolkit.graph.subgraphs import Shapes

# For each repair, groups are halved this many times at most.
_MAX_HALVINGS = 16
# A group that can stay in int8 is halved if it has this much of the error that may be left.
_WORTH_HALVING = 0.3
# Once there are many groups, one with so little of the work is not worth more measurements.
_SMALL_SHARE, _MANY_GROUPS = 0.04, 8
# The operations to spend on measuring one group, and the samples that set the ranges.
_FLOPS, _MIN_SAMPLES, _MAX_SAMPLES, _RANGE_SAMPLES = 4e10, 12, 128, 64
# A repair aims this far inside the limit. A ruined output hides how small the other errors are,
# so a repair is asked to leave no less than this share, unless the limit names an error.
_MARGIN, _LEAST_SHARE = 0.6, 0.03
# Wider ranges are a remedy if they leave at most this share of a group's error.
_CURED = 0.5


def int8_layers(bundle: Bundle, graph: Graph, shapes: Shapes) -> dict[str, int]:
    """The operations of each layer that a recipe would quantize, by its output's name."""
    return {
        node.output[0]: node_flops(node, shapes)
        for node in graph.nodes
        if (bundle.info.convolutional and is_int8_conv(graph, node))
        or is_int8_product(graph, node)
        or is_table_lookup(graph, node)
    }


@dataclass(frozen=True, eq=False)
class _Group:
    layers: tuple[str, ...]
    # For each output, the squared error as a share of the signal: now, and before any remedy.
    errors: NDArray[np.float64]
    first_errors: NDArray[np.float64]
    mark: Mark | None = None
    has_tried_ranges: bool = False


class Sensitivity:
    def __init__(
        self,
        bundle: Bundle,
        model: onnx.ModelProto,
        layers: Mapping[str, int],
        samples: Calibration,
        kinds: Kinds,
        weight_bits: int,
    ) -> None:
        """`model` is the float graph, and `layers` comes from `int8_layers`."""
        self._model, self._layers, self._kinds, self._bits = model, layers, kinds, weight_bits
        self._has_ranges = bundle.info.convolutional
        count = min(max(int(_FLOPS / max(sum(layers.values()), 1)), _MIN_SAMPLES), _MAX_SAMPLES)
        self._reference = Reference(
            bundle, model, _telling(bundle, model, samples, kinds, count), kinds
        )
        names = int8_tensors(model) if self._has_ranges else []
        self._histograms = histograms(model, names, _spread(samples, _RANGE_SAMPLES).inputs(bundle))
        self._groups = [self._measured(tuple(layers))]

    def error_in(self, fault: Fault) -> float:
        """What int8 causes by itself, with the remedies so far."""
        return float(self._total()[self._kinds.index(fault.compared.kind)])

    def mend(self, faults: Sequence[Fault]) -> bool:
        """Choose remedies for these faults. Returns False if no layer would be left in int8."""
        with progress.step("Finding the layers at fault"):
            self._halve(faults)
            allowed = self._allowed(faults)
            chosen = self._cheapest(allowed)
            while untried := [own for own in chosen if not own.has_tried_ranges]:
                for group in untried:
                    self._replace(group, self._with_wider_ranges(group, allowed))
                chosen = self._cheapest(allowed)
        for group in chosen:
            self._replace(group, replace(group, errors=0 * group.errors, mark="float"))
        return any(own.mark != "float" for own in self._groups)

    def marks(self) -> LayerMarks:
        return {name: own.mark for own in self._groups if own.mark for name in own.layers}

    def repairs(self) -> tuple[Repair, ...]:
        names = {node.output[0]: node.name or node.output[0] for node in self._model.graph.node}
        return tuple(
            Repair(
                layers=tuple(names[layer] for layer in own.layers),
                remedy=own.mark,
                output=self._kinds[int(own.first_errors.argmax())].name,
                snr_db=round(-10 * math.log10(max(own.first_errors.max(), 1e-15)), 1),
            )
            for own in self._groups
            if own.mark
        )

    def _total(self) -> NDArray[np.float64]:
        total: NDArray[np.float64] = np.sum([own.errors for own in self._groups], axis=0)
        return total

    def _replace(self, group: _Group, *others: _Group) -> None:
        place = self._groups.index(group)
        self._groups[place : place + 1] = others

    def _allowed(self, faults: Sequence[Fault]) -> NDArray[np.float64]:
        """For each output, the error that may be left."""
        allowed = np.full(len(self._kinds), np.inf)
        for fault in faults:
            share, now = _MARGIN * fault.allowed_share, self.error_in(fault)
            own = (
                share * now
                if share > _LEAST_SHARE
                else min(_LEAST_SHARE * now, fault.allowed_error)
            )
            allowed[self._kinds.index(fault.compared.kind)] = max(own, 1e-30)
        return allowed

    def _halve(self, faults: Sequence[Fault]) -> None:
        """First the groups that would cost the most in float, and then those with most error."""
        for _ in range(_MAX_HALVINGS):
            allowed = self._allowed(faults)
            chosen = [own for own in self._cheapest(allowed) if own.layers[1:]]
            sizes = {g: (g.errors / allowed).max() for g in self._groups if g.layers[1:]}
            if chosen:
                group = max(chosen, key=self._share_of_work)
            elif max(sizes.values(), default=0) > _WORTH_HALVING:
                group = max(sizes, key=sizes.__getitem__)
            else:
                return
            if self._is_negligible(group):
                return
            middle = len(group.layers) // 2
            halves = group.layers[:middle], group.layers[middle:]
            self._replace(group, *map(self._measured, halves))

    def _share_of_work(self, group: _Group) -> float:
        return sum(self._layers[name] for name in group.layers) / max(sum(self._layers.values()), 1)

    def _is_negligible(self, group: _Group) -> bool:
        return self._share_of_work(group) < _SMALL_SHARE and len(self._groups) >= _MANY_GROUPS

    def _cheapest(self, allowed: NDArray[np.float64]) -> list[_Group]:
        """The groups that remove enough error for the fewest operations."""

        def cost(group: _Group) -> float:
            # Leaving int8 and coming back takes time too, however small the layer.
            return self._share_of_work(group) + 0.01

        left, chosen = self._total(), []
        candidates = [own for own in self._groups if own.mark != "float"]
        while candidates and (left > allowed).any():
            excess = np.maximum(left - allowed, 0)
            best = max(
                candidates, key=lambda g: (np.minimum(g.errors, excess) / allowed).sum() / cost(g)
            )
            candidates.remove(best)
            chosen.append(best)
            left = left - best.errors
        for group in sorted(chosen, key=cost, reverse=True):
            if (left + group.errors <= allowed).all():
                chosen.remove(group)
                left = left + group.errors
        return chosen

    def _with_wider_ranges(self, group: _Group, allowed: NDArray[np.float64]) -> _Group:
        tried = replace(group, has_tried_ranges=True)
        if self._is_negligible(group) or not self._has_ranges:
            return tried
        errors = self._errors(group.layers, "unclipped")
        before, after = ((own / allowed).max() for own in (group.errors, errors))
        return (
            replace(tried, errors=errors, mark="unclipped") if after <= _CURED * before else tried
        )

    def _measured(self, layers: tuple[str, ...]) -> _Group:
        errors = self._errors(layers, None)
        return _Group(layers, errors, errors)

    def _errors(self, layers: Sequence[str], mark: Mark | None) -> NDArray[np.float64]:
        model = copy_of(self._model)
        marks: dict[str, Mark] = {name: "float" for name in self._layers if name not in layers}
        set_marks(model, marks | dict.fromkeys(layers, mark) if mark else marks)
        if self._has_ranges:
            ranges = {n: range_in(n, self._histograms[n], c) for n, c in range_rules(model).items()}
            quantize_convolutions(model, ranges, self._bits)
        quantize_products(model, self._bits)
        quantize_tables(model)
        ours, theirs = self._reference.record(model, self._kinds), self._reference.recording
        found = np.zeros(len(self._kinds))
        for place, pair in enumerate(zip(ours.summaries, theirs.summaries, strict=True)):
            if pair[1]:
                # Once an output is all noise, more of it tells nothing.
                found[place] = min(metrics.error_share(self._kinds[place], *pair), 2)
        return found


def _telling(
    bundle: Bundle, model: onnx.ModelProto, samples: Calibration, kinds: Kinds, count: int
) -> Calibration:
    """The samples to measure on. A detector shows its errors only where it finds something."""
    places = [place for place, kind in enumerate(kinds) if kind.kind == "scores"]
    if not places or count >= _RANGE_SAMPLES:
        return _spread(samples, count)
    candidates = _spread(samples, _RANGE_SAMPLES)
    summaries = Reference(bundle, model, candidates, kinds).recording.summaries
    highest = np.max([[metrics.highest_score([s]) for s in summaries[p]] for p in places], axis=0)
    return candidates.only(sorted(np.argsort(-highest, kind="stable")[:count].tolist()))


def _spread(samples: Calibration, count: int) -> Calibration:
    count = min(count, samples.count)
    return samples.only([index * samples.count // count for index in range(count)])
