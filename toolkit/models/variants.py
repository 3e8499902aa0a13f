"""A model's variants: which there can be, and which suits a CPU."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.bundle import Bundle, SelfCheck, variant_named
from toolkit.data import Columns
from toolkit.errors import GateError, InputError, Unsupported, suggest
from toolkit.hardware import Machine, detect
from toolkit.hardware.features import int8_kernels
from toolkit.models import building
from toolkit.models.store import making_models
from toolkit.tasks import task_type_of

DEFAULT_RATIO = 0.25
PRUNED_PARTS = ("weights", "positions")
# With less of its work in int8 than this, a model is seldom faster than in float.
_MIN_INT8_SHARE = 0.5


@dataclass(frozen=True)
class VariantOptions:
    """The CPU that a variant is for, and how it is to be made."""

    machine: Machine = field(default_factory=detect)
    calibration: str | Path | None = None
    columns: Columns = field(default_factory=Columns)
    # The share of the compute that a pruned variant does without.
    prune: float | None = None
    recipe: str | None = None
    prune_by: str | None = None
    # The points that int8 may lose in its self-check. By default each kind of output has its own.
    max_drop: float | None = None
    # Whether a variant that failed its self-check is wanted all the same, to be measured.
    allows_unsound: bool = False

    def __post_init__(self) -> None:
        if self.calibration is not None and not os.path.exists(self.calibration):  # noqa: PTH110  (to Path, '' is '.')
            raise InputError(
                f"There is no file or folder {str(self.calibration)!r}.",
                "Check the --calibration path.",
            )
        ratio = self.prune
        if ratio is not None and not (isinstance(ratio, int | float) and 0 < ratio < 1):
            raise InputError(
                f"--prune cannot be {ratio!r}.",
                "Give the share of the compute to remove, above 0 and below 1, such as 0.4.",
            )
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise InputError(
                f"--max-drop cannot be {self.max_drop}.", "Give it in points, from 0 up."
            )
        if self.prune_by not in (None, *PRUNED_PARTS):
            raise InputError(
                f"A model cannot be pruned by {self.prune_by!r}.",
                suggest(str(self.prune_by), PRUNED_PARTS),
            )
        if self.recipe not in (None, *building.RECIPES):
            raise InputError(
                f"There is no int8 recipe named {self.recipe!r}.",
                suggest(str(self.recipe), building.RECIPES),
            )

    @classmethod
    def taken_from(
        cls, options: dict[str, Any], variants: Collection[str | None], machine: Machine
    ) -> "VariantOptions":
        """Remove these options from a function's keyword arguments. `variants` were asked for."""
        given = {
            n: options.pop(n, None)
            for n in ("calibration", "columns", "prune", "prune_by", "recipe")
        }
        made = cls(machine, **{name: value for name, value in given.items() if value is not None})
        names = [variant_named(name) for name in variants if name is not None]
        if (made.prune or made.prune_by) and not any("pruned" in name for name in names):
            raise InputError("--prune is for pruned variants.", "Add --variant pruned-int8.")
        if made.recipe and not any("int8" in name for name in names):
            raise InputError("--recipe is for int8 variants.", "Add --variant int8.")
        return made


def obstacle(bundle: Bundle, variant: str, options: VariantOptions) -> InputError | None:
    """What is known, without trying, to stand between a float Bundle and `variant`."""
    info, machine, recipe = bundle.info, options.machine, options.recipe
    if not task_type_of(info).has_variants:
        return Unsupported(
            f"An estimator has no {variant} variant: it is kept exact.", "Use --variant float."
        )
    if variant == "bf16":
        return (
            None
            if building.has_bf16(machine)
            else InputError(
                f"{machine.name} has no bf16 instructions ({' or '.join(building.BF16_FEATURES)}).",
                "Use --variant int8, or name a CPU that has them with --target.",
            )
        )
    if info.format != "onnx":
        return Unsupported(
            f"The {info.format} format has no {variant} variant.", "Use the onnx format."
        )
    if variant == "pruned-int8" and recipe == "plain":
        return InputError("A pruned model is always fitted.", "Leave out --recipe plain.")
    if options.calibration is not None:
        return None
    if variant != "int8":
        return _no_data(bundle, f"Pruning {info.name} needs sample inputs.")
    if recipe not in (None, "plain"):
        return _no_data(bundle, f"The {recipe} recipe needs sample inputs.")
    if info.convolutional and building.shipped_ranges(bundle) is None:
        return _no_data(
            bundle, f"int8 for {info.name} needs sample inputs, as it is convolutional."
        )
    return None


def _no_data(bundle: Bundle, cause: str) -> InputError:
    wanted = task_type_of(bundle.info).processor_type.calibration_hint
    return InputError(cause, f"Give --calibration {wanted}. Labels are not needed.")


