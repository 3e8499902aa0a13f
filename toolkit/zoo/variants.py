"""A model's variants: which there can be, which suits a CPU, and making them."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.builds.catalog import int8_kernels
from toolkit.bundle import Bundle, variant_named
from toolkit.data import Columns
from toolkit.errors import InputError
from toolkit.hardware import Machine, detect
from toolkit.runners.ready import run_job
from toolkit.zoo.manifests import RangesFile, entry_for
from toolkit.zoo.store import making_models, stored


@dataclass(frozen=True)
class Int8Options:
    """The CPU that int8 is for, and the user's own calibration data, if any."""

    machine: Machine = field(default_factory=detect)
    calibration: str | Path | None = None
    columns: Columns = field(default_factory=Columns)

    def __post_init__(self) -> None:
        if self.calibration is not None and not os.path.exists(self.calibration):  # noqa: PTH110  (to Path, '' is '.')
            raise InputError(
                f"There is no file or folder {str(self.calibration)!r}.",
                "Check the --calibration path.",
            )


def int8_obstacle(bundle: Bundle, options: Int8Options) -> InputError | None:
    """What is known, without trying, to stand between a float Bundle and int8."""
    info = bundle.info
    if info.format != "onnx":
        return InputError(f"The {info.format} format has no int8 variant.", "Use the onnx format.")
    if info.convolutional and options.calibration is None and _shipped_ranges(bundle) is None:
        return InputError(
            f"int8 for {info.name} needs sample inputs, as it is convolutional.",
            "Give --calibration a few hundred typical photos (with --preprocess), or an .npz "
            "file of inputs.",
        )
    return None


def choose_variant(bundle: Bundle, options: Int8Options) -> tuple[Bundle, str]:
    """The variant that should be fastest on the CPU, and why."""
    info, cpu = bundle.info, options.machine.name
    if info.variant != "float":
        return in_variant(bundle, None, options), f"The model is {info.variant} already."
    kernels = int8_kernels(options.machine)
    if kernels is None:
        return bundle, f"{cpu} has no fast int8 instructions, so float is likely the fastest."
    if obstacle := int8_obstacle(bundle, options):
        return bundle, str(obstacle)
    try:
        quantized = in_variant(bundle, "int8", options)
    except InputError as error:
        if options.calibration is not None:
            raise
        return bundle, error.message
    return quantized, f"{cpu} has {kernels}, which runs int8 faster than float."


def in_variant(bundle: Bundle, variant: str | None, options: Int8Options) -> Bundle:
    """`bundle` as `variant`; None leaves it as it is."""
    info = bundle.info
    if variant is None or variant_named(variant) == info.variant:
        if options.calibration is not None and info.variant != "float":
            progress.warn(f"{info.name} is {info.variant} already, so --calibration is not used.")
        return bundle
    if info.variant != "float":
        raise InputError(
            f"{info.name} is {info.variant}, and {variant} cannot be made from that.",
            "Leave out --variant, or start from the float model.",
        )
    if obstacle := int8_obstacle(bundle, options):
        raise obstacle

    with making_models():
        from toolkit.optimize.calibration import read_calibration
        from toolkit.optimize.quantize import RECIPE_VERSION, ShippedRanges, quantize, target_for

    calibration = None
    if options.calibration is not None:
        calibration = read_calibration(Path(options.calibration), bundle, options.columns)
        if not info.convolutional:
            progress.note(f"{info.name} scales each row as it runs, so it needs no calibration.")
            calibration = None
    file = None if calibration else _shipped_ranges(bundle)
    shipped = ShippedRanges(file.data, file.ranges) if file else None
    scales = calibration.digest(bundle) if calibration else shipped and shipped.ranges
    target = target_for(options.machine)

    def make(folder: Path) -> Bundle:
        title, backend = f"Quantizing {info.name} for {target.name}", BACKENDS["onnxruntime"]
        return run_job(title, backend, quantize, bundle, folder, target, calibration, shipped)

    recipe = ["int8", RECIPE_VERSION, bundle.checksum, target.model_dump(), scales]
    return stored(f"{info.name} int8", recipe, make)


def _shipped_ranges(bundle: Bundle) -> RangesFile | None:
    source = bundle.info.source
    entry = entry_for(source.name, source.revision) if source.revision else None
    return entry.read_ranges() if entry else None
