"""Sensitivity analysis: what pruning each group would cost in error and save in time.

A group's own error says little about the model's: some layers matter a hundred times more than
others. So each is cut on trial, and the model's outputs are compared on samples held back for that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from toolkit import progress
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.bundle import Bundle
from toolkit.compression.calibration.activation_cache import ActivationCache
from toolkit.compression.calibration.context import CalibrationContext
from toolkit.compression.calibration.moments import Moments
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.costs import costs_by_group
from toolkit.compression.pruning.groups import Group, find_groups, residual_of
from toolkit.compression.pruning.plan import Curve, PruningAnalysis
from toolkit.compression.pruning.ranking import eliminate, units_per_step
from toolkit.compression.pruning.shrink import unit_indices
from toolkit.errors import InputError
from toolkit.graph.layers import Floats, find_layers
from toolkit.graph.nodes import name_of, operand
from toolkit.graph.runtime import Subgraph

_MIN_SAMPLES = 8

# Operations to spend on gathering statistics, and on the trial cuts.
_GATHER_FLOPS, _TRIAL_FLOPS = 2e12, 6e12
_ROWS_PER_COLUMN = 8
_MAX_TRIAL_SAMPLES = 512
# The shares of a group that trials keep. A small model affords them all.
_TRIALS, _CHEAP_TRIALS = (0.4, 0.12, 0.0), (0.5,)


@dataclass(frozen=True)
class _Trial:
    """A trial cut: the group's own error, and the consumers' initializers that imitate the cut."""

    error: float
    constants: dict[str, Floats]


@dataclass(frozen=True)
class _Ranked:
    """A group's units in the order of removal, with its own error at each size."""

    group: Group
    order: list[int]
    sizes: list[int]
    errors: list[float]
    trials: list[_Trial]
    mean: list[float]