def choose_variant(bundle: Bundle, options: VariantOptions) -> tuple[Bundle, str]:
    """The variant that should be fastest on the CPU, and why."""
    info, cpu = bundle.info, options.machine.name
    if info.variant != "float" or info.tuning:
        how = "tuned" if info.tuning else info.variant
        return in_variant(bundle, None, options), f"The model is {how} already."
    kernels = int8_kernels(options.machine)
    if kernels is None:
        return bundle, f"{cpu} has no fast int8 instructions, so float is likely the fastest."
    if found := obstacle(bundle, "int8", options):
        return bundle, str(found)
    if options.calibration is None and not _is_safe_without_data(bundle):
        cause = "int8 can ruin this kind of model, and there are no sample inputs to check it on."
        return bundle, str(_no_data(bundle, cause))
    try:
        quantized = in_variant(bundle, "int8", replace(options, allows_unsound=True))
    except InputError as error:
        if options.calibration is not None and not isinstance(error, Unsupported):
            raise
        return bundle, error.message
    check = _self_check(quantized)
    if check and check.failure:
        return bundle, f"int8 is too far from float, even after repair: {check.failure}."
    if check and check.repairs and check.int8_share < _MIN_INT8_SHARE:
        return bundle, (
            f"To stay close to float, int8 leaves {1 - check.int8_share:.0%} of the work in float, "
            "so it is unlikely to be faster. `toolkit tune` times both."
        )
    return quantized, f"{cpu} has {kernels}, which runs most models faster in int8."


def _is_safe_without_data(bundle: Bundle) -> bool:
    """Whether int8 has been measured on its kind: a zoo entry's ranges, or a transformer."""
    info = bundle.info
    if info.convolutional:
        return building.shipped_ranges(bundle) is not None
    processor = task_type_of(info).processor_type
    reads_tokens = processor.tokenizes or info.main_input.dtype.startswith("int")
    if any("attention" in saving for saving in info.savings):
        return reads_tokens or processor.defines_inputs
    with making_models():
        from toolkit.graph.onnx_files import has_attention
    return reads_tokens and has_attention(bundle.model_path)


def _self_check(bundle: Bundle) -> SelfCheck | None:
    return bundle.info.quantization.check if bundle.info.quantization else None


def in_variant(bundle: Bundle, variant: str | None, options: VariantOptions) -> Bundle:
    """`bundle` as `variant`; None leaves it as it is. One that fails its self-check is refused."""
    made = _made(bundle, variant, options)
    check, name = _self_check(made), f"{made.info.variant} {made.info.name}"
    if made is bundle or not (check and check.failure) or options.allows_unsound:
        return made
    if made.info.pruning and options.max_drop is None:
        progress.warn(f"{name} is far from float: {check.failure}. Prune less.")
        return made
    remedy = "Prune less" if made.info.pruning else "Use --variant float"
    raise GateError(
        f"{name} is too far from float, and could not be repaired: {check.failure}.",
        f"{remedy}, or allow the loss with `toolkit get model --max-drop POINTS`. If the output is "
        "of another kind, say so with --output-kind NAME=KIND.",
    )


def _made(bundle: Bundle, variant: str | None, options: VariantOptions) -> Bundle:
    info = bundle.info
    if variant is None or variant_named(variant) == info.variant:
        for name in ("calibration", "prune", "recipe") if info.variant != "float" else ():
            if getattr(options, name) is not None:
                progress.warn(f"{info.name} is {info.variant} already, so --{name} is not used.")
        return bundle
    if info.variant != "float" and (info.variant, variant) != ("pruned", "pruned-int8"):
        raise InputError(
            f"{info.name} is {info.variant}, and {variant} cannot be made from that.",
            "Leave out --variant, or start from the float model.",
        )
    change = "int8" if info.variant == "pruned" else variant
    if options.prune_by == "positions" and "pruned" in change and info.format == "onnx":
        whole = in_variant(bundle, "int8" if "int8" in change else None, options)
        return building.thinned(whole, bundle, options.prune or DEFAULT_RATIO)
    if found := obstacle(bundle, change, options):
        raise found
    if change == "bf16":
        return building.as_bf16(bundle, options.machine)

    with making_models():
        from toolkit.compression.calibration.samples import read_calibration
        from toolkit.compression.techniques import target_for

    target, calibration = target_for(options.machine), None
    if options.calibration is not None:
        calibration = read_calibration(Path(options.calibration), bundle, options.columns)
    if calibration is None or (change, options.recipe) == ("int8", "plain"):
        return building.plain_int8(bundle, target, calibration, options.max_drop)
    ratio = 0 if change == "int8" else options.prune or DEFAULT_RATIO
    if change == "pruned":
        return building.fitted(bundle, calibration, ratio, None, False)
    is_static = options.recipe == "static"
    return building.fitted(bundle, calibration, ratio, target, is_static, options.max_drop)
