"""Pruning a model, quantizing it or both, with its layers then refitted on calibration data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from toolkit.backends.checks.loading import blaming_the_model
from toolkit.bundle import Bundle, BundleInfo, Pruning, Quantization
from toolkit.compression.calibration.context import CalibrationContext
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.costs import count_flops, count_parameters
from toolkit.compression.jobs import QuantizeSettings
from toolkit.compression.pruning.groups import Group, find_groups
from toolkit.compression.pruning.plan import Cut
from toolkit.compression.pruning.shrink import shrink
from toolkit.compression.quantization.folding import drop_zero_biases, fold_gains
from toolkit.compression.quantization.matmuls import sensitive_inputs
from toolkit.compression.quantization.plain import describe_layers, quantize_layers
from toolkit.compression.quantization.static import quantize_activations, quantize_matmul_inputs
from toolkit.compression.refit import Int8Fit, refit
from toolkit.compression.saving import save_variant
from toolkit.graph.runtime import trace_shapes


def prune_in_float(
    source: Bundle, folder: Path, cuts: Mapping[str, Cut], calibration: Calibration
) -> Bundle:
    with blaming_the_model(f"fit {source.info.name} to {calibration}"):
        context = CalibrationContext(source, calibration)
        info = compress_and_refit(context, model := context.model.clone(), cuts, None)
    return save_variant(source, folder, model, info)


def compress_and_refit(
    context: CalibrationContext,
    model: ir.Model,
    cuts: Mapping[str, Cut],
    int8: QuantizeSettings | None,
) -> BundleInfo:
    """Change `model`, a clone of the context's, and return the description of the result."""
    info, groups = context.bundle.info, find_groups(model)
    kept = shrink(model, groups, cuts)
    if cuts:
        info = info.model_copy(update={"pruning": _describe_pruning(context, model, groups, cuts)})
    if int8 is None:
        refit(context, model, kept, None)
        drop_zero_biases(model)
        return info

    activations = quantize_activations(model) if info.convolutional else {}
    # OpenVINO would run a per-row head in float, which is a twentieth of a ResNet's time.
    if int8.method == "static" or info.convolutional:
        activations |= quantize_matmul_inputs(model, skip=sensitive_inputs(context))
    fit = Int8Fit(int8.weight_bits, activations)
    refit(context, model, kept, fit)
    fold_gains(model, [value for value, own in activations.items() if own.has_gains], fit.rounded)
    drop_zero_biases(model)
    layers = describe_layers(info, quantize_layers(model, fit.bits, fit.rounded))
    quantization = Quantization(
        recipe=f"{layers}, weights fitted to the data",
        weight_bits=fit.bits,
        calibration=str(context.calibration),
    )
    return info.model_copy(update={"quantization": quantization, "target": int8.target})


def _describe_pruning(
    context: CalibrationContext, model: ir.Model, groups: Sequence[Group], cuts: Mapping[str, Cut]
) -> Pruning:
    trace_shapes(model, context.typical)
    flops, totals, removed = count_flops(model), Counter[str](), Counter[str]()
    for group in groups:
        totals[group.kind] += group.units
        removed[group.kind] += (
            group.units - len(cuts[group.name].units) if group.name in cuts else 0
        )
    return Pruning(
        ratio=round(1 - flops / context.flops, 4),
        flops_before=context.flops,
        flops_after=flops,
        parameters_before=count_parameters(context.model),
        parameters_after=count_parameters(model),
        shape=context.typical[context.bundle.info.main_input.name].shape,
        removed=", ".join(f"{n:,} of {totals[kind]:,} {kind}" for kind, n in removed.items() if n),
        calibration=str(context.calibration),
    )
