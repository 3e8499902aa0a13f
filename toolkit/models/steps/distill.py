"""Distillation: training a student, or what pruning has left, to answer as the source does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle, BundleInfo
from toolkit.compression.distillation import jobs
from toolkit.compression.distillation.jobs import Family
from toolkit.errors import InputError, Unsupported, suggest
from toolkit.execution.ready import run_job
from toolkit.files import scratch_folder
from toolkit.models.steps.step import Step, StepContext, needs_calibration
from toolkit.models.store import making_models
from toolkit.tasks import task_of

_DEFAULT_SECONDS = 300.0


@dataclass(frozen=True)
class TrainedStep(Step):
    """A Step that learns from the context's training data."""

    @property
    def uses_calibration(self) -> bool:
        return True

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        if refusal := super().refusal(bundle, context):
            return refusal
        if context.training is None:
            return needs_calibration(bundle, f"Training {bundle.info.name} needs sample inputs.")
        return context.training.refusal()

    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        with making_models():
            assert context.training
            return context.training.key

    def sample_digests(self, bundle: Bundle, context: StepContext) -> list[str]:
        assert context.training
        return context.training.digests


@dataclass(frozen=True)
class Distill(TrainedStep):
    """Replace a text classifier by a small student that has its tokenizer and its embeddings.

    No such student can stand for a search model. Its student is itself, pruned and trained again.
    """

    name, technique, options = "distill", "distilled", ("student",)

    family: Family = "recurrent"
    seconds: float = _DEFAULT_SECONDS

    def __post_init__(self) -> None:
        if self.family not in (families := get_args(Family)):
            raise InputError(
                f"There is no student named {self.family!r}.", suggest(str(self.family), families)
            )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(options.get("student", "recurrent"))

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        task, options = task_of(bundle), context.training_options
        reason = task.why_no_stages(options) or (None if bundle.info.text else "it reads no texts")
        if reason and not task.student_ratio:
            return Unsupported(
                f"{bundle.info.name} can have no student: {reason}.", "Use --variant pruned-int8."
            )
        return super().refusal(bundle, context)

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        assert context.training
        if ratio := task_of(bundle).student_ratio:
            from toolkit.models.steps.prune import Prune

            with scratch_folder() as scratch:
                pruned = Prune(ratio).apply(bundle, scratch, context)
                return Recover(self.seconds).apply(pruned, folder, context)
        info = stage_description(bundle, context).model_copy(update={"savings": ()})
        with scratch_folder() as scratch:
            training = jobs.Training(context.training.labelled(), self.seconds, scratch / "a.onnx")
            title = f"Training a {self.family} student of {info.name}"
            run_job(
                title, BACKENDS["torch"], jobs.train_student, bundle, info, self.family, training
            )
            return _saved(bundle, folder, info, training.output)


@dataclass(frozen=True)
class Recover(TrainedStep):
    """Train a pruned model to give the source's outputs again."""

    name, technique = "recover", "pruned"

    seconds: float = _DEFAULT_SECONDS

    def __post_init__(self) -> None:
        if not (isinstance(self.seconds, int | float) and 0 < self.seconds < math.inf):
            raise InputError(f"--recover cannot be {self.seconds!r}.", "Give seconds, above 0.")

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        if task_of(bundle).cascade_options(context.training_options) or bundle.info.fixed_batch:
            return Unsupported(
                f"{bundle.info.name} cannot be trained on batches of these samples.",
                "Leave out --recover.",
            )
        return super().refusal(bundle, context)

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        assert context.training
        with scratch_folder() as scratch:
            training = jobs.Training(context.training.labelled(), self.seconds, scratch / "a.onnx")
            title = f"Training pruned {bundle.info.name} to recover"
            run_job(title, BACKENDS["torch"], jobs.train_pruned, bundle, training)
            return _saved(bundle, folder, bundle.info, training.output)


def stage_description(bundle: Bundle, context: StepContext) -> BundleInfo:
    """Describe a student or a stage. For zero-shot, it has a logit for each label."""
    info, options = bundle.info, task_of(bundle).cascade_options(context.training_options)
    if not options:
        return info
    shape = "batch", len(options["candidate_labels"])
    output = info.main_output.model_copy(update={"shape": shape})
    return info.model_copy(update={"outputs": (output,), "activations": {}})


def _saved(source: Bundle, folder: Path, info: BundleInfo, graph: Path) -> Bundle:
    return run_job(
        "Saving it", BACKENDS["onnxruntime"], jobs.save_trained, source, folder, info, graph
    )
