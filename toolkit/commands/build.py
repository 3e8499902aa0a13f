"""`toolkit dockerfile` and `toolkit build`: any MODEL into an image, and out of one."""

import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from toolkit import progress
from toolkit.backends import backend_or_default
from toolkit.bundle import Bundle, open_bundle
from toolkit.deploy import context as contexts
from toolkit.deploy.dockerfile import (
    MODEL_LABEL,
    ROOT,
    ImageSpec,
    base_image_named,
    render_dockerfile,
)
from toolkit.deploy.executors import Executor
from toolkit.deploy.image import build_image, push_image, standalone_context, tag_image
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError
from toolkit.execution.container import ContainerSettings, created
from toolkit.execution.engine import connect
from toolkit.files import home, size_on_disk, using_home
from toolkit.hardware import detect
from toolkit.models.archives import check_output
from toolkit.models.origin import Origin
from toolkit.models.resolve import ModelName, ModelOptions, resolve
from toolkit.models.store import accuracy_of, stored
from toolkit.models.variants import VariantOptions


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    # None, like `id` and `digest`, where only a context was written.
    image: str | None = None
    id: str | None = None
    # The manifest's digest once pushed; until then, the id.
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
    """The Dockerfile for a backend, a `target` CPU and perhaps a model."""
    return render_dockerfile(image_spec(model, **options))


@using_home()
def build(
    model: ModelName | None = None,
    *,
    tags: str | Sequence[str] = (),
    push: bool = False,
    context: str | Path | None = None,
    force: bool = False,
    **options: Any,
) -> BuildResult:
    """Build an image, or with `context` only write the files that any builder needs."""
    given = [tags] if isinstance(tags, str) else tags
    names = tuple(checked_reference(tag, "--tag", is_tag=True) for tag in given)
    if context is not None:
        if names or push:
            raise InputError("--context builds no image.", "Leave out --tag and --push.")
        folder = Path(context).absolute()
        check_output(folder, force, [model, *options.values()])
        spec = image_spec(model, **options)
        contexts.write_folder(standalone_context(spec), folder)
        return _result(spec, context=str(folder), size_bytes=size_on_disk(folder))
    if push and not names:
        raise InputError("--push needs a name to push to.", "Add --tag HOST/NAME:TAG.")

    base_image_named(options.get("base_image"))
    with connect() as engine:
        spec = image_spec(model, **options)
        image = build_image(engine, spec)
        names = names or (spec.default_tag,)
        for name in names:
            tag_image(engine, image, name)
        digests = [push_image(engine, name) for name in names if push]
    return _result(
        spec,
        image=names[0],
        id=image.id,
        digest=next(filter(None, digests), image.id),
        size_bytes=image.attrs["Size"],
        tags=names,
        pushed=push,
    )


def origin_in_image(runner: Executor) -> Origin:
    """The Bundle that is built into the runner's image, copied to the store."""
    engine, image = runner.engine, runner.image
    if not (engine and image and MODEL_LABEL in image.labels):
        raise InputError(
            "The image holds no model." if image else "No MODEL was given.",
            "Name one, such as resnet50.",
        )

    def copy_out(folder: Path) -> Bundle:
        with (
            progress.step("Reading the image's model"),
            created(engine, str(image.id), ["true"], ContainerSettings()) as name,
            engine.errors("read the image's model"),
            tempfile.TemporaryFile(dir=home()) as stream,
        ):
            stream.writelines(engine.client.api.get_archive(name, f"{ROOT}/model")[0])
            stream.seek(0)
            with tarfile.open(fileobj=stream) as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    with (folder / PurePosixPath(member.name).name).open("wb") as copy:
                        shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), copy)
        return open_bundle(folder, shown_as=Path(ROOT, "model"))

    return Origin.of(stored("image model", ["image", image.id], copy_out))


def image_spec(
    model: ModelName | None,
    *,
    variant: str | None = None,
    backend: str | None = None,
    target: str | os.PathLike[str] | None = None,
    base_image: str | None = None,
    **other_options: Any,
) -> ImageSpec:
    options = VariantOptions.taken_from(other_options, [variant], detect(target))
    origin = None if model is None else resolve(model, ModelOptions(**other_options))
    if origin is None and variant:
        raise InputError("--variant needs a MODEL.", "Name one, such as resnet50.")
    if origin:
        origin.check_calibration(options, [backend])
    runtime = origin.backend(backend, [variant]) if origin else backend_or_default(backend)
    spec = ImageSpec(runtime, options.machine, base_image_named(base_image))
    if origin is None:
        return spec
    bundle = origin.on(runtime, variant, options)
    info = bundle.info.model_copy(update={"accuracy": accuracy_of(bundle)})
    return replace(spec, bundle=Bundle(bundle.path, info))


def _result(spec: ImageSpec, **fields: Any) -> BuildResult:
    return BuildResult(
        platform=spec.platform,
        backend=spec.backend.name,
        target=spec.target.name,
        base_image=spec.base_image,
        **fields,
    )
