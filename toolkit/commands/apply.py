"""`toolkit apply`, which brings a project's Bundles, its lock and its image up to date."""

import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from toolkit import __version__, progress
from toolkit.commands.project_image import (
    IMAGE,
    ImageRequest,
    apply_image,
    changes_to_image,
    planned_image,
)
from toolkit.commands.project_models import apply_model, planned_model
from toolkit.errors import InputError, ToolkitError, suggest
from toolkit.files import home, remove, using_home, value_digest
from toolkit.files import locked as holding_lock
from toolkit.projects.applied import main_packages
from toolkit.projects.inputs import ModelInputs
from toolkit.projects.lock_file import (
    Lock,
    LockedModel,
    read_lock,
    write_lock,
)
from toolkit.projects.plans import (
    ModelPlan,
    Targets,
    plan_model,
    target_checksums,
    targets_of,
)
from toolkit.projects.project_file import Project, read_project
from toolkit.projects.results import AppliedModel, ApplyResult


@using_home()
def apply(
    project: str | os.PathLike[str] | None = None,
    *,
    dry_run: bool = False,
    locked: bool = False,
    update: str | Sequence[str] = (),
    require_gate: bool = False,
    image: bool = True,
    tags: str | Sequence[str] = (),
    push: bool = False,
) -> ApplyResult:
    """Get, tune, gate and build whatever is out of date in a project, given as its file or folder.

    With `locked`, nothing is searched, and a lock that is out of date is an error. `update` names
    models to take afresh, at their newest revisions. `require_gate` makes it an error if a changed
    model's accuracy could not be measured. `tags` replace those of the project's image.
    """
    found, update = read_project(project), [update] if isinstance(update, str) else update
    request = ImageRequest.of(found, image, tags, push)
    _check_update([*found.file.models, *([IMAGE] if request else [])], update, locked)
    if request and IMAGE in update:
        request = replace(request, is_updated=True)
    key = value_digest(str(found.path.resolve()))[:32]
    with nullcontext() if dry_run else holding_lock(f"project-{key}", f"applying {found.path}"):
        old, targets = read_lock(found.lock_path), targets_of(found)
        plans = [
            plan_model(ModelInputs(found, name), targets, old, update=name in update)
            for name in found.file.models
        ]
        removed = [
            AppliedModel(name=name, action="remove", reasons=("it is no longer in the project",))
            for name in (old.models if old else ())
            if name not in found.file.models
        ]
        stale = [f"{plan.inputs.name}: {reason}" for plan in plans for reason in plan.reasons]
        stale += [f"{own.name}: {own.reasons[0]}" for own in removed]
        stale += [f"[image]: {reason}" for reason in changes_to_image(found, old)]
        if locked and stale:
            raise _out_of_date(found, old, stale)

        if dry_run:
            models, has_changed = list(map(planned_model, plans)), bool(stale)
            built = planned_image(request, models, old) if request else None
            has_changed |= bool(request and not locked and not (old and old.image))
        else:
            # What was searched is kept here until the lock is written, in case `apply` is killed.
            draft, built = home() / "projects" / f"draft-{key}.json", None
            new, models = _apply_models(found, plans, targets, old, draft, update)
            try:
                _check_gates(models, require_gate)
                if request:
                    built, new = apply_image(request, models, new, locked=locked)
            except ToolkitError:
                _write_if_changed(found, old, new, draft, locked)
                raise
            has_changed = _write_if_changed(found, old, new, draft, locked)
    actions = [own.action for own in (*models, *removed, built) if own]
    return ApplyResult(
        project=found.path,
        lock=found.lock_path,
        dry_run=dry_run,
        locked=locked,
        changed=has_changed or any(action != "none" for action in actions),
        lock_changed=has_changed,
        models=(*models, *removed),
        image=built,
    )


def _check_update(names: Sequence[str], update: Sequence[str], locked: bool) -> None:
    if update and locked:
        raise InputError("--update changes the lock, which --locked forbids.", "Leave out one.")
    for name in update:
        if name not in names:
            raise InputError(f"The project has no model named {name!r}.", suggest(name, names))


def _out_of_date(project: Project, lock: Lock | None, reasons: Sequence[str]) -> InputError:
    cause = f"There is no {project.lock_path}, so the project is not locked."
    if lock:
        cause = f"{project.lock_path} is out of date." + "".join(f"\n  {own}" for own in reasons)
    return InputError(cause, f"Run `toolkit apply`, and commit {project.lock_path.name}.")


def _write_if_changed(
    project: Project, old: Lock | None, new: Lock, draft: Path, locked: bool
) -> bool:
    """Write the lock if it has changed, and return whether it had."""
    if has_changed := new != old and not locked:
        write_lock(project.lock_path, new)
    remove(draft)
    return has_changed


def _check_gates(models: Sequence[AppliedModel], is_required: bool) -> None:
    for model in models:
        for bundle in (own for own in model.bundles if own.gate == "unmeasured"):
            cause = f"The accuracy of {model.name} ({bundle.variant}) was not measured"
            cause += " on this CPU." if bundle.accuracy else "."
            hint = "Run this on a CPU like its target." if bundle.accuracy else "Give it data."
            if is_required:
                raise InputError(f"{cause} --require-gate needs that.", hint)
            progress.warn(f"{cause} {hint}")


def _apply_models(
    project: Project,
    plans: Sequence[ModelPlan],
    targets: Targets,
    old: Lock | None,
    draft: Path,
    update: Sequence[str],
) -> tuple[Lock, list[AppliedModel]]:
    """Make every model's Bundles. Return the lock for them, and what was done to each."""
    earlier = None
    with suppress(InputError):
        earlier = read_lock(draft)
    new = Lock(toolkit_version=__version__, packages=main_packages(), models={})
    if old and not any(plan.missing for plan in plans):
        new = old
    image = old.image if old and not any(changes_to_image(project, old)) else None
    new = new.model_copy(update={"targets": target_checksums(targets), "image": image})
    entries, models = dict[str, LockedModel](), []
    for plan in plans:
        name, planned = plan.inputs.name, planned_model(plan)
        if plan.missing and name not in update:
            resumed = plan_model(plan.inputs, targets, earlier)
            if not resumed.missing:
                progress.note(f"{name} was finished by an earlier run that did not write the lock.")
                plan = resumed
        entries[name], done = apply_model(plan, planned, targets)
        models.append(done)
        if plan.missing:
            drafted = {**(earlier.models if earlier else {}), **entries}
            write_lock(draft, new.model_copy(update={"models": drafted}))
    return new.model_copy(update={"models": entries}), models
