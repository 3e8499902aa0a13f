"""Comparing a project with its lock: what is out of date, and why. This makes nothing."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from toolkit.errors import InputError
from toolkit.files import value_digest
from toolkit.hardware import Machine, detect
from toolkit.projects.inputs import ModelInputs
from toolkit.projects.lock_file import Lock, LockedBundle, LockedCpu, LockedModel
from toolkit.projects.project_file import Project

# This stands for the machine that `apply` runs on, in a project that names no targets.
THIS_MACHINE = ""

Targets = Mapping[str, Machine]


@dataclass(frozen=True)
class ModelPlan:
    inputs: ModelInputs
    # Why the lock's entry is out of date. It is empty if the entry holds.
    reasons: tuple[str, ...]
    # The Hub's commit to keep to.
    commit: str | None
    # The entry with those of its Bundles that still hold, if any do.
    kept: LockedModel | None
    # The targets that none of those serves.
    missing: tuple[str, ...]

    @property
    def bundles(self) -> tuple[LockedBundle, ...]:
        return self.kept.bundles if self.kept else ()


def targets_of(project: Project) -> Targets:
    found = {}
    for name in project.file.targets:
        try:
            found[name] = detect(project.capture(name))
        except InputError as error:
            raise project.fault(["targets"], error.message, error.hint) from error
    return found or {THIS_MACHINE: detect()}


def target_checksums(targets: Targets) -> dict[str, str]:
    return {
        name: value_digest([cpu.name, cpu.arch, LockedCpu.of(cpu).model_dump()])
        for name, cpu in targets.items()
        if name != THIS_MACHINE
    }


def cpu_to_make_for(inputs: ModelInputs, target: Machine) -> LockedCpu:
    """Describe the target. A model that is measured here can use only what this CPU has too."""
    return LockedCpu.of(target, detect()) if inputs.settings.data else LockedCpu.of(target)


def serves(bundle: LockedBundle, inputs: ModelInputs, target: Machine) -> bool:
    """Return whether a Bundle is right on a target for which nothing faster could be made."""
    is_best = bundle.cpu is None or bundle.cpu.has_all_of(cpu_to_make_for(inputs, target))
    return is_best and not bundle.why_not_on(target)


def with_targets(bundle: LockedBundle, names: Collection[str]) -> LockedBundle:
    return bundle.model_copy(update={"targets": tuple(sorted({*names} - {THIS_MACHINE}))})


def plan_model(
    inputs: ModelInputs, targets: Targets, lock: Lock | None, *, update: bool = False
) -> ModelPlan:
    checksums, given = inputs.checksums, inputs.settings.given()
    locked = lock.models.get(inputs.name) if lock else None
    afresh = ModelPlan(inputs, (), None, None, tuple(targets))
    if lock is None or locked is None:
        return replace(afresh, reasons=("it is not in the lock" if lock else "there is no lock",))
    if update:
        return replace(afresh, reasons=("--update names it",))
    # A changed budget is no reason to move to another commit of the model.
    if all(given.get(key) == locked.settings.get(key) for key in ("source", "revision")):
        is_same_entry = checksums.get("source") == locked.checksums.get("source")
        afresh = replace(afresh, commit=locked.revision if is_same_entry else None)
    if reasons := (*changed_keys(locked.settings, given), *_changed_files(inputs, locked)):
        return replace(afresh, reasons=reasons)

    served, missing = [list[str]() for _ in locked.bundles], list[str]()
    now = target_checksums(targets)
    for name, cpu in targets.items():
        is_same = now.get(name) == lock.targets.get(name)
        listed = [is_same and name in (own.targets or [THIS_MACHINE]) for own in locked.bundles]
        able = listed if any(listed) else [serves(own, inputs, cpu) for own in locked.bundles]
        (served[able.index(True)] if any(able) else missing).append(name)
    pairs = zip(locked.bundles, served, strict=True)
    bundles = tuple(with_targets(own, names) for own, names in pairs if names)
    reasons = tuple(_changed_targets(lock.targets, now))
    if not reasons and (missing or bundles != locked.bundles):
        reasons = ("its Bundles are locked for other targets",)
    kept = locked.model_copy(update={"bundles": bundles}) if bundles else None
    return replace(afresh, reasons=reasons, kept=kept, missing=tuple(missing))


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    def shown(keys: Mapping[str, Any], key: str) -> str:
        return json.dumps(keys[key], ensure_ascii=False) if key in keys else "its default"

    for key in dict.fromkeys([*new, *old]):
        if old.get(key) != new.get(key):
            yield f"{key} changed from {shown(old, key)} to {shown(new, key)}"


def _changed_files(inputs: ModelInputs, locked: LockedModel) -> Iterator[str]:
    given = inputs.settings.given()
    for key in dict.fromkeys([*inputs.checksums, *locked.checksums]):
        is_same_path = key in given and given[key] == locked.settings.get(key)
        if is_same_path and inputs.checksums.get(key) != locked.checksums.get(key):
            what = f"the {key}" if key in inputs.paths else "the zoo's entry"
            yield f"{what} {given[key]} changed"
    if (linked := locked.linked) and inputs.checksum_for(linked.patterns) != linked.checksum:
        yield f"the files that it refers to changed ({_some_of(linked.patterns)})"


def _changed_targets(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for name in dict.fromkeys([*new, *old]):
        if old.get(name) != new.get(name):
            verb = "is new" if name not in old else "changed" if name in new else "was removed"
            yield f"the target {name} {verb}"


def _some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if names[3:] else "")
