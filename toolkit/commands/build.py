"""`toolkit dockerfile` and `toolkit build`, which put models and their backends into an image."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit import progress
from toolkit.deploy.bases import describe_base, inspect_base
from toolkit.deploy.checking import BuiltModel, checked_models
from toolkit.deploy.contents import ImageSpec
from toolkit.deploy.context import assemble, write_folder
from toolkit.deploy.dockerfile import MODEL_LABEL, MODELS_LABEL, render_dockerfile
from toolkit.deploy.executors import ContainerExecutor, Executor
from toolkit.deploy.image import build_on, choices_in, copy_bundle_out, push_image, tag_image
from toolkit.deploy.planning import ImageOptions, Models, Targets, image_specs
from toolkit.deploy.references import checked_reference, name_and_tag
from toolkit.deploy.sbom import bill_of_materials
from toolkit.deploy.wheels import wheels_for
from toolkit.errors import InputError, SystemFault
from toolkit.execution.engine import Engine, connect
from toolkit.files import (
    check_parents,
    size_on_disk,
    staged,
    strict_json,
    using_home,
    write_atomically,
)
from toolkit.hardware import detect
from toolkit.models.archives import check_output
from toolkit.models.origin import Origin
from toolkit.models.resolve import origin_of, untrusted_code
from toolkit.models.store import stored

if TYPE_CHECKING:
    from docker.models.images import Image

# The description of each platform's image, with the folder of its wheels.
_Wheels = list[tuple[ImageSpec, Path]]


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    # `image`, `id` and `digest` are None if only a context was written. With several platforms,
    # `id` and `size_bytes` are those of the engine's own.
    image: str | None = None
    id: str | None = None
    # The digest of the manifest or the index if the image was pushed, and otherwise its id.
    digest: str | None = None
    size_bytes: int
    # Where these three have several values, commas separate them.
    platform: str
    backend: str
    target: str
    base_image: str
    tags: tuple[str, ...] = ()
    pushed: bool = False
    context: str | None = None
    models: tuple[BuiltModel, ...] = ()
    sbom: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@using_home()
def dockerfile(model: Models | None = None, **options: Any) -> str:
    """Return the Dockerfile for a backend, the `target` CPUs and any models."""
    image_options = ImageOptions.from_arguments(model, options)
    if len({target.arch for target in image_options.targets}) <= 1:
        first, *others = image_specs(image_options)
        if not others:
            return render_dockerfile(first)
    raise InputError(
        "A Dockerfile is for one architecture, and these targets have several.",
        "Give the targets of one, or write them all with `toolkit build --context DIR`.",
    )


@using_home()
def build(
    model: Models | None = None,
    *,
    target: Targets | None = None,
    package: str | Sequence[str] = (),
    requirements: str | Path | None = None,
    sbom: str | Path | None = None,
    tags: str | Sequence[str] = (),
    push: bool = False,
    check: bool = True,
    context: str | Path | None = None,
    force: bool = False,
    **options: Any,
) -> BuildResult:
    """Build an image, or with `context` only write the files that any builder needs.

    `model` is one model, a list, or a mapping from each served name to a model or to a list of
    alternative Bundles of it. In a list, Bundles that have the same name are alternatives.
    """
    options |= {"target": target, "package": package, "requirements": requirements}
    image_options = ImageOptions.from_arguments(model, options)
    given = [tags] if isinstance(tags, str) else tags
    names = tuple(checked_reference(tag, "--tag", is_tag=True) for tag in given)
    if sbom is not None:
        check_parents(Path(sbom))
        if Path(sbom).is_dir():
            raise InputError(f"--sbom {sbom} is a folder.", "Name a file, such as sbom.cdx.json.")
    if context is not None:
        if names or push:
            raise InputError("--context builds no image.", "Leave out --tag and --push.")
        paths: list[object] = [spec.model for _, spec in image_options.models]
        paths += [own.file for own in image_options.packages]
        for value in options.values():
            paths += value if isinstance(value, list | tuple) else [value]
        check_output(Path(context).absolute(), force, paths)
        result, wheels = _write_context(image_specs(image_options), Path(context).absolute())
    elif push and not names:
        raise InputError("--push needs a name to push to.", "Add --tag HOST/NAME:TAG.")
    else:
        # The engine is found first, since preparing the models may take minutes.
        with connect() as engine:
            result, wheels = _build(engine, image_specs(image_options), names, push, check)
    if sbom is None:
        return result
    name = names[0] if names else result.image or wheels[0][0].default_tag
    write_atomically(Path(sbom), strict_json(bill_of_materials(name, result.digest, wheels), 2))
    return replace(result, sbom=str(Path(sbom).absolute()))


def _write_context(specs: Sequence[ImageSpec], folder: Path) -> tuple[BuildResult, _Wheels]:
    wheels = []
    with staged(folder.resolve()) as staging:
        for spec in specs:
            base = describe_base(spec)
            write_folder(assemble(spec, base), staging / spec.arch if specs[1:] else staging)
            wheels.append((spec, wheels_for(spec, base)))
    models = [own for spec in specs for own in checked_models(spec)]
    return replace(_result(specs, size_on_disk(folder), models), context=str(folder)), wheels


def _build(
    engine: Engine, specs: Sequence[ImageSpec], names: Sequence[str], push: bool, check: bool
) -> tuple[BuildResult, _Wheels]:
    """Build and check the image of every platform, and only then tag and push any."""
    # Pulling a base may move its tag to that platform, so the engine's own platform comes last.
    ordered = sorted(specs, key=lambda spec: spec.arch == engine.arch)
    names = names or [ordered[-1].default_tag]
    # With several platforms, each one's image has tags of its own.
    own_names = {
        spec.arch: [_for_arch(name, spec.arch) if specs[1:] else name for name in names]
        for spec in ordered
    }
    images: dict[str, Image] = {}
    models, wheels = [], []
    for spec in ordered:
        base_id, base = inspect_base(engine, spec)
        images[spec.arch] = image = build_on(engine, spec, base_id, base)
        if check and spec.models and not base.can_run:
            progress.warn(
                f"The engine cannot run {spec.platform}, so the models were not checked there."
            )
        models += checked_models(spec, (engine, str(image.id)) if check and base.can_run else None)
        wheels.append((spec, wheels_for(spec, base)))
    for arch, own in images.items():
        for name in own_names[arch]:
            tag_image(engine, own, name)
    for name in names if specs[1:] else ():
        tag_image(engine, image, name)
    digest = _push(engine, names, own_names) if push else None
    tags = tuple(dict.fromkeys([*names, *(name for own in own_names.values() for name in own)]))
    result = replace(_result(specs, image.attrs["Size"], models), image=names[0], id=image.id)
    return replace(result, digest=digest or image.id, tags=tags, pushed=push), wheels


def _for_arch(reference: str, arch: str) -> str:
    name, tag = name_and_tag(reference)
    return checked_reference(f"{name}:{tag}-{arch}", "--tag", is_tag=True)


def _push(engine: Engine, names: Sequence[str], own_names: dict[str, list[str]]) -> str | None:
    """Push each name as an image, or as an index of several. Return the digest of the first."""
    if len(own_names) == 1:
        return [push_image(engine, name) for name in names][0]  # noqa: RUF015
    from toolkit.deploy.registry import push_index

    with engine.errors("describe its registries"):
        settings = engine.client.info().get("RegistryConfig") or {}
    indexes = []
    for at, name in enumerate(names):
        digests = {}
        for arch, own in sorted(own_names.items()):
            if (digest := push_image(engine, own[at])) is None:
                raise SystemFault(
                    f"The engine did not give the digest of {own[at]}, which the index needs.",
                    "Push with Docker, or upgrade the engine.",
                )
            digests[arch] = digest
        indexes.append(push_index(name, digests, settings))
    return indexes[0]


def _result(specs: Sequence[ImageSpec], size: int, models: Sequence[BuiltModel]) -> BuildResult:
    return BuildResult(
        size_bytes=size,
        platform=",".join(spec.platform for spec in specs),
        backend=",".join(dict.fromkeys(name for spec in specs for name in spec.backend_names)),
        target=",".join(name for spec in specs for name in spec.target_names),
        base_image=specs[0].base_image,
        models=tuple(models),
    )


def origin_in_image(executor: Executor, trust_code: bool) -> Origin:
    """Copy the Bundle in the image that the user named to the store, and return it as a model."""
    image = executor.image
    if not (isinstance(executor, ContainerExecutor) and image and MODEL_LABEL in image.labels):
        raise InputError(
            "The image holds no model." if image else "No MODEL was given.",
            "Name one, such as resnet50.",
        )
    names, chosen = image.labels.get(MODELS_LABEL, "").split(), None
    if len(names) > 1:
        raise InputError(
            f"The image holds several models: {', '.join(names)}.",
            "Give the MODEL, or run the command inside the image on /opt/toolkit/models/NAME.",
        )
    if names:
        chosen = choices_in(executor.engine, str(image.id)).choose(detect())
        progress.note(str(chosen))
    inner = [chosen.choice.folder] if chosen else []
    copy = partial(copy_bundle_out, executor.engine, str(image.id), inner="".join(inner))
    bundle = stored("image model", ["image", image.id, *inner], copy)
    if bundle.info.processor and not trust_code:
        raise untrusted_code("The image's model")
    return replace(origin_of(bundle), chosen=chosen)
