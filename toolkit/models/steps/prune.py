"""Pruning a model: removing channels and heads, or reducing its resolution or tokens."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from pydantic import ValidationError

from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle
from toolkit.errors import InputError, suggest
from toolkit.execution.ready import run_job
from toolkit.files import home, locked, value_digest, write_atomically
from toolkit.models.steps.distill import Recover
from toolkit.models.steps.quantize import Quantize
from toolkit.models.steps.step import Step, StepContext, needs_calibration
from toolkit.models.store import making_models

if TYPE_CHECKING:
    from toolkit.compression.jobs import QuantizeSettings
    from toolkit.compression.pruning.plan import PruningAnalysis

# The values of --prune-by. The positions are an image's pixels or a vision transformer's tokens.
PrunedPart = Literal["weights", "positions"]

DEFAULT_RATIO = 0.25
_RUNTIME = "onnxruntime"


@dataclass(frozen=True)
class Prune(Step):
    """Remove `ratio` of a model's compute."""

    name, technique, options = "prune", "pruned", ("prune", "prune_by", "recover")

    ratio: float = DEFAULT_RATIO
    by: PrunedPart = "weights"

    def __post_init__(self) -> None:
        if not (isinstance(self.ratio, int | float) and 0 < self.ratio < 1):
            raise InputError(
                f"--prune cannot be {self.ratio!r}.",
                "Give the share of the compute to remove, above 0 and below 1, such as 0.4.",
            )
        if self.by not in (parts := get_args(PrunedPart)):
            raise InputError(
                f"A model cannot be pruned by {self.by!r}.", suggest(str(self.by), parts)
            )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(options.get("prune", DEFAULT_RATIO), options.get("prune_by", "weights"))

    @classmethod
    def steps_from(cls, options: Mapping[str, Any]) -> tuple[Step, ...]:
        step = cls.from_options(options)
        if "recover" in options and step.by != "weights":
            raise InputError("--recover is for pruned weights.", "Leave out --prune-by.")
        return (step, Recover(options["recover"])) if "recover" in options else (step,)

    @property
    def uses_calibration(self) -> bool:
        return self.by == "weights"

    @property
    def runs_last(self) -> bool:
        # Positions are pruned without a refit, so one int8 model serves every ratio.
        return self.by == "positions"

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        refusal = super().refusal(bundle, context)
        if not refusal and self.uses_calibration and context.calibration is None:
            return needs_calibration(bundle, f"Pruning {bundle.info.name} needs sample inputs.")
        return refusal

    def joined_with(self, following: Step) -> Step | None:
        if self.by == "weights" and isinstance(following, Quantize):
            return PruneAndQuantize(self, following)
        return None

    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        with making_models():
            from toolkit.compression.jobs import RECIPE_VERSION

        return [RECIPE_VERSION, super().cache_key(bundle, context)]

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        from toolkit.compression.jobs import PositionSettings, reduce_positions

        if self.by == "weights":
            return _prune_weights(bundle, folder, context, self.ratio, None)
        title = f"Pruning {self.ratio:.0%} of {bundle.info.name} by its positions"
        settings = PositionSettings(self.ratio, context.original.model_path)
        return run_job(title, BACKENDS[_RUNTIME], reduce_positions, bundle, folder, settings)


@dataclass(frozen=True)
class PruneAndQuantize(Step):
    """Prune and quantize in one job, so that one refit of the weights makes up for both errors."""

    prune: Prune
    quantize: Quantize

    @property
    def parts(self) -> tuple[Step, ...]:
        return self.prune, self.quantize

    @property
    def uses_calibration(self) -> bool:
        return True

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        refusal = self.prune.refusal(bundle, context)
        if not refusal and self.quantize.method == "plain":
            return InputError("A pruned model is always fitted.", "Leave out --recipe plain.")
        return refusal

    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        return self.quantize.cache_key(bundle, context)

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        int8 = self.quantize.settings(bundle, context)
        return _prune_weights(bundle, folder, context, self.prune.ratio, int8)

    def verify(self, result: Bundle) -> None:
        self.quantize.verify(result)


def _prune_weights(
    bundle: Bundle,
    folder: Path,
    context: StepContext,
    ratio: float,
    int8: "QuantizeSettings | None",
) -> Bundle:
    from toolkit.compression.jobs import PruneSettings, prune

    assert context.samples
    settings = PruneSettings(sensitivity_analysis(bundle, context).cuts(ratio), int8)
    title = f"Making {bundle.info.name} {'pruned-int8' if int8 else 'pruned'}, {ratio:.0%} smaller"
    return run_job(title, BACKENDS[_RUNTIME], prune, bundle, folder, settings, context.samples)


def sensitivity_analysis(bundle: Bundle, context: StepContext) -> "PruningAnalysis":
    """Measure what pruning each part of a model costs. The result is kept, and serves any ratio."""
    with making_models():
        from toolkit.compression.jobs import RECIPE_VERSION, analyze_pruning
        from toolkit.compression.pruning.plan import PruningAnalysis

    assert context.samples
    key = value_digest([RECIPE_VERSION, bundle.checksum, *context.samples_key])[:32]
    file, name = home() / "surveys" / f"{key}.json", bundle.info.name
    with locked(f"analysis-{key}", f"analysing {name}"):
        with suppress(OSError, ValidationError):
            return PruningAnalysis.model_validate_json(file.read_bytes())
        title = f"Analysing how sensitive {name} is to pruning"
        analysis = run_job(title, BACKENDS[_RUNTIME], analyze_pruning, bundle, context.samples)
        write_atomically(file, analysis.model_dump_json())
    return analysis