def analyze(bundle: Bundle, calibration: Calibration) -> PruningAnalysis:
    name = bundle.info.name
    with blaming_the_model(f"prune {name}"):
        context = CalibrationContext(bundle, calibration)
        groups = [own for own in find_groups(context.model) if own.units > units_per_step(own)]
        if not groups:
            raise _unprunable(context)
        if calibration.count < _MIN_SAMPLES:
            raise InputError(
                f"Pruning needs at least {_MIN_SAMPLES} samples, and has {calibration.count}.",
                "Give --calibration some hundreds of images or some thousands of texts.",
            )
        # A trial runs, on average, half of the model.
        passes = int(2 * calibration.effort * _TRIAL_FLOPS / context.flops / len(groups))
        shares = _TRIALS if passes >= 50 * len(_TRIALS) else _CHEAP_TRIALS
        held = min(max(passes // len(shares), 12), _MAX_TRIAL_SAMPLES, calibration.count // 4)
        ranked = list(_rank_groups(context, groups, held, shares))
        curves = tuple(_curves(context, ranked, held))
    return PruningAnalysis(curves=curves, terms=tuple(costs_by_group(context.model, groups)))


def _unprunable(context: CalibrationContext) -> InputError:
    light = {"Cast", "Concat", "Gather", "Identity", "Reshape", "Shape", "Slice", "Transpose"}
    kinds = sorted({node.op_type for node in context.model.graph} - light)
    return InputError(
        f"{context.bundle.info.name} (made of {', '.join(kinds[:12])}) cannot be pruned: it has no "
        "attention heads, feed-forward neurons or convolution channels that can be cut out.",
        "Use --variant int8.",
    )


def _rank_groups(
    context: CalibrationContext, groups: Sequence[Group], held: int, shares: Sequence[float]
) -> Iterator[_Ranked]:
    owners = {layer.name: group for group in groups for layer in group.consumers}
    layers = [layer for layer in find_layers(context.model) if layer.name in owners]
    cache, random = ActivationCache(context.model, context.batches(held)), np.random.default_rng(0)
    limit, samples = (
        min(context.affordable_samples(_GATHER_FLOPS), context.calibration.count - held),
        0,
    )
    gathered: dict[str, Moments] = {}
    with progress.step("Ranking channels and heads", len(layers)) as advance:
        for layer in layers:
            sampling = context.row_sampling(
                layer, max(_ROWS_PER_COLUMN * layer.columns, 8192), samples, limit
            )
            samples, moments = sampling.samples, Moments()
            source = name_of(layer.source)
            for values in cache.read([source, layer.name], samples):
                rows = sampling.rows(layer.row_count(values[layer.name].shape), random)
                moments.add(layer.source_rows(values[source], rows))
            gathered[layer.name] = moments.finish()
            group = owners[layer.name]
            if layer.name == group.consumers[-1].name:
                own = [gathered.pop(consumer.name) for consumer in group.consumers]
                yield _rank(context, group, own, shares)
            advance()


def _rank(
    context: CalibrationContext, group: Group, moments: list[Moments], shares: Sequence[float]
) -> _Ranked:
    matrices = [layer.matrix() for layer in group.consumers]
    means = [
        layer.offsets() + matrix @ own.mean
        for layer, matrix, own in zip(group.consumers, matrices, moments, strict=True)
    ]
    can_vanish = 0 in shares and _is_a_branch(context, group)
    ranked = _Ranked(group, [], [group.units], [0.0], [], means[0].tolist() if can_vanish else [])
    wanted = [max(share * group.units, units_per_step(group) if share else 0) for share in shares]
    for level in eliminate(group, matrices, moments):
        ranked.order.extend(level.removed.tolist())
        if not len(level.kept) and not can_vanish:
            break
        ranked.sizes.append(len(level.kept))
        ranked.errors.append(level.error)
        if any(len(level.kept) <= size for size in wanted):
            wanted = [size for size in wanted if size < len(level.kept)]
            constants: dict[str, Floats] = {}
            for index, layer in enumerate(group.consumers):
                matrix = np.zeros_like(matrices[index])
                matrix[:, unit_indices(level.kept, group.unit * layer.window)] = level.matrices[
                    index
                ]
                stored = layer.as_stored(matrix, means[index] - matrix @ moments[index].mean)
                constants |= {name_of(value): array for value, array in stored.items()}
            ranked.trials.append(_Trial(level.error, constants))
    return ranked


def _is_a_branch(context: CalibrationContext, group: Group) -> bool:
    """Whether the whole group can go, as all that it does is add to a residual stream."""
    consumer, *others = group.consumers
    if others or consumer.is_conv or not (residual := residual_of(consumer)):
        return False
    # Two branches that add only to each other could not both go.
    other = operand(residual.node, residual.other_input)
    return all(layer.result is not other for layer in find_layers(context.model))


def _curves(context: CalibrationContext, ranked: list[_Ranked], held: int) -> Iterator[Curve]:
    model, output = context.model, context.bundle.info.main_output.name
    cache = ActivationCache(model, context.batches(0, held))

    def outputs_with(constants: dict[str, Floats]) -> Floats:
        batches = cache.live_tensors(held)
        first = next(batches)
        subgraph = Subgraph(model, first, [output], constants)
        return np.concatenate(
            [subgraph(given)[output].ravel() for given in chain([first], batches)]
        )

    places = {layer.name: index for index, layer in enumerate(find_layers(model))}
    with progress.step("Measuring the sensitivity of each layer", len(ranked)) as advance:
        dense = outputs_with({}).astype(np.float64)
        for item in sorted(ranked, key=lambda item: places[item.group.consumers[0].name]):
            for _ in cache.read([name_of(item.group.consumers[0].source)], held):
                pass
            errors = [
                np.mean((outputs_with(trial.constants) - dense) ** 2) for trial in item.trials
            ]
            estimates = np.nan_to_num(errors, nan=1e30) / (dense.var() or 1)
            yield Curve(
                group=item.group.name,
                order=tuple(item.order),
                sizes=tuple(item.sizes),
                errors=tuple(_at_every_size(item, estimates).tolist()),
                mean=tuple(item.mean),
            )
            advance()


def _at_every_size(item: _Ranked, measured: Floats) -> Floats:
    """Estimate the model's error between the trials and past them, from the group's own error."""
    # The last few units often carry a huge signal of little use, so losing them all stands apart.
    count = len(measured) - bool(item.mean)
    errors = [0.0, *(trial.error for trial in item.trials[:count])]
    estimates = np.interp(item.errors, errors, [0.0, *measured[:count]])
    estimates *= np.maximum(np.array(item.errors) / (errors[-1] + 1e-30), 1)
    if item.mean:
        estimates = np.minimum(estimates, max(measured))
        estimates[-1] = measured[-1]
    rising: Floats = np.maximum.accumulate(estimates)
    return rising
