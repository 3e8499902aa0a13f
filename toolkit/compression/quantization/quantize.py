"""A float Bundle -> an int8 Bundle, with weights rounded one by one and no fitting."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import REFERENCE_FILE, Bundle, Quantization, Target, seal, variant_that_is
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.quantization.embedding_tables import quantize_tables
from toolkit.compression.quantization.per_row import quantize_products
from toolkit.compression.quantization.ranges import Ranges, measure_ranges
from toolkit.compression.quantization.static import (
    quantize_convolutions,
    range_rules,
    tensors_to_calibrate,
)
from toolkit.convert.onnx.importer import record_references
from toolkit.errors import InputError, Unsupported, plural
from toolkit.graph.onnx_files import read_model
from toolkit.graph.optimizations.streamline import simplified
from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for

# Raise this when the same inputs would give another model, so that stores rebuild theirs.
RECIPE_VERSION = 4

_WIDE_SUMS = flags_for(Use.WIDE_SUMS)


@dataclass(frozen=True)
class ShippedRanges:
    """Activation ranges that were measured earlier, and the data that they came from."""

    data: str
    ranges: Ranges


def target_for(machine: Machine) -> Target:
    wide = machine.arch == "aarch64" or any(flag in machine for flag in _WIDE_SUMS)
    return Target(name=machine.name, any_features=_WIDE_SUMS if wide else ())


def weight_bits(target: Target) -> int:
    return 8 if target.any_features else 7


def calibrate(bundle: Bundle, calibration: Calibration) -> Ranges:
    return _measure(ready_for_int8(bundle), bundle, calibration)


def quantize(bundle: Bundle, folder: Path, target: Target, shipped: ShippedRanges | None) -> Bundle:
    """The job for a model with no data. Convolutions take their scales from `shipped`."""
    model = ready_for_int8(bundle)
    if shipped and not shipped.ranges.keys() >= set(tensors_to_calibrate(model)):
        raise InputError(
            f"The zoo's activation ranges do not match this export of {bundle.info.name}.",
            "Give --calibration a folder of photos.",
        )
    return derive(bundle, folder, model, **_rounded(bundle, model, target, shipped))


def calibrated(
    bundle: Bundle, model: onnx.ModelProto, target: Target, calibration: Calibration
) -> dict[str, Any]:
    """Make `model` int8 in place. Returns the changes to the Bundle's description."""
    if not bundle.info.convolutional:
        return _rounded(bundle, model, target, None)
    ranges = ShippedRanges(str(calibration), _measure(model, bundle, calibration))
    return _rounded(bundle, model, target, ranges)


def _rounded(
    bundle: Bundle, model: onnx.ModelProto, target: Target, ranges: ShippedRanges | None
) -> dict[str, Any]:
    bits = weight_bits(target)
    fixed = quantize_convolutions(model, ranges.ranges, bits) if ranges else 0
    recipe = in_words(bundle, fixed, quantize_products(model, bits), quantize_tables(model))
    data = ranges.data if ranges else None
    quantization = Quantization(recipe=recipe, weight_bits=bits, calibration=data)
    return {"quantization": quantization, "target": target}


def in_words(bundle: Bundle, fixed: int, per_row: int, tables: int) -> str:
    if not fixed + per_row + tables:
        raise Unsupported(
            f"{bundle.info.name} has no float32 convolution or large matrix product to quantize. "
            "Those inside an If or a Loop stay as they are.",
            "Use --variant float.",
        )
    counts = {"static": fixed, "per-row": per_row}
    parts = [f"{kind} scales for {plural(n, 'layer')}" for kind, n in counts.items() if n]
    return ", ".join([*parts, plural(tables, "embedding table")] if tables else parts)


def derive(bundle: Bundle, folder: Path, model: onnx.ModelProto, **changes: Any) -> Bundle:
    """A Bundle in `folder` of this changed form of `bundle`'s model."""
    info = bundle.info.model_copy(update=changes)
    variant = variant_that_is(pruned=info.pruning, int8=info.quantization)
    draft = Bundle(folder, bundle.changed_to(variant).model_copy(update=changes))
    bundle.copy_files(folder, skip=(info.model_file, REFERENCE_FILE))
    draft.model_path.write_bytes(model.SerializeToString())
    inputs = [case.inputs for case in read_cases(bundle.path)]
    record_references(draft, inputs, f"run {info.name} as {variant}")
    return seal(folder, draft.info)


def _measure(model: onnx.ModelProto, bundle: Bundle, calibration: Calibration) -> Ranges:
    return measure_ranges(model, range_rules(model), calibration.inputs(bundle), calibration.count)


def ready_for_int8(bundle: Bundle) -> onnx.ModelProto:
    model = read_model(bundle.model_path)
    with blaming_the_model(f"prepare {bundle.info.name} for int8"):
        return simplified(model)
