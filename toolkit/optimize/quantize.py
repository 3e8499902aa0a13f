"""A float Bundle -> an int8 Bundle, with weights rounded one by one and no fitting."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from toolkit import progress
from toolkit.backends.loading import blaming_the_model
from toolkit.backends.reference import deviation, read_cases
from toolkit.bundle import REFERENCE_FILE, Bundle, Quantization, Target, seal, variant_that_is
from toolkit.errors import InputError, plural
from toolkit.hardware import Machine
from toolkit.optimize.calibration import Calibration, measure_ranges
from toolkit.optimize.import_onnx import record_references
from toolkit.optimize.onnx_files import read_model
from toolkit.optimize.per_row import quantize_products
from toolkit.optimize.static import Ranges, quantize_convolutions, tensors_to_calibrate, unclipped_tensors
from toolkit.optimize.streamline import simplified

# Raise this when the same inputs would give another model, so that stores rebuild theirs.
RECIPE_VERSION = 3

# With any of these, products are summed in 32 bits. Every 64-bit Arm CPU has asimd.
_WIDE_SUMS = ("avx512_vnni", "avx_vnni", "amx_int8", "asimd")
_SUSPECT_DEVIATION = 0.6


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
    return _measure(_simplified(bundle), bundle, calibration)


def quantize(
    bundle: Bundle,
    folder: Path,
    target: Target,
    calibration: Calibration | None,
    shipped: ShippedRanges | None,
) -> Bundle:
    """Convolutions take their scales from `calibration`, or else from `shipped`."""
    model, bits = _simplified(bundle), weight_bits(target)
    data, fixed = None, 0
    if calibration:
        ranges, data = _measure(model, bundle, calibration), str(calibration)
    elif shipped:
        ranges, data = shipped.ranges, shipped.data
        if not ranges.keys() >= set(tensors_to_calibrate(model)):
            raise InputError(
                f"The zoo's activation ranges do not match this export of {bundle.info.name}.",
                "Give --calibration a folder of photos.",
            )
    if data:
        fixed = quantize_convolutions(model, ranges, bits)
    recipe = in_words(bundle, fixed, quantize_products(model, bits))
    quantization = Quantization(recipe=recipe, weight_bits=bits, calibration=data)
    return derive(bundle, folder, model, quantization=quantization, target=target)


def in_words(bundle: Bundle, fixed: int, per_row: int) -> str:
    if not fixed + per_row:
        raise InputError(
            f"{bundle.info.name} has no float32 convolution or large matrix product to quantize.",
            "Use --variant float.",
        )
    counts = {"static": fixed, "per-row": per_row}
    return ", ".join(f"{kind} scales for {plural(n, 'layer')}" for kind, n in counts.items() if n)


def derive(bundle: Bundle, folder: Path, model: onnx.ModelProto, **changes: Any) -> Bundle:
    """A Bundle in `folder` of this changed form of `bundle`'s model."""
    info = bundle.info.model_copy(update=changes)
    variant = variant_that_is(pruned=info.pruning, int8=info.quantization)
    draft = Bundle(folder, bundle.changed_to(variant).model_copy(update=changes))
    bundle.copy_files(folder, skip=(info.model_file, REFERENCE_FILE))
    draft.model_path.write_bytes(model.SerializeToString())
    before = read_cases(bundle.path)
    record_references(draft, [case.inputs for case in before], f"run {info.name} as {variant}")
    if not info.pruning and deviation(before, read_cases(folder)) > _SUSPECT_DEVIATION:
        progress.warn(
            f"On made-up inputs, int8 {info.name} is far from float. Check with `toolkit eval`."
        )
    return seal(folder, draft.info)


def _measure(model: onnx.ModelProto, bundle: Bundle, calibration: Calibration) -> Ranges:
    names = tensors_to_calibrate(model)
    return measure_ranges(model, names, calibration.inputs(bundle), calibration.count, unclipped_tensors(model))


def _simplified(bundle: Bundle) -> onnx.ModelProto:
    model = read_model(bundle.model_path)
    with blaming_the_model(f"prepare {bundle.info.name} for int8"):
        return simplified(model)
