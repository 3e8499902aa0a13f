"""`toolkit dockerfile` and `toolkit build`, which put a backend and a model into an image."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from toolkit.backends import backend_or_default
from toolkit.bundle import Bundle
from toolkit.deploy.bases import describe_base
from toolkit.deploy.context import assemble, write_folder
from toolkit.deploy.dockerfile import MODEL_LABEL, ImageSpec, base_image_named, render_dockerfile
from toolkit.deploy.executors import ContainerExecutor, Executor
from toolkit.deploy.image import build_image, copy_bundle_out, push_image, tag_image
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError
from toolkit.execution.engine import connect
from toolkit.files import size_on_disk, using_home
from toolkit.hardware import detect
from toolkit.models.archives import check_output
from toolkit.models.origin import Origin
from toolkit.models.prepare import check_conversion, prepare_for
from toolkit.models.recipes import Recipe, recipes_from
from toolkit.models.resolve import origin_of, resolve, untrusted_code
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.models.store import accuracy_of, stored

# One model, several, or each served name with its model or with that model's alternative Bundles.
Models = ModelName | Sequence[ModelName] | Mapping[str, ModelName | Sequence[ModelName]]


@dataclass(frozen=True)
class ImageOptions:
    """What an image is to hold, from the options of `dockerfile`, `build` and `kube`."""

    model: ModelSpec
    recipe: Recipe
    backend: str | None
    base_image: str
    with_parquet: bool = False

    @classmethod
    def from_arguments(cls, model: ModelName | None, arguments: dict[str, Any]) -> Self:
        rest = dict(arguments)
        variant, backend = rest.pop("variant", None), rest.pop("backend", None)
        if model is None and variant:
            raise InputError("--variant needs a MODEL.", "Name one, such as resnet50.")
        base_image = base_image_named(rest.pop("base_image", None))
        with_parquet = bool(rest.pop("with_parquet", False))
        target = detect(rest.pop("target", None))
        recipe = recipes_from(rest, [variant], target)[variant]
        return cls(ModelSpec(model=model, **rest), recipe, backend, base_image, with_parquet)


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    # `image`, `id` and `digest` are None if only a context was written.
    image: str | None = None
    id: str | None = None
    # The manifest's digest if the image was pushed, and otherwise its id.
    digest: str | None = None
    size_bytes: int
    platform: str
    backend: str
    target: str
    base_image: str
    tags: tuple[str, ...] = ()
    pushed: bool = False
    context: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@using_home()
def dockerfile(model: ModelName | None = None, **options: Any) -> str:
    """Return the Dockerfile for a backend, a `target` CPU and perhaps a model."""
    return render_dockerfile(image_spec(ImageOptions.from_arguments(model, options)))


@using_home()
def build(
    model: Models | None = None,
    *,
    target: str | Path | Sequence[str | Path] | None = None,
    package: str | Sequence[str] = (),
    requirements: str | Path | None = None,
    sbom: str | Path | None = None,
    tags: str | Sequence[str] = (),
    push: bool = False,
    context: str | Path | None = None,
    force: bool = False,
    **options: Any,
) -> BuildResult:
    """Build an image, or with `context` only write the files that any builder needs."""
    targets = list(target) if isinstance(target, list | tuple) else [target]
    while isinstance(model, Mapping | list | tuple) and len(model) == 1:
        model = next(iter(model.values() if isinstance(model, Mapping) else model))
    is_several = isinstance(model, Mapping | list | tuple) or len(targets) > 1
    if is_several or package or requirements or sbom:
        raise InputError("This takes one model and one target so far.", "Leave out the rest.")
    image_options = ImageOptions.from_arguments(model, options | {"target": next(iter(targets), None)})
    given = [tags] if isinstance(tags, str) else tags
    names = tuple(checked_reference(tag, "--tag", is_tag=True) for tag in given)
    if context is not None:
        if names or push:
            raise InputError("--context builds no image.", "Leave out --tag and --push.")
        folder = Path(context).absolute()
        check_output(folder, force, [model, *options.values()])
        spec = image_spec(image_options)
        write_folder(assemble(spec, describe_base(spec)), folder)
        return replace(_result(spec, size_on_disk(folder)), context=str(folder))
    if push and not names:
        raise InputError("--push needs a name to push to.", "Add --tag HOST/NAME:TAG.")

    # The engine is found first, since preparing the model may take minutes.
    with connect() as engine:
        spec = image_spec(image_options)
        image = build_image(engine, spec)
        names = names or (spec.default_tag,)
        for name in names:
            tag_image(engine, image, name)
        digests = [push_image(engine, name) for name in names] if push else []
    result, digest = _result(spec, image.attrs["Size"]), next(filter(None, digests), image.id)
    return replace(result, image=names[0], id=image.id, digest=digest, tags=names, pushed=push)


def _result(spec: ImageSpec, size_bytes: int) -> BuildResult:
    return BuildResult(
        size_bytes=size_bytes,
        platform=spec.platform,
        backend=spec.backend.name,
        target=spec.target.name,
        base_image=spec.base_image,
    )


def image_spec(options: ImageOptions) -> ImageSpec:
    """Choose the image's backend, and prepare its Bundle if it has a model."""
    recipe, target = options.recipe, options.recipe.machine
    on_backend = partial(
        ImageSpec, target=target, base_image=options.base_image, with_parquet=options.with_parquet
    )
    if options.model.model is None:
        return on_backend(backend_or_default(options.backend))
    origin = resolve(options.model)
    check_conversion(origin, recipe, [options.backend])
    # This refuses a backend that does not suit the target, before the Bundle is made.
    spec = on_backend(origin.backend(options.backend, [recipe.variant]))
    bundle = prepare_for(origin, recipe, spec.backend)
    info = bundle.info.model_copy(update={"accuracy": accuracy_of(bundle)})
    return replace(spec, bundle=Bundle(bundle.path, info))


def origin_in_image(executor: Executor, trust_code: bool) -> Origin:
    """Copy the Bundle in the image that the user named to the store, and return it as a model."""
    image = executor.image
    if not (isinstance(executor, ContainerExecutor) and image and MODEL_LABEL in image.labels):
        raise InputError(
            "The image holds no model." if image else "No MODEL was given.",
            "Name one, such as resnet50.",
        )
    copy = partial(copy_bundle_out, executor.engine, str(image.id))
    bundle = stored("image model", ["image", image.id], copy)
    if bundle.info.processor and not trust_code:
        raise untrusted_code("The image's model")
    return origin_of(bundle)
