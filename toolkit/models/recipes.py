"""Recipes: the Steps that make a variant, and how a command's options become them."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from toolkit import progress
from toolkit.bundle import Bundle, write_info
from toolkit.data import Columns, DatasetSpec
from toolkit.errors import InputError, Unsupported, flag_for
from toolkit.hardware import Machine, detect
from toolkit.models.steps.step import Step, StepContext
from toolkit.models.store import stored
from toolkit.models.stored_variants import calibration_samples, record_calibration
from toolkit.tasks import task_type_of
from toolkit.techniques import TECHNIQUES, VARIANTS, techniques_in, variant_made_by, variant_named


@dataclass(frozen=True)
class Recipe:
    """The Steps that make a variant of a float model, with the CPU and the data that they use."""

    # An empty tuple gives the float model. With `None`, a model keeps the variant that it has.
    steps: tuple[Step, ...] | None = None
    machine: Machine = field(default_factory=detect)
    calibration: DatasetSpec | None = None
    # Whether to refuse a variant that failed its self-check. `eval` measures it instead.
    should_verify: bool = True
    # The names of the options that the user set, to warn about any that end up unused.
    option_names: tuple[str, ...] = ()

    @property
    def variant(self) -> str | None:
        return None if self.steps is None else variant_of(self.steps)


# One command's Recipe for each variant name. The key `None` is for when --variant is left out.
Recipes = Mapping[str | None, Recipe]


def step_type(technique: str) -> type[Step]:
    """Return the Step class of a technique, which is named as in a variant: "pruned", "int8"."""
    found: type[Step] = resolve_name(TECHNIQUES[technique])
    return found


def step_options() -> list[str]:
    """Return the keyword arguments that configure Steps."""
    return ["calibration", *(name for word in TECHNIQUES for name in step_type(word).options)]


def variant_of(steps: Sequence[Step]) -> str:
    return variant_made_by([step.technique for step in steps])


def recipes_from(
    arguments: dict[str, Any],
    variants: Collection[str | None],
    machine: Machine,
    *,
    max_drop: float | None = None,
    should_verify: bool = True,
) -> Recipes:
    """Build a Recipe for every variant, removing the options that it uses from `arguments`.

    `variants` are the ones that the user asked for. An option that none of them uses is refused.
    """
    columns = arguments.pop("columns", None)
    taken = {name: arguments.pop(name, None) for name in step_options()}
    given = {name: value for name, value in taken.items() if value is not None}
    calibration = calibration_data(given.get("calibration"), columns)
    steps = {w: step_type(w).steps_from({**given, "max_drop": max_drop}) for w in TECHNIQUES}
    names = [variant_named(name) for name in variants if name is not None]
    asked = {word for name in names for word in techniques_in(name)}
    for word in steps:
        if word not in asked and (unused := [n for n in step_type(word).options if n in given]):
            example = f"{word}-int8" if f"{word}-int8" in VARIANTS else word
            raise InputError(
                f"{flag_for(unused[0])} is for {word} variants.", f"Add --variant {example}."
            )

    def recipe_for(variant: str | None) -> Recipe:
        words = techniques_in(variant or "float")
        own = sorted((step for word in words for step in steps[word]), key=_runs_last)
        return Recipe(
            tuple(own) if variant else None, machine, calibration, should_verify, tuple(given)
        )

    return {variant: recipe_for(variant) for variant in (None, *VARIANTS)}


def calibration_data(path: str | Path | None, columns: Columns | None) -> DatasetSpec | None:
    """Return the data that --calibration names, or raise an InputError if it does not exist."""
    if path is None:
        return None
    if not os.path.exists(path):  # noqa: PTH110  (Path('') would name the current folder)
        raise InputError(
            f"There is no file or folder {str(path)!r}.", "Check the --calibration path."
        )
    return DatasetSpec.of(path, columns)


def apply_recipe(bundle: Bundle, recipe: Recipe) -> Bundle:
    """Return `bundle` in the Recipe's variant. Steps that it has already had are skipped."""
    info, variant = bundle.info, recipe.variant
    if recipe.steps is None or variant == info.variant:
        for name in recipe.option_names if info.variant != "float" else ():
            progress.warn(
                f"{info.name} is {info.variant} already, so {flag_for(name)} is not used."
            )
        return bundle
    if info.cascade or not (info.variant == "float" or str(variant).startswith(f"{info.variant}-")):
        what = "a cascade" if info.cascade else info.variant
        raise InputError(
            f"{info.name} is {what}, and {variant} cannot be made from that.",
            "Leave out --variant, or start from the float model.",
        )
    if refusal := refusal_of(bundle, recipe):
        raise refusal
    context = StepContext(bundle, (recipe.machine,), recipe.calibration)
    return apply_steps(bundle, _remaining(bundle, recipe), context, verify=recipe.should_verify)


def refusal_of(bundle: Bundle, recipe: Recipe) -> InputError | None:
    """Return the error that applying a Recipe is known in advance to give, or None."""
    if not task_type_of(bundle.info).has_variants:
        return Unsupported(
            f"An estimator has no {recipe.variant} variant: it is kept exact.",
            "Use --variant float.",
        )
    context = StepContext(bundle, (recipe.machine,), recipe.calibration)
    refusals = (step.refusal(bundle, context) for step in _joined(_remaining(bundle, recipe)))
    return next(filter(None, refusals), None)


def apply_steps(
    bundle: Bundle, steps: Sequence[Step], context: StepContext, *, verify: bool = False
) -> Bundle:
    """Apply the Steps in order. The result of each is kept in the store, and found there again."""
    for step in _joined(steps):
        bundle = _apply_stored(bundle, step, context)
        if verify:
            step.verify(bundle)
    return bundle


def _apply_stored(source: Bundle, step: Step, context: StepContext) -> Bundle:
    info, saved = source.info, [part.to_json() for part in step.parts]
    variant = variant_made_by([*techniques_in(info.variant), *(p.technique for p in step.parts)])

    def make(folder: Path) -> Bundle:
        changes = {"variant": variant, "recipe": (*info.recipe, *saved)}
        described = step.apply(source, folder, context).info.model_copy(update=changes)
        write_info(folder, described)
        return Bundle(folder, described)

    key = [source.checksum, saved, step.cache_key(source, context)]
    result = stored(f"{info.name} {variant}", key, make)
    # `tune` reads this record, so that it never confirms a variant on samples that calibrated it.
    if (earlier := calibration_samples(source)) is not None:
        record_calibration(result, [*earlier, *step.sample_digests(source, context)])
    return result


def _remaining(bundle: Bundle, recipe: Recipe) -> list[Step]:
    """Return the Recipe's Steps that `bundle` has not been through already."""
    done = techniques_in(bundle.info.variant)
    return [step for step in recipe.steps or () if step.technique not in done]


def _joined(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield the Steps, merging neighbours that run as one job, such as pruning and then int8."""
    waiting = list(steps)
    while waiting:
        step = waiting.pop(0)
        if waiting and (both := step.joined_with(waiting[0])):
            waiting[0] = both
        else:
            yield step


def _runs_last(step: Step) -> bool:
    return step.runs_last
