"""What pruning each group would cost in error and save in time. One survey serves every ratio.

A group's own error says little about the harm: some layers matter a hundred times more than
others. So each is cut on trial, and the model's answers are compared on samples held back for that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from toolkit import progress
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.bundle import Bundle
from toolkit.compression.calibration.activation_cache import Stream
from toolkit.compression.calibration.context import Subject
from toolkit.compression.calibration.moments import Moments
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.costs import cost_terms
from toolkit.compression.pruning.allocation import Curve, Survey
from toolkit.compression.pruning.groups import Group, find_groups, residual_of
from toolkit.compression.pruning.ranking import eliminate, step_of
from toolkit.compression.pruning.shrink import spread
from toolkit.errors import InputError
from toolkit.graph.layers import Floats, Layer, find_layers
from toolkit.graph.subgraphs import Part

MIN_SAMPLES = 8

# Operations to spend on gathering statistics, and on the trial cuts.
_GATHER_FLOPS, _TRIAL_FLOPS = 2e12, 6e12
_ROWS_PER_COLUMN = 8
_MAX_TRIAL_SAMPLES = 512
# The shares of a group that trials keep. A small model affords them all.
_TRIALS, _CHEAP_TRIALS = (0.4, 0.12, 0.0), (0.5,)


@dataclass(frozen=True)
class _Trial:
    error: float
    constants: dict[str, Floats]


@dataclass(frozen=True)
class _Ranked:
    group: Group
    order: list[int]
    sizes: list[int]
    errors: list[float]
    trials: list[_Trial]
    mean: list[float]


def prunable_groups(subject: Subject) -> list[Group]:
    return [g for g in find_groups(subject.graph, subject.shapes) if g.units > step_of(g)]


def survey(bundle: Bundle, calibration: Calibration) -> Survey:
    name = bundle.info.name
    with blaming_the_model(f"prune {name}"):
        subject = Subject(bundle, calibration)
        if not (groups := prunable_groups(subject)):
            raise _unprunable(subject)
        if calibration.count < MIN_SAMPLES:
            raise InputError(
                f"Pruning needs at least {MIN_SAMPLES} samples, and there are {calibration.count}.",
                "Give --calibration some hundreds of photos or some thousands of texts.",
            )
        # A trial runs, on average, half of the model.
        passes = int(2 * calibration.effort * _TRIAL_FLOPS / subject.flops / len(groups))
        shares = _TRIALS if passes >= 50 * len(_TRIALS) else _CHEAP_TRIALS
        held = min(max(passes // len(shares), 12), _MAX_TRIAL_SAMPLES, calibration.count // 4)
        ranked = list(_ranked(subject, groups, held, shares))
        curves = tuple(_curves(subject, ranked, held))
    return Survey(curves=curves, terms=tuple(cost_terms(subject.graph, subject.shapes, groups)))


def _unprunable(subject: Subject) -> InputError:
    light = {"Cast", "Concat", "Gather", "Identity", "Reshape", "Shape", "Slice", "Transpose"}
    kinds = sorted({node.op_type for node in subject.graph.nodes} - light)
    return InputError(
        f"{subject.bundle.info.name} (made of {', '.join(kinds[:12])}) cannot be pruned: it has no "
        "attention heads, feed-forward neurons or convolution channels that can be cut out.",
        "Use --variant int8.",
    )


def _ranked(
    subject: Subject, groups: Sequence[Group], held: int, shares: Sequence[float]
) -> Iterator[_Ranked]:
    owners = {layer.result: group for group in groups for layer in group.consumers}
    layers = [layer for layer in find_layers(subject.graph) if layer.result in owners]
    stream, random = Stream(subject.graph, subject.samples(held)), np.random.default_rng(0)
    limit, samples = min(subject.affordable(_GATHER_FLOPS), subject.calibration.count - held), 0
    gathered: dict[str, Moments] = {}
    with progress.step("Ranking channels and heads", len(layers)) as advance:
        for layer in layers:
            draw = subject.draw(layer, max(_ROWS_PER_COLUMN * layer.columns, 8192), samples, limit)
            samples, moments = draw.samples, Moments()
            for values in stream.read([layer.source, layer.result], samples):
                rows = draw.rows(layer.row_count(values[layer.result].shape), random)
                moments.add(layer.source_rows(values[layer.source], rows))
            gathered[layer.result] = moments.finish()
            group = owners[layer.result]
            if layer.result == group.consumers[-1].result:
                own = [gathered.pop(consumer.result) for consumer in group.consumers]
                yield _rank(subject, group, own, shares)
            advance()


def _rank(
    subject: Subject, group: Group, moments: list[Moments], shares: Sequence[float]
) -> _Ranked:
    graph, first = subject.graph, group.consumers[0]
    matrices = [layer.matrix(graph) for layer in group.consumers]
    means = [
        layer.offsets(graph) + matrix @ own.mean
        for layer, matrix, own in zip(group.consumers, matrices, moments, strict=True)
    ]
    can_vanish = 0 in shares and _is_a_branch(subject, group, first)
    ranked = _Ranked(group, [], [group.units], [0.0], [], means[0].tolist() if can_vanish else [])
    wanted = [max(share * group.units, step_of(group) if share else 0) for share in shares]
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
                matrix[:, spread(level.kept, group.unit * layer.window)] = level.matrices[index]
                constants |= layer.constants(matrix, means[index] - matrix @ moments[index].mean)
            ranked.trials.append(_Trial(level.error, constants))
    return ranked


def _is_a_branch(subject: Subject, group: Group, consumer: Layer) -> bool:
    """Whether the whole group can go, as all that it does is add to a residual stream."""
    if len(group.consumers) > 1 or consumer.is_conv:
        return False
    residual = residual_of(subject.graph, subject.shapes, consumer)
    # Two branches that add only to each other could not both go.
    results = {layer.result for layer in find_layers(subject.graph)}
    return residual is not None and residual[0].input[residual[1]] not in results


def _curves(subject: Subject, ranked: list[_Ranked], held: int) -> Iterator[Curve]:
    graph, output = subject.graph, subject.bundle.info.main_output.name
    stream = Stream(graph, subject.samples(0, held))

    def answers(constants: dict[str, Floats]) -> Floats:
        batches = stream.in_flight(held)
        first = next(batches)
        part = Part(graph, first, [output], constants)
        return np.concatenate([part(given)[output].ravel() for given in chain([first], batches)])

    places = {layer.result: index for index, layer in enumerate(find_layers(graph))}
    with progress.step("Measuring what each layer matters", len(ranked)) as advance:
        dense = answers({}).astype(np.float64)
        for item in sorted(ranked, key=lambda item: places[item.group.consumers[0].result]):
            for _ in stream.read([item.group.consumers[0].source], held):
                pass
            errors = [np.mean((answers(trial.constants) - dense) ** 2) for trial in item.trials]
            harms = np.nan_to_num(errors, nan=1e30) / (dense.var() or 1)
            yield Curve(
                group=item.group.name,
                order=tuple(item.order),
                sizes=tuple(item.sizes),
                harms=tuple(_at_every_size(item, harms).tolist()),
                mean=tuple(item.mean),
            )
            advance()


def _at_every_size(item: _Ranked, measured: Floats) -> Floats:
    """Between the trials and past them, harm follows the group's own error."""
    # The last few units often carry a huge signal of little use, so losing them all stands apart.
    count = len(measured) - bool(item.mean)
    errors = [0.0, *(trial.error for trial in item.trials[:count])]
    harms = np.interp(item.errors, errors, [0.0, *measured[:count]])
    harms *= np.maximum(np.array(item.errors) / (errors[-1] + 1e-30), 1)
    if item.mean:
        harms = np.minimum(harms, max(measured))
        harms[-1] = measured[-1]
    rising: Floats = np.maximum.accumulate(harms)
    return rising
