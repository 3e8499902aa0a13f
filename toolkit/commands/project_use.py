"""Turning a project into the arguments of `serve` and of `kube`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.commands.apply import apply
from toolkit.commands.project_image import image_arguments
from toolkit.data import Columns
from toolkit.errors import InputError, flag_for
from toolkit.hardware import detect
from toolkit.models.recipes import step_options
from toolkit.models.spec import ModelSpec
from toolkit.projects.applied import trust_options
from toolkit.projects.project_file import Project, read_project
from toolkit.projects.results import AppliedBundle, AppliedModel


def served_project(
    path: Path, count: int, names: Sequence[str], arguments: Mapping[str, Any]
) -> tuple[tuple[str, ...], list[str], dict[str, Any]]:
    """Return a Server's models, their names and its other arguments. `count` MODELs were given."""
    if count > 1:
        raise InputError("A project is served alone.", "Add the other models to it.")
    _refuse_options({**arguments, "name": names}, ["name"])
    project = read_project(path)
    chosen = {model.name: _for_this_cpu(project, model) for model in _up_to_date(project)}
    paths = [own.path for own in chosen.values() if own.path]
    backends = [own.backend for own in chosen.values()]
    options = {**arguments, **trust_options(paths), "backend": backends}
    return tuple(map(str, paths)), list(chosen), options


def deployed_project(
    path: Path, image: str | None, options: Mapping[str, Any]
) -> tuple[dict[str, list[Path]], str, dict[str, Any]]:
    """Return the models, the image and the options from which the project's image is built."""
    _refuse_options(options, ["target", "package", "requirements"])
    project = read_project(path)
    tags = project.file.image.tags if project.file.image else []
    if image is None and not tags:
        raise InputError("The project names no image.", "Give --image, or add tags to [image].")
    models, arguments = image_arguments(project, _up_to_date(project))
    return models, tags[0] if image is None else image, arguments


def _up_to_date(project: Project) -> Sequence[AppliedModel]:
    """Make the project's Bundles. A lock is written if there is none, and is never changed."""
    return apply(project.path, locked=project.lock_path.exists(), image=False).models


def _refuse_options(given: Mapping[str, Any], others: Collection[str]) -> None:
    defaults = {**vars(ModelSpec()), "columns": Columns()}
    trusting = {"trust_pickle", "trust_code"}
    for name in sorted({*defaults, *step_options(), "variant", "backend", *others} - trusting):
        if (value := given.get(name)) not in (None, defaults.get(name)) and value not in ((), []):
            what = "The options for data are" if name == "columns" else f"{flag_for(name)} is"
            raise InputError(f"{what} not for a project.", "Set that in toolkit.toml.")


def _for_this_cpu(project: Project, model: AppliedModel) -> AppliedBundle:
    """Return the Bundle that was made for this CPU, or else the first that is right on it."""
    here = detect().name
    if not (able := [own for own in model.bundles if own.runs_here]):
        raise InputError(
            f"The project has no Bundle of {model.name} that is right on this CPU ({here}).",
            "Add this CPU to its targets, and run `toolkit apply`.",
        )

    def is_for_here(bundle: AppliedBundle) -> bool:
        return any(detect(project.capture(name)).name == here for name in bundle.targets)

    return max(able, key=is_for_here)
