"""Sensitivity analysis: which layers cause an int8 graph's error, and the cheapest remedy.

A group of layers is measured by running the model with only that group in int8. Errors from
different layers add up, near enough, so the groups with the most are halved until the layers at
fault stand alone.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.agreement import metrics
from toolkit.agreement.recording import Kinds
from toolkit.bundle import Repair
from toolkit.compression.calibration.context import CalibrationContext
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.costs import node_flops
from toolkit.compression.quantization.check import Fault, Reference
from toolkit.compression.quantization.embedding_tables import is_table_lookup
from toolkit.compression.quantization.marks import LayerMarks, Mark, marked_clone
from toolkit.compression.quantization.per_row import is_int8_matmul
from toolkit.compression.quantization.placement import int8_activations, is_int8_conv, range_rules
from toolkit.compression.quantization.plain import round_to_nearest
from toolkit.compression.quantization.ranges import choose_range, histograms
from toolkit.graph.nodes import name_of
from toolkit.graph.storage import release_weights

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


def int8_layers(context: CalibrationContext) -> dict[str, int]:
    """Return the operations of each layer that a recipe would quantize, by its output's name."""
    return {
        name_of(node.outputs[0]): node_flops(node)
        for node in context.model.graph
        if (context.bundle.info.convolutional and is_int8_conv(node))
        or is_int8_matmul(node)
        or is_table_lookup(node)
    }


@dataclass(frozen=True, eq=False)
class _Group:
    layers: tuple[str, ...]
    # For each output, the squared error as a share of the signal: now, and before any remedy.
    errors: NDArray[np.float64]
    first_errors: NDArray[np.float64]
    mark: Mark | None = None
    has_tried_ranges: bool = False


class SensitivityAnalysis:
    """The int8 error of each group of `int8_layers`, measured more finely as repairs need it."""

    def __init__(
        self, context: CalibrationContext, layers: Mapping[str, int], kinds: Kinds, weight_bits: int
    ) -> None:
        bundle, model = context.bundle, context.model
        self._model, self._layers, self._kinds, self._bits = model, layers, kinds, weight_bits
        self._has_ranges = bundle.info.convolutional
        count = min(max(int(_FLOPS / max(sum(layers.values()), 1)), _MIN_SAMPLES), _MAX_SAMPLES)
        samples = _informative_samples(context, kinds, count)
        self._reference = Reference(bundle, model, samples, kinds)
        # Any tensor that is held in int8 may need a range of its own once a layer stays in float.
        names = list(map(name_of, int8_activations(model))) if self._has_ranges else []
        inputs = _spread(context.calibration, _RANGE_SAMPLES).for_ranges(bundle).inputs(bundle)
        self._histograms = histograms(model, names, inputs)
        self._groups = [self._measured(tuple(layers))]

    def error_in(self, fault: Fault) -> float:
        """Return the error that int8 causes by itself in an output, with the remedies so far."""
        return float(self._total()[self._kinds.index(fault.compared.kind)])

    def choose_remedies(self, faults: Sequence[Fault]) -> bool:
        """Choose remedies for these faults. Return False if no layer would be left in int8."""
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
        names = {node.outputs[0].name: node.name for node in self._model.graph}
        return tuple(
            Repair(
                layers=tuple(names[layer] or layer for layer in own.layers),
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
        """For each output, return the error that may be left."""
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
        """Halve the groups that would cost the most in float, then those with the most error."""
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
        """Return the groups that remove enough error for the fewest operations."""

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
        """Measure each output's error with only these layers in int8."""
        marks: dict[str, Mark] = {name: "float" for name in self._layers if name not in layers}
        model = marked_clone(self._model, marks | dict.fromkeys(layers, mark) if mark else marks)
        ranges = None
        if self._has_ranges:
            rules = range_rules(model).items()
            ranges = {name: choose_range(name, self._histograms[name], own) for name, own in rules}
        round_to_nearest(model, ranges, self._bits)
        ours, theirs = self._reference.record(model, self._kinds), self._reference.recording
        release_weights(model)
        found = np.zeros(len(self._kinds))
        for place, pair in enumerate(zip(ours.summaries, theirs.summaries, strict=True)):
            if pair[1]:
                # Once an output is all noise, more of it tells nothing.
                found[place] = min(metrics.error_share(self._kinds[place], *pair), 2)
        return found


def _informative_samples(context: CalibrationContext, kinds: Kinds, count: int) -> Calibration:
    """Choose the samples to measure on. A detector shows errors only where it finds something."""
    bundle, model, samples = context.bundle, context.model, context.calibration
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
