"""Making what `tune` chose again, with no search, and scoring it on the rows that confirmed it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from toolkit.backends import backend_named
from toolkit.bundle import Bundle
from toolkit.bundle.cascade import Stage
from toolkit.data import DatasetSpec, Examples
from toolkit.deploy.executors import Executor
from toolkit.errors import InputError
from toolkit.evaluation.scoring import labels_in
from toolkit.hardware import Machine
from toolkit.models.embeddings import for_tuning
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.origin import Origin
from toolkit.models.recipes import apply_steps
from toolkit.models.saved_steps import step_from_json
from toolkit.models.steps.cascade import Cascade
from toolkit.models.steps.quantize import Quantize
from toolkit.models.steps.shortlist import Shortlists
from toolkit.models.steps.step import Step, StepContext
from toolkit.models.steps.training_data import TrainingData
from toolkit.results.records import Preparation, TuneResult
from toolkit.tasks import Task, task_of
from toolkit.tasks.common.retrieval import Retrieval
from toolkit.tuning.backends import AS_GIVEN
from toolkit.tuning.engines.candidates import with_padding
from toolkit.tuning.engines.data import divided
from toolkit.tuning.engines.prompt_lookup import with_lookup
from toolkit.tuning.engines.scoring import EngineScorer
from toolkit.tuning.gate import Gate
from toolkit.tuning.retrieval_data import with_fewer_queries, with_smaller_corpus
from toolkit.tuning.search import context_for_ranges
from toolkit.tuning.split import Parts, read_examples, split
from toolkit.tuning.trials import Scorer, Trial

SavedSteps = Sequence[Mapping[str, Any]]

_PLAIN_INT8 = Quantize("plain")


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What a run of `tune` chose, and what it was given."""

    result: TuneResult
    format: str
    recipe: SavedSteps
    # The rules of a cascade's early stages.
    stages: Sequence[Stage]
    has_lookup: bool
    cpu: Machine
    data: DatasetSpec
    calibration: DatasetSpec | None

    @property
    def preparation(self) -> Preparation:
        assert self.result.preparation
        return self.result.preparation

    @property
    def gate(self) -> Gate:
        result = self.result
        max_changed = result.guarantee.max_changed if result.guarantee else None
        return Gate(result.max_drop, result.strict, len(result.split.confirm), max_changed)


@dataclass(frozen=True)
class Remade:
    bundle: Bundle
    # The model as it came, which no gate applies to.
    base: Bundle
    _confirm: Callable[[Executor, Trial], object]

    def confirmed(self, executor: Executor) -> Trial:
        """Score it as `tune` did. The trial has a refusal if it does not pass the same gate."""
        is_base = self.bundle.checksum == self.base.checksum
        trial = Trial(self.bundle.info.variant, bundle=self.base if is_base else self.bundle)
        self._confirm(executor, trial)
        return replace(trial, refusal=None) if is_base else trial


def remake(origin: Origin, choice: Choice) -> Remade:
    examples = read_examples(origin, choice.data)
    first = backend_named(choice.preparation.baseline_backend)
    if isinstance(origin, EngineOrigin):
        return _on_engine(origin, _untuned(origin.bundle(first.format)), examples, choice)
    if choice.data.source is not None:
        origin.check_conversion(examples, [choice.format])
    base = _untuned(for_tuning(origin.bundle(first.format)))
    task, label_map = task_of(base).for_data(examples), choice.data.label_map
    examples = task.for_scoring(examples, label_map)
    has_labels = examples.labels or choice.data.names_labels
    labels = labels_in(task, examples, label_map) if has_labels else None
    parts = _parts(base, task, examples, choice)

    start = base if choice.format == base.info.format else origin.bundle(choice.format)
    if choice.result.chosen.recipe == AS_GIVEN:
        start = origin.supplied[choice.result.chosen.variant].bundle(choice.format)
    bundle = _replayed(start, choice.recipe, choice.stages, _context(base, parts, choice))

    def confirm(executor: Executor, trial: Trial) -> None:
        scorer = Scorer(base, [first], executor, parts, labels, choice.gate)
        scorer.confirm(trial, backend_named(choice.result.chosen.backend or first.name))

    return Remade(bundle, base, confirm)


