"""Bringing a project's image up to date."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from toolkit import progress
from toolkit.bundle import Record
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError
from toolkit.files import PACKAGE, home, value_digest, write_atomically
from toolkit.projects.applied import info_at
from toolkit.projects.checksums import checksum_of
from toolkit.projects.lock_file import Lock, LockedImage
from toolkit.projects.plans import changed_keys, target_checksums, targets_of
from toolkit.projects.project_file import ImageSettings, Project
from toolkit.projects.results import AppliedImage, AppliedModel


@dataclass(frozen=True)
class ImageRequest:
    project: Project
    settings: ImageSettings
    tags: tuple[str, ...]
    push: bool

    @classmethod
    def of(
        cls, project: Project, is_wanted: bool, tags: str | Sequence[str], push: bool
    ) -> Self | None:
        """Check the image's names, before any model is made. Without an image, return None."""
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
        return cls(project, settings, tuple(names), push)


class _Built(Record):
    """The record, under TOOLKIT_HOME, of the project's last image."""

    # Each thing that went into it, by the words that name it in a reason.
    inputs: dict[str, str]
    sbom: str | None
    result: dict[str, Any]


def changes_to_image(project: Project, lock: Lock | None) -> Iterator[str]:
    """Yield the reasons why the lock's entry for the image is out of date."""
    if lock and lock.image:
        if project.file.image:
            yield from changed_keys(lock.image.settings, _locked_settings(project))
        else:
            yield "it is no longer in the project"


def _locked_settings(project: Project) -> dict[str, Any]:
    settings = project.file.image
    assert settings
    given = settings.model_dump(mode="json", exclude={"tags", "sbom"}, exclude_defaults=True)
    if name := settings.requirements:
        if not project.located(name).is_file():
            hint = f"Paths are relative to {project.path.parent}."
            raise project.fault(["image", "requirements"], f"there is no file {name}.", hint)
        given["requirements"] = f"{name} (SHA-256 {checksum_of(project.located(name))[:16]})"
    return given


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
    if not reasons and not (lock and lock.image):
        reasons.append("it is not in the lock")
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
        return planned, lock
    from toolkit.commands.build import build

    progress.note(f"The image: {'; '.join(planned.reasons)}.")
    project, settings = request.project, request.settings
    bundles = {model.name: [own.path for own in model.bundles if own.path] for model in models}
    infos = [info_at(path) for paths in bundles.values() for path in paths]
    result = build(
        bundles,
        target=list(map(project.capture, project.file.targets)) or None,
        package=[_located_package(project, own) for own in settings.packages],
        requirements=settings.requirements and project.located(settings.requirements),
        sbom=settings.sbom and project.located(settings.sbom),
        tags=request.tags,
        push=request.push,
        base_image=settings.base_image,
        with_parquet=settings.with_parquet,
        # These Bundles were made here, from sources that the project trusts.
        trust_pickle=any(own.is_pickled for own in infos),
        trust_code=any(own.processor for own in infos),
    ).to_json()
    built = _Built(inputs=_inputs(request, models), sbom=_sbom_checksum(request), result=result)
    write_atomically(_record_file(project), built.model_dump_json())
    pins = LockedImage(settings=_locked_settings(project))
    done = AppliedImage(action="build", reasons=planned.reasons, build=result)
    return done, lock.model_copy(update={"image": pins})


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
