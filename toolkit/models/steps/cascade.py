"""Cascades: making a model into an early stage, and putting early stages before a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle, cascade, seal
from toolkit.errors import InputError
from toolkit.execution.ready import run_job
from toolkit.models.steps.distill import stage_description
from toolkit.models.steps.step import Step, StepContext
from toolkit.models.store import making_models
from toolkit.tasks import task_of


@dataclass(frozen=True)
class MakeStage(Step):
    """Make an early stage of a model, or of the first `depth` of its operations."""

    name, technique = "stage", "cascade"

    kind: cascade.StageKind
    depth: float = 0.0
    seconds: float = 0.0

    @property
    def uses_calibration(self) -> bool:
        return True

    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        from toolkit.compression.distillation.jobs import DISTILLATION_VERSION

        training = context.training if self.kind != "reduced" else None
        return [DISTILLATION_VERSION, training.key if training else context.samples_key]

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        with making_models():
            from toolkit.compression.cascade.jobs import StageSettings, make_stage

        assert context.samples
        training = context.training if self.kind != "reduced" else None
        settings = StageSettings(
            stage_description(bundle, context),
            training.labelled() if training else None,
            self.depth,
            self.kind == "exit",
            self.seconds,
        )
        title, runtime = f"Making an early stage of {bundle.info.name}", BACKENDS["onnxruntime"]
        return run_job(title, runtime, make_stage, bundle, folder, settings, context.samples)


@dataclass(frozen=True)
class Cascade(Step):
    """Let early stages answer before a model, which stays the Bundle's main component."""

    name, technique = "cascade", "cascade"

    # Each stage's rule, with the Bundle that `MakeStage` made for it.
    stages: tuple[tuple[cascade.Stage, Bundle], ...] = ()

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        if not self.stages:
            return InputError(
                "A cascade's stages and thresholds are chosen by measuring them on your data.",
                "Make one with `toolkit tune MODEL --data PATH`.",
            )
        return super().refusal(bundle, context)

    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        return [[stage.model_dump(mode="json"), made.checksum] for stage, made in self.stages]

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        components = {stage.name: made for stage, made in self.stages}
        for _, made in self.stages:
            components |= {name: made.component(name) for name in made.info.components}
        described = cascade.Cascade(
            stages=tuple(stage for stage, _ in self.stages),
            options=task_of(bundle).cascade_options(context.training_options),
        )
        # The Bundle suits a CPU only if the int8 of every stage does.
        targets = (own.info.target for own in (bundle, *components.values()))
        changes = {"cascade": described, "target": next(filter(None, targets), None)}
        whole = bundle.with_components(folder, components)
        return seal(folder, whole.changed_to(bundle.info.variant).model_copy(update=changes))

    def to_json(self) -> dict[str, Any]:
        stages = [
            {"name": stage.name, "threshold": stage.threshold, "recipe": list(made.info.recipe)}
            for stage, made in self.stages
        ]
        return {"step": self.name, "stages": stages}
