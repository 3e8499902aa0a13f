"""Bringing one model of a project up to date.

With nothing to do `apply` must end quickly, so the code that makes models is imported when needed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from toolkit import progress
from toolkit.bundle import open_bundle
from toolkit.durations import seconds_in
from toolkit.errors import GateError, InputError, ToolkitError
from toolkit.hardware import Machine, detect
from toolkit.projects.applied import Applied, find_applied, record_applied
from toolkit.projects.lock_file import LockedBundle, LockedCpu, LockedModel
from toolkit.projects.plans import (
    THIS_MACHINE,
    ModelPlan,
    Targets,
    cpu_to_make_for,
    serves,
    with_targets,
)
from toolkit.projects.project_file import SEARCH_KEYS
from toolkit.projects.results import Action, AppliedBundle, AppliedModel

if TYPE_CHECKING:
    from toolkit.models.origin import Origin


def planned_model(plan: ModelPlan) -> AppliedModel:
    """Return what would be done to a model, with those of its Bundles that are locked."""
    records = [find_applied(plan.kept, own) for own in plan.bundles] if plan.kept else []
    absent = [own for own in records if isinstance(own, str)]
    action: Action = "remake" if absent else "relock" if plan.reasons else "none"
    if plan.missing:
        settings = plan.inputs.settings
        action = "tune" if settings.data and not settings.variant else "get"
    return AppliedModel(
        name=plan.inputs.name,
        action=action,
        reasons=tuple(dict.fromkeys([*plan.reasons, *absent])),
        bundles=tuple(map(_shown, plan.bundles, records)),
    )


def apply_model(
    plan: ModelPlan, planned: AppliedModel, targets: Targets
) -> tuple[LockedModel, AppliedModel]:
    """Do what was planned. Return the model's entry for the lock, and what was done."""
    entry, action = plan.kept, planned.action
    if entry and action == "none":
        return entry, planned
    progress.note(f"{planned.name}: {'; '.join(planned.reasons)}.")
    made = list[tuple[LockedBundle, Applied]]()
    with _naming(planned.name):
        for bundle in plan.bundles:
            assert entry
            if isinstance(applied := find_applied(entry, bundle), str):
                from toolkit.projects.making import make_again

                record_applied(entry, bundle, applied := make_again(plan.inputs, entry, bundle))
            made.append((bundle, applied))
        if plan.missing:
            entry, action = _lock_missing(plan, targets, made)
    assert entry
    return entry, replace(planned, action=action, bundles=tuple(_shown(*own) for own in made))


def _shown(locked: LockedBundle, applied: Applied | str) -> AppliedBundle:
    shown = AppliedBundle(
        targets=locked.targets,
        variant=locked.variant,
        backend=locked.backend,
        accuracy=locked.accuracy,
        runs_here=not locked.why_not_on(detect()),
    )
    if isinstance(applied, str):
        return shown
    found = {key: getattr(applied, key) for key in ("checksum", "identical", "gate", "accuracy")}
    return replace(shown, path=applied.path, notes=applied.notes, **found)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Say which of the models an error is about."""
    try:
        yield
    except ToolkitError as error:
        hint = error.hint or f"To choose and lock it anew, run `toolkit apply --update {name}`."
        raise type(error)(f"{name}: {error.message}", hint) from error


def _lock_missing(
    plan: ModelPlan, targets: Targets, made: list[tuple[LockedBundle, Applied]]
) -> tuple[LockedModel, Action]:
    """Add to `made` the Bundles for the targets that have none, and return the model's entry."""
    from toolkit.models.resolve import resolve
    from toolkit.projects import making

    inputs, settings = plan.inputs, plan.inputs.settings
    origin = resolve(inputs.spec(plan.commit))
    is_tuned_estimator = not origin.has_variants and not (origin.info and origin.info.tuning)
    is_searched = not settings.variant and bool(settings.data or is_tuned_estimator)
    if not is_searched and (unused := [key for key in SEARCH_KEYS if key in settings.given()]):
        progress.warn(f"{inputs.name} has no data to tune on, so {unused[0]} is not used.")
    linked = inputs.linked_files(making.examples_read(inputs, origin))
    cpus = {name: cpu_to_make_for(inputs, targets[name]) for name in plan.missing}
    # The ablest CPU comes first, as its Bundle may turn out to be right on the others too.
    waiting = sorted(cpus, key=lambda name: (not cpus[name].wide_sums, not cpus[name].bf16))
    while waiting:
        name, *others = waiting
        cpu = cpus[name] if making.depends_on_cpu(inputs, origin, is_searched=is_searched) else None
        if is_searched:
            bundle, applied = _search(plan, origin, name, targets[name], cpu)
        else:
            bundle, applied = making.make_fixed(inputs, origin, cpu)
        if reason := bundle.why_not_on(targets[name]):
            raise InputError(
                f"It cannot run on {targets[name].name} with {bundle.backend}. {reason}",
                "Give it other backends, or leave out that target.",
            )
        served = [name, *(own for own in others if serves(bundle, inputs, targets[own]))]
        made.append((with_targets(bundle, served), applied))
        waiting = [own for own in others if own not in served]
    source = open_bundle(made[-1][1].path).info.source
    entry = LockedModel(
        settings=settings.given(),
        revision=None if "source" in inputs.paths else source.revision,
        checksums=inputs.checksums,
        linked=linked,
        bundles=tuple(bundle for bundle, _ in made),
    )
    for bundle, applied in made:
        record_applied(entry, bundle, applied)
    return entry, "tune" if is_searched else "get"


def _search(
    plan: ModelPlan, origin: "Origin", name: str, target: Machine, cpu: LockedCpu | None
) -> tuple[LockedBundle, Applied]:
    from toolkit.commands.tune import tune
    from toolkit.models.engine_origin import EngineOrigin
    from toolkit.projects.making import from_search

    inputs, settings, data = plan.inputs, plan.inputs.settings, plan.inputs.data
    capture = None if name == THIS_MACHINE else inputs.project.capture(name)
    backends = settings.backends
    if isinstance(origin, EngineOrigin):
        # An engine's model is the same for every CPU that the engine runs on.
        suited = [own.name for own in origin.engines if not own.build.unsuited(target)]
        capture, backends = None, backends or suited
    with progress.step(f"Tuning {inputs.name} for {target.name}"):
        result = tune(
            data=data.source,
            calibration=inputs.paths.get("calibration"),
            columns=data.columns,
            label_map=data.label_map,
            task_options=data.task_options,
            max_drop=settings.allowed_drop,
            max_changed=settings.max_changed,
            strict=settings.strict,
            goal=settings.goal,
            max_p99_ms=settings.max_p99_ms,
            budget=seconds_in(settings.budget) or 0,
            cascade=settings.cascade,
            seed=settings.seed,
            backend=backends or None,
            target=capture,
            # Their calibration data is not the project's, so the lock could not make them again.
            use_stored=False,
            **inputs.model_options(plan.commit),
        )
    if not result.passed:
        latency = result.chosen.latency_ms
        best = f"the best reached is {latency.p99:.3g} ms" if latency else "nothing was timed"
        raise GateError(
            f"No candidate within max_drop meets max_p99_ms = {result.max_p99_ms:g}: {best}.",
            "Raise that limit, max_drop or budget, or use more cores.",
        )
    for note in result.notes:
        progress.note(note)
    return from_search(origin, open_bundle(result.path), result, cpu)
