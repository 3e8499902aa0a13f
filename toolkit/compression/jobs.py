"""The job that runs each compression technique, and the settings that it takes.

Each function is a job for the onnxruntime build. A command imports this module to hand one to a
worker, so the functions import the passes themselves: only the worker pays for onnx-ir.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from toolkit.bundle import Bundle, Target
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.pruning.plan import Cut, PruningAnalysis
from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for

# Raise this when the same inputs would give another model, so that stores rebuild theirs.
RECIPE_VERSION = 5

_WIDE_SUMS = flags_for(Use.WIDE_SUMS)

# The lowest and the highest value that int8 holds, by the name of an activation tensor.
Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class MeasuredRanges:
    """Activation ranges, and a description of the data that they were measured on."""

    data: str
    ranges: Ranges


@dataclass(frozen=True)
class QuantizeSettings:
    """How to make a model int8."""

    target: Target
    # `plain` is round-to-nearest, `fitted` is GPTQ, and `static` adds fixed scales for matmuls.
    method: Literal["plain", "fitted", "static"] = "plain"
    # The points that an output may lose in the self-check. By default each kind has its own limit.
    max_drop: float | None = None
    # The ranges for convolutions when there is no calibration data.
    shipped: MeasuredRanges | None = None

    @property
    def weight_bits(self) -> int:
        return 8 if self.target.any_features else 7


@dataclass(frozen=True)
class PruneSettings:
    """Which channels and heads to remove."""

    # From `analyze_pruning(...).cuts(ratio)` on the same Bundle.
    cuts: Mapping[str, Cut]
    # Quantizing in the same job lets one refit make up for both errors. It is never `plain`.
    int8: QuantizeSettings | None = None


@dataclass(frozen=True)
class PositionSettings:
    """How far to reduce a vision model's resolution or tokens."""

    # The share of the compute to remove.
    ratio: float
    # The float model that the source was made from, whose parameters are reported.
    float_model: Path


def target_for(machine: Machine) -> Target:
    """Return the int8 target for a CPU, which says whether its sums can hold 8-bit weights."""
    wide = machine.arch == "aarch64" or any(flag in machine for flag in _WIDE_SUMS)
    return Target(name=machine.name, any_features=_WIDE_SUMS if wide else ())


def optimize_graph(bundle: Bundle) -> Bundle:
    """Fuse attention and drop needless work in a float Bundle that is still being made.

    It changes the Bundle's own folder, and needs neither settings nor data.
    """
    from toolkit.graph.optimizations.optimize import optimize_bundle
    from toolkit.graph.requirements import state_requirement

    return state_requirement(optimize_bundle(bundle))


def quantize(
    source: Bundle, folder: Path, settings: QuantizeSettings, calibration: Calibration | None
) -> Bundle:
    """Write an int8 Bundle into `folder`.

    With calibration data it is compared with float and repaired, and it records whether that check
    passed. Without, only the `plain` method is possible.
    """
    from toolkit.compression.quantization.plain import quantize_without_data
    from toolkit.compression.quantization.repair import quantize_and_check

    if calibration is None:
        return quantize_without_data(source, folder, settings)
    return quantize_and_check(source, folder, settings, calibration, {})


def analyze_pruning(source: Bundle, calibration: Calibration) -> PruningAnalysis:
    """Measure what pruning each group would cost and save. One analysis serves every ratio."""
    from toolkit.compression.pruning.sensitivity import analyze

    return analyze(source, calibration)


def prune(
    source: Bundle, folder: Path, settings: PruneSettings, calibration: Calibration
) -> Bundle:
    """Write into `folder` a Bundle with fewer channels and heads, refitted to the float model."""
    from toolkit.compression.fitted import prune_in_float
    from toolkit.compression.quantization.repair import quantize_and_check

    if settings.int8 is None:
        return prune_in_float(source, folder, settings.cuts, calibration)
    return quantize_and_check(source, folder, settings.int8, calibration, settings.cuts)


def reduce_positions(source: Bundle, folder: Path, settings: PositionSettings) -> Bundle:
    """Write into `folder` a Bundle that works on a smaller image or on fewer tokens."""
    from toolkit.compression.pruning.positions import prune_positions

    return prune_positions(source, folder, settings)


def reduce_input_size(source: Bundle, folder: Path, scale: float) -> Bundle:
    from toolkit.compression.pruning.input_size import reduce_input

    return reduce_input(source, folder, scale)


def drop_decoder_layers(source: Bundle, folder: Path, count: int) -> Bundle:
    from toolkit.compression.pruning.detr import drop_layers

    return drop_layers(source, folder, count)


def keep_best_queries(source: Bundle, folder: Path, count: int, calibration: Calibration) -> Bundle:
    from toolkit.compression.pruning.detr import keep_queries

    return keep_queries(source, folder, count, calibration)
