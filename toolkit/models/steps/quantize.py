"""Quantizing a model to int8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from toolkit import progress
from toolkit.agreement.limits import check_max_drop
from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle, SelfCheck, Target
from toolkit.errors import GateError, InputError, suggest
from toolkit.execution.ready import run_job
from toolkit.hardware import Machine
from toolkit.models.sources.manifests import shipped_ranges
from toolkit.models.steps.step import Step, StepContext, needs_calibration
from toolkit.models.store import making_models

if TYPE_CHECKING:
    from toolkit.compression.jobs import QuantizeSettings

# The values of --recipe. `plain` is round-to-nearest, and is the only one that needs no data.
# `fitted` is GPTQ, and `static` adds fixed activation scales for matmuls to that.
Method = Literal["plain", "fitted", "static"]


@dataclass(frozen=True)
class Quantize(Step):
    """Make the weights and activations int8. With data, the result is checked and repaired."""

    name, technique, options = "quantize", "int8", ("recipe",)

    method: Method = "plain"
    # The points that an output may lose in the self-check. By default each kind has its own limit.
    max_drop: float | None = None

    def __post_init__(self) -> None:
        if self.method not in (methods := get_args(Method)):
            raise InputError(
                f"There is no int8 recipe named {self.method!r}.",
                suggest(str(self.method), methods),
            )
        check_max_drop(self.max_drop)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        default = "fitted" if "calibration" in options else "plain"
        return cls(options.get("recipe", default), options.get("max_drop"))

    @property
    def uses_calibration(self) -> bool:
        return True

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        if (refusal := super().refusal(bundle, context)) or context.calibration is not None:
            return refusal
        if self.method != "plain":
            return needs_calibration(bundle, f"The {self.method} recipe needs sample inputs.")
        if bundle.info.convolutional and shipped_ranges(bundle) is None:
            cause = f"int8 for {bundle.info.name} needs sample inputs, as it is convolutional."
            return needs_calibration(bundle, cause)
        return None

    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        with making_models():
            from toolkit.compression.jobs import RECIPE_VERSION

        settings = self.settings(bundle, context)
        data = settings.shipped.ranges if settings.shipped else context.samples_key
        return [RECIPE_VERSION, settings.target.model_dump(), data]

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        from toolkit.compression.jobs import quantize

        settings, runtime = self.settings(bundle, context), BACKENDS["onnxruntime"]
        title = f"Quantizing {bundle.info.name} for {settings.target.name}"
        return run_job(title, runtime, quantize, bundle, folder, settings, context.samples)

    def settings(self, bundle: Bundle, context: StepContext) -> "QuantizeSettings":
        """Return the settings of the job. Without data, it uses the ranges of a zoo entry."""
        from toolkit.compression.jobs import MeasuredRanges, QuantizeSettings

        file = None if context.samples else shipped_ranges(bundle)
        shipped = MeasuredRanges(file.data, file.ranges) if file else None
        return QuantizeSettings(int8_target(context.cpus), self.method, self.max_drop, shipped)

    def verify(self, result: Bundle) -> None:
        info, check = result.info, self_check_of(result)
        if check is None or check.failure is None:
            return
        name = f"{info.variant} {info.name}"
        # A user who prunes expects a loss, so only a limit of their own makes it an error.
        if info.pruning and self.max_drop is None:
            progress.warn(f"{name} is far from float: {check.failure}. Prune less.")
            return
        remedy = "Prune less" if info.pruning else "Use --variant float"
        raise GateError(
            f"{name} is too far from float, and could not be repaired: {check.failure}.",
            f"{remedy}, or allow the loss with `toolkit get model --max-drop POINTS`. If the "
            "output is of another kind, say so with --output-kind NAME=KIND.",
        )


def int8_target(cpus: Sequence[Machine]) -> Target:
    """Return the target for the first CPU. It has 8-bit weights only if all the CPUs can sum them.

    That way, the model that `tune` measures on one CPU is the model that runs on the other.
    """
    from toolkit.compression.jobs import target_for

    first, *others = map(target_for, cpus)
    return first if all(other.any_features for other in others) else Target(name=first.name)


def self_check_of(bundle: Bundle) -> SelfCheck | None:
    return bundle.info.quantization.check if bundle.info.quantization else None