def _untuned(bundle: Bundle) -> Bundle:
    return Bundle(bundle.path, bundle.info.model_copy(update={"tuning": None}))


def _parts(base: Bundle, task: Task, examples: Examples, choice: Choice) -> Parts:
    """Split the data as the run did, and cut it to the sizes that its budget allowed."""
    result, seconds = choice.result, choice.preparation.sample_seconds
    parts = split(base, examples, choice.calibration, result.split.seed)
    if isinstance(task, Retrieval) and seconds:
        smaller = with_fewer_queries if task.task.reranks else with_smaller_corpus
        parts = smaller(parts, seconds, result.budget_seconds)
    confirm = parts.confirm[: len(result.split.confirm)]
    _check_rows(confirm.rows, choice)
    return replace(
        parts,
        search=parts.search[: len(result.split.search)],
        confirm=confirm,
        calibration=replace(parts.calibration, effort=choice.preparation.effort),
    )


def _check_rows(rows: Sequence[int], choice: Choice) -> None:
    if tuple(rows) != choice.result.split.confirm:
        raise InputError(
            f"{choice.result.split.data} no longer splits into the rows that {choice.result.model} "
            "was confirmed on."
        )


def _context(base: Bundle, parts: Parts, choice: Choice) -> StepContext:
    context, prepared = StepContext(base, (choice.cpu,), parts.calibration), choice.preparation
    if parts.training is None or not is_trained(choice.recipe):
        return context
    teacher = base
    if prepared.teacher == "int8":
        teacher = apply_steps(base, [_PLAIN_INT8], context_for_ranges(context))
    training = TrainingData(parts.training, teacher, prepared.labelling_seconds)
    return replace(context, given_training=training)


def is_trained(recipe: SavedSteps) -> bool:
    """Return whether a Recipe learns from samples, for a time that decides how far it gets."""
    return any(
        step.get("step") in ("distill", "recover")
        or (step.get("step") == "stage" and step.get("kind") != "reduced")
        or any(is_trained(stage["recipe"]) for stage in step.get("stages", ()))
        for step in recipe
    )


def _replayed(
    start: Bundle, recipe: SavedSteps, rules: Sequence[Stage], context: StepContext
) -> Bundle:
    """Apply the steps of `recipe` that `start` has not had, each as the search applies it."""

    def stage_made(rule: Stage, saved: Mapping[str, Any]) -> tuple[Stage, Bundle]:
        source = context.original if rule.kind == "student" else start
        return rule, _replayed(source, saved["recipe"], (), context)

    steps: list[Step] = [
        Cascade(tuple(stage_made(*own) for own in zip(rules, saved["stages"], strict=True)))
        if saved["step"] == Cascade.name
        else step_from_json(saved)
        for saved in recipe[len(start.info.recipe) :]
    ]
    if steps[:1] == [_PLAIN_INT8]:
        return apply_steps(
            apply_steps(start, steps[:1], context_for_ranges(context)), steps[1:], context
        )
    return apply_steps(start, steps, context)


def _on_engine(origin: EngineOrigin, base: Bundle, examples: Examples, choice: Choice) -> Remade:
    task, rows = task_of(base), choice.result.split
    examples = task.for_scoring(examples, None)
    data = divided(origin, task, examples, choice.calibration, rows.seed)
    _check_rows(data.confirm[: len(rows.confirm)], choice)
    steps = list(choice.recipe[len(base.info.recipe) :])
    make: Callable[[], Bundle] = partial(origin.bundle, choice.format)
    if steps and "method" in steps[0] and origin.convert:
        first = steps.pop(0)
        text = data.text if "calibration" in first else ""
        make = partial(origin.convert, choice.format, first["method"], text)
    bundle = make()
    for step in steps:
        match step:
            case {"step": "shorter-window", "padding_seconds": padding}:
                bundle = with_padding(bundle, padding)
            case {"step": "shortlist", "share": share}:
                bundle = Shortlists(bundle, data.prompts).of_share(share)
            case _:
                raise InputError(f"An engine's model has no step {dict(step)}.")

    def confirm(executor: Executor, trial: Trial) -> None:
        EngineScorer(base, executor, examples, rows.search, rows.confirm, choice.gate).confirm(
            trial
        )

    return Remade(with_lookup(bundle) if choice.has_lookup else bundle, base, confirm)
