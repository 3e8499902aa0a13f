"""Bringing a project's image up to date."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from toolkit import progress
from toolkit.bundle import Record
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError, SystemFault
from toolkit.files import PACKAGE, home, scratch_folder, value_digest, write_atomically
from toolkit.projects.applied import info_at, trust_options
from toolkit.projects.checksums import checksum_of
from toolkit.projects.lock_file import Lock, LockedImage
from toolkit.projects.plans import changed_keys, target_checksums, targets_of
from toolkit.projects.project_file import ImageSettings, Project
from toolkit.projects.results import AppliedImage, AppliedModel

# The name by which --update means the image's packages.
IMAGE = "image"


@dataclass(frozen=True)
class ImageRequest:
    project: Project
    settings: ImageSettings
    tags: tuple[str, ...]
    push: bool
    # Whether to take the newest packages, in place of the lock's.
    is_updated: bool = False

    @classmethod
    def of(
        cls, project: Project, is_wanted: bool, tags: str | Sequence[str], push: bool
    ) -> Self | None:
        """Check the image's keys, before any model is made. Without an image, return None."""
        given, settings = [tags] if isinstance(tags, str) else tags, project.file.image
        if settings is None or not is_wanted:
            if given or push:
                raise InputError(
                    "--tag and --push are for an image, and none is to be built.",
                    "Leave out --no-image." if settings else "Add [image] to the project.",
                )
            return None
        try:
            names = [checked_reference(own, "the tag", is_tag=True) for own in settings.tags]
        except InputError as error:
            raise project.fault(["image", "tags"], error.message, error.hint) from None
        names = [checked_reference(own, "--tag", is_tag=True) for own in given] or names
        if push and not names:
            raise InputError("--push needs a name to push to.", "Add --tag, or tags to [image].")
        _locked_settings(project)
        return cls(project, settings, tuple(names), push)


class _Built(Record):
    """The record, under TOOLKIT_HOME, of the project's last image."""

    # Each thing that went into it, by the words that name it in a reason.
    inputs: dict[str, str]
    # What the lock pinned once it was built.
    locked_packages: dict[str, str]
    sbom: str | None
    result: dict[str, Any]


def changes_to_image(project: Project, lock: Lock | None) -> Iterator[str]:
    """Yield the reasons why the lock's entry for the image is out of date.

    The lock may have none, since those who lock the models may have no container engine.
    """
    if lock and lock.image:
        if project.file.image:
            yield from changed_keys(lock.image.settings, _locked_settings(project))
        else:
            yield "it is no longer in the project"


def _locked_settings(project: Project) -> dict[str, Any]:
    settings = project.file.image
    assert settings
    given = settings.model_dump(mode="json", exclude={"tags", "sbom"}, exclude_defaults=True)
    try:
        packages = _added_packages(project, settings)
    except InputError as error:
        key = "packages" if error.message.startswith("--package") else "requirements"
        cause = error.message.removeprefix("--package: ")
        raise project.fault(["image", key], cause, error.hint) from None
    if packages:
        given["packages"] = packages
    return given


def _added_packages(project: Project, settings: ImageSettings) -> list[str]:
    """List the packages that the project adds, with those of its files and their checksums."""
    if not (settings.packages or settings.requirements):
        return []
    from toolkit.deploy.packages import given_packages

    named = [_located_package(project, own) for own in settings.packages]
    file = project.located(settings.requirements) if settings.requirements else None
    return [
        " ".join([str(own), *([checksum_of(own.file)] if own.file else own.hashes)])
        for own in given_packages(named, file)
    ]


def planned_image(
    request: ImageRequest, models: Sequence[AppliedModel], lock: Lock | None
) -> AppliedImage:
    try:
        last = _Built.model_validate_json(_record_file(request.project).read_bytes())
    except (OSError, ValueError):
        return AppliedImage(action="build", reasons=("it has not been built here",))
    now = _inputs(request, models)
    names = dict.fromkeys([*now, *last.inputs])
    reasons = [f"{name} changed" for name in names if now.get(name) != last.inputs.get(name)]
    if request.is_updated:
        reasons.append("--update names it")
    elif lock and lock.image and last.locked_packages != lock.image.packages:
        reasons.append("the lock has other packages")
    if request.settings.sbom and last.sbom != _sbom_checksum(request):
        reasons.append(f"{request.settings.sbom} is missing or changed")
    if request.push and not last.result["pushed"]:
        reasons.append("it has not been pushed")
    if not (reasons or request.push or _is_in_engine(last.result)):
        reasons.append("the container engine no longer has it")
    if reasons:
        return AppliedImage(action="build", reasons=tuple(reasons))
    return AppliedImage(action="none", build=last.result)


