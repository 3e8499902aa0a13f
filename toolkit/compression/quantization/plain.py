"""The `plain` int8 recipe, which rounds each layer's weights alone (round-to-nearest)."""

from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from toolkit.backends.checks.loading import blaming_the_model
from toolkit.bundle import Bundle, BundleInfo, Quantization
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.jobs import MeasuredRanges, QuantizeSettings, Ranges
from toolkit.compression.quantization.embedding_tables import quantize_tables
from toolkit.compression.quantization.per_row import quantize_matmuls
from toolkit.compression.quantization.placement import range_rules
from toolkit.compression.quantization.ranges import measure_ranges
from toolkit.compression.quantization.static import quantize_activations, quantize_weights
from toolkit.compression.quantization.weights import RoundedWeights
from toolkit.compression.saving import save_variant
from toolkit.errors import InputError, Unsupported, plural
from toolkit.graph.nodes import name_of
from toolkit.graph.optimizations.folding import load_simplified


class LayerCounts(NamedTuple):
    """How many layers of each kind became int8."""

    static: int
    per_row: int
    tables: int


def quantize_without_data(source: Bundle, folder: Path, settings: QuantizeSettings) -> Bundle:
    name, shipped = source.info.name, settings.shipped
    with blaming_the_model(f"prepare {name} for int8"):
        model = load_simplified(source.model_path)
    if shipped and not shipped.ranges.keys() >= range_rules(model).keys():
        raise InputError(
            f"The zoo's activation ranges do not match this export of {name}.",
            "Give --calibration a folder of images.",
        )
    return save_variant(
        source, folder, model, quantize_plain(source.info, model, settings, shipped)
    )


def calibrate(source: Bundle, model: ir.Model, calibration: Calibration) -> MeasuredRanges:
    """Measure the activation ranges that the model's convolutions need."""
    calibration = calibration.for_ranges(source)
    inputs = calibration.inputs(source)
    ranges = measure_ranges(model, range_rules(model), inputs, calibration.count)
    return MeasuredRanges(str(calibration), ranges)


def quantize_plain(
    info: BundleInfo, model: ir.Model, settings: QuantizeSettings, measured: MeasuredRanges | None
) -> BundleInfo:
    """Make `model` int8, and return the description of the result."""
    counts = round_to_nearest(model, measured.ranges if measured else None, settings.weight_bits)
    quantization = Quantization(
        recipe=describe_layers(info, counts),
        weight_bits=settings.weight_bits,
        calibration=measured.data if measured else None,
    )
    return info.model_copy(update={"quantization": quantization, "target": settings.target})


def round_to_nearest(model: ir.Model, ranges: Ranges | None, bits: int) -> LayerCounts:
    """Make `model` int8. Without `ranges`, its convolutions stay in float."""
    if ranges is not None:
        for value, parameters in quantize_activations(model).items():
            parameters.set_range(*ranges[name_of(value)])
    return quantize_layers(model, bits, {})


def quantize_layers(model: ir.Model, bits: int, rounded: RoundedWeights) -> LayerCounts:
    """Give integer weights to every layer that can have them, taking any that are `rounded`."""
    static = quantize_weights(model, bits, rounded)
    return LayerCounts(static, quantize_matmuls(model, bits, rounded), quantize_tables(model))


def describe_layers(info: BundleInfo, counts: LayerCounts) -> str:
    """Say what became int8, or refuse a model in which nothing did."""
    if not any(counts):
        raise Unsupported(
            f"{info.name} has no float32 convolution or large matrix product to quantize. "
            "Those inside an If or a Loop stay as they are.",
            "Use --variant float.",
        )
    kinds = {"static": counts.static, "per-row": counts.per_row}
    parts = [f"{kind} scales for {plural(n, 'layer')}" for kind, n in kinds.items() if n]
    if counts.tables:
        parts.append(plural(counts.tables, "embedding table"))
    return ", ".join(parts)
