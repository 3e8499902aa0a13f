"""A float Bundle and sample inputs -> a Bundle that is pruned, int8 or both, and refitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from toolkit.backends.checks.loading import blaming_the_model
from toolkit.bundle import Bundle, Pruning, Quantization, Target
from toolkit.compression.calibration.context import Subject
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.costs import count_flops, count_parameters
from toolkit.compression.pruning.groups import Group, find_groups
from toolkit.compression.pruning.shrink import Cut, shrink
from toolkit.compression.quantization.embedding_tables import quantize_tables
from toolkit.compression.quantization.matmuls import sensitive_inputs
from toolkit.compression.quantization.per_row import quantize_products
from toolkit.compression.quantization.quantize import derive, in_words, weight_bits
from toolkit.compression.quantization.static import (
    hold_activations,
    hold_product_inputs,
    store_weights,
)
from toolkit.compression.quantization.trim import drop_zero_biases, fold_gains
from toolkit.compression.refit import Int8, refit
from toolkit.graph.index import Graph, copy_of
from toolkit.graph.subgraphs import shapes_in


@dataclass(frozen=True)
class Change:
    # By group, from a survey of the same Bundle.
    cuts: Mapping[str, Cut]
    # The CPU for int8; None stays in float.
    target: Target | None = None
    static_products: bool = False


def prune(bundle: Bundle, folder: Path, calibration: Calibration, change: Change) -> Bundle:
    """The job for a model that stays in float."""
    with blaming_the_model(f"fit {bundle.info.name} to {calibration}"):
        subject = Subject(bundle, calibration)
        model, changes = fitted(subject, copy_of(subject.model), change)
    return derive(bundle, folder, model, **changes)


def fitted(
    subject: Subject, model: onnx.ModelProto, change: Change
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """Change `model`, a copy of the subject's. Returns it, and the changes to its description."""
    bundle, target = subject.bundle, change.target
    holds_convolutions = target and bundle.info.convolutional
    graph = Graph(model)
    groups = find_groups(graph, subject.shapes)
    kept = shrink(graph, groups, change.cuts)
    changes: dict[str, Any] = {}
    if change.cuts:
        changes["pruning"] = _pruning(subject, model, groups, change.cuts)

    grids = hold_activations(model) if holds_convolutions else {}
    # OpenVINO would run a per-row head in float, which is a twentieth of a ResNet's time.
    if target and (change.static_products or holds_convolutions):
        grids |= hold_product_inputs(model, but=sensitive_inputs(subject))
    int8 = Int8(weight_bits(target), grids) if target else None
    refit(subject, Graph(model), kept, int8)
    fold_gains(
        model,
        [name for name, grid in grids.items() if grid.has_gains],
        int8.rounded if int8 else {},
    )
    drop_zero_biases(model)
    if int8:
        fixed = store_weights(model, int8.bits, int8.rounded)
        per_row = quantize_products(model, int8.bits, int8.rounded)
        scales = in_words(bundle, fixed, per_row, quantize_tables(model))
        changes["target"] = target
        changes["quantization"] = Quantization(
            recipe=f"{scales}, weights fitted to the data",
            weight_bits=int8.bits,
            calibration=str(subject.calibration),
        )
    # A copy sheds the memory of every constant that was replaced.
    return copy_of(model), changes


def _pruning(
    subject: Subject, model: onnx.ModelProto, groups: Sequence[Group], cuts: Mapping[str, Cut]
) -> Pruning:
    graph = Graph(model)
    flops = count_flops(graph, shapes_in(graph, subject.typical))
    counts: dict[str, list[int]] = {}
    for group in groups:
        kind = (
            "heads" if group.unit > 1 else "channels" if group.producers[0].is_conv else "neurons"
        )
        tally = counts.setdefault(kind, [0, 0])
        tally[0] += group.units - len(cuts[group.name].units) if group.name in cuts else 0
        tally[1] += group.units
    return Pruning(
        ratio=round(1 - flops / subject.flops, 4),
        flops_before=subject.flops,
        flops_after=flops,
        parameters_before=count_parameters(subject.model),
        parameters_after=count_parameters(model),
        shape=subject.typical[subject.bundle.info.main_input.name].shape,
        removed=", ".join(f"{n:,} of {of:,} {kind}" for kind, (n, of) in counts.items() if n),
        calibration=str(subject.calibration),
    )