def apply_image(
    request: ImageRequest, models: Sequence[AppliedModel], lock: Lock, *, locked: bool
) -> tuple[AppliedImage, Lock]:
    """Build the image if it is out of date. Return what was done, and the lock with its pins."""
    planned = planned_image(request, models, lock)
    if planned.action == "none":
        last = _Built.model_validate_json(_record_file(request.project).read_bytes())
        pins = LockedImage(
            settings=_locked_settings(request.project), packages=last.locked_packages
        )
        return planned, lock.model_copy(update={"image": lock.image or pins})
    from toolkit.builds.pins import pinned
    from toolkit.commands.build import build

    progress.note(f"The image: {'; '.join(planned.reasons)}.")
    project, settings, given = request.project, request.settings, _locked_settings(request.project)
    holds = lock.image and not request.is_updated
    with scratch_folder() as scratch, pinned(lock.image.packages if lock.image and holds else {}):
        sbom = project.located(settings.sbom) if settings.sbom else scratch / "sbom.json"
        bundles, options = image_arguments(project, models)
        try:
            built = build(bundles, sbom=sbom, tags=request.tags, push=request.push, **options)
        except SystemFault as error:
            if holds and "pip" in error.message:
                hint = f"If the locked packages are at fault, run `toolkit apply --update {IMAGE}`."
                raise SystemFault(error.message, f"{error.hint} {hint}") from error
            raise
        pins = LockedImage(settings=given, packages=_packages_in(sbom))
    if locked and not lock.image:
        progress.warn("The lock pins no packages for the image. `toolkit apply` adds them.")
    elif locked and lock.image and (moved := pins.packages.items() - lock.image.packages.items()):
        names = ", ".join(sorted(f"{name} {version}" for name, version in moved))
        progress.warn(f"The image has packages that are not in the lock: {names}.")
    result = replace(built, sbom=built.sbom if settings.sbom else None).to_json()
    record = _Built(
        inputs=_inputs(request, models),
        locked_packages=(lock.image if locked and lock.image else pins).packages,
        sbom=_sbom_checksum(request),
        result=result,
    )
    write_atomically(_record_file(project), record.model_dump_json())
    done = AppliedImage(action="build", reasons=planned.reasons, build=result)
    return done, lock.model_copy(update={"image": pins})


def image_arguments(
    project: Project, models: Sequence[AppliedModel]
) -> tuple[dict[str, list[Path]], dict[str, Any]]:
    """Return the models and the options that describe the image, for `build` and for `kube`."""
    settings = project.file.image or ImageSettings()
    bundles = {own.name: [b.path for b in own.bundles if b.path] for own in models if own.bundles}
    # A tuned Bundle carries its backend. For any other, an image has one option for all its models.
    backends, backend = {b.backend for own in models for b in own.bundles}, None
    for name, paths in bundles.items():
        if project.file.models[name].backends and not info_at(paths[0]).tuning:
            backend = project.file.models[name].backends[0]
            if backends != {backend}:
                raise project.fault(
                    ["models", name, "backends"],
                    f"an untuned model can have {backend} only if the whole image has it.",
                    "Leave out backends, tune the model, or give every model that backend.",
                )
    return bundles, {
        "target": list(map(project.capture, project.file.targets)) or None,
        "backend": backend,
        "package": [_located_package(project, own) for own in settings.packages],
        "requirements": settings.requirements and project.located(settings.requirements),
        "base_image": settings.base_image,
        "with_parquet": settings.with_parquet,
        **trust_options(path for paths in bundles.values() for path in paths),
    }


def _packages_in(sbom: Path) -> dict[str, str]:
    """Return the version of each Python package that has one version on all the platforms."""
    components = json.loads(sbom.read_bytes())["components"]
    found = {(own["name"], own["version"]) for own in components if "purl" in own}
    counts = Counter(name for name, _ in found)
    return {name: version for name, version in sorted(found) if counts[name] == 1}


def _located_package(project: Project, text: str) -> str:
    return str(project.located(text)) if text.endswith(".whl") and "://" not in text else text


def _inputs(request: ImageRequest, models: Sequence[AppliedModel]) -> dict[str, str]:
    from toolkit.deploy.dockerfile import base_image_named

    project = request.project
    found = {
        **{f"the model {own.name}": [str(b.path) for b in own.bundles] for own in models},
        "[image]": _locked_settings(project),
        "its base image": base_image_named(request.settings.base_image),
        "its list of tags": request.tags,
        "the list of targets": target_checksums(targets_of(project)),
        "toolkit": checksum_of(PACKAGE),
    }
    return {name: value_digest(value) for name, value in found.items()}


def _sbom_checksum(request: ImageRequest) -> str | None:
    with suppress(OSError):
        return request.settings.sbom and checksum_of(request.project.located(request.settings.sbom))
    return None


def _is_in_engine(result: dict[str, Any]) -> bool:
    from toolkit.execution.engine import connect

    with connect() as engine:
        images = map(engine.local_image, result["tags"])
        return all(image and image.id == result["id"] for image in images)


def _record_file(project: Project) -> Path:
    return home() / "projects" / f"image-{value_digest(str(project.path.resolve()))[:32]}.json"
