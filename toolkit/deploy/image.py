"""Building and pushing an image through the engine."""

import re
import tempfile
from collections import deque
from typing import TYPE_CHECKING

from toolkit import progress
from toolkit.deploy import bases, context, wheels
from toolkit.deploy.dockerfile import ImageSpec, render_dockerfile
from toolkit.deploy.references import name_and_tag
from toolkit.errors import InputError, SystemFault
from toolkit.execution.engine import Engine, connect
from toolkit.files import home, locked, value_digest

if TYPE_CHECKING:
    from docker.models.images import Image

_INPUTS_LABEL = "toolkit.inputs"
_STEP = re.compile(r"(?:\[\d+/\d+\] )?(?:Step|STEP) \d+/\d+ ?: (.*)")
_ESCAPES = re.compile(r"\x1b\[[0-9;]*m")


def standalone_context(spec: ImageSpec) -> context.Context:
    """A context for any builder. It needs an engine only for a base that its name does not tell."""
    base = bases.base_from_name(spec.base_image)
    if base is None:
        with connect() as engine:
            base = _inspect_base(engine, spec)[1]
    return _context(spec, base)


def build_image(engine: Engine, spec: ImageSpec) -> "Image":
    """The image for `spec`, built only if the engine does not have it already."""
    base_image, base = _inspect_base(engine, spec)
    files = _context(spec, base)
    inputs = value_digest([context.digest(files), base_image.id])
    with (
        locked(f"image-{inputs[:16]}", "building the same image"),
        engine.errors("build the image"),
    ):
        if found := engine.client.images.list(filters={"label": f"{_INPUTS_LABEL}={inputs}"}):
            # An image that a user built on top of ours inherits the label, and has more layers.
            return min(found, key=lambda image: len(image.attrs["RootFS"]["Layers"]))
        return engine.client.images.get(_build(engine, spec, files, base, inputs))


def tag_image(engine: Engine, image: "Image", reference: str) -> None:
    with engine.errors(f"tag the image as {reference}"):
        image.tag(*name_and_tag(reference))


def push_image(engine: Engine, reference: str) -> str | None:
    """Push with Docker's own credentials. Returns the manifest's digest."""
    name, tag = name_and_tag(reference)
    digest = None
    with progress.step(f"Pushing {reference}") as advance, engine.errors(f"push {reference}"):
        for event in engine.client.api.push(name, tag, stream=True, decode=True):
            if "error" in event:
                raise SystemFault(
                    f"{reference} could not be pushed: {event['error']}",
                    "Check the registry's name, and log in with `docker login`.",
                )
            advance(0, event.get("status", ""))
            if found := re.search(r"digest: (sha256:[0-9a-f]{64})", event.get("status", "")):
                digest = found[1]
    return digest


def _inspect_base(engine: Engine, spec: ImageSpec) -> tuple["Image", bases.Base]:
    reference, arch = spec.base_image, spec.platform.split("/")[1]
    image = engine.local_image(reference)
    if image is None or image.attrs["Architecture"] != arch:
        image = engine.pull(reference, spec.platform, "--base-image")
    if image.attrs["Architecture"] != arch:
        raise InputError(
            f"The base image {reference} is not for {spec.platform}.",
            "Choose another --base-image.",
        )
    # For another architecture, even a look inside needs emulation.
    base = None if arch == engine.arch else bases.base_from_name(reference)
    return image, base or bases.base_from_image(engine, image, spec)


def _context(spec: ImageSpec, base: bases.Base) -> context.Context:
    return context.assemble(spec, wheels.gather(spec.backend.build, base, spec.target.arch))


def _build(
    engine: Engine, spec: ImageSpec, files: context.Context, base: bases.Base, inputs: str
) -> str:
    step, image_id = "reading the context", ""
    output: deque[str] = deque(maxlen=12)
    total = (
        len(
            re.findall(rb"^[A-Z]+ ", render_dockerfile(spec).encode(errors="replace"), re.MULTILINE)
        )
        + 1
    )
    with (
        progress.step(
            f"Building the {spec.backend.name} image for {spec.platform}", total
        ) as advance,
        tempfile.TemporaryFile(dir=home()) as archive,
    ):
        context.write_tar(files, archive)
        archive.seek(0)
        events = engine.client.api.build(
            fileobj=archive,
            custom_context=True,
            platform=spec.platform,
            labels={_INPUTS_LABEL: inputs},
            network_mode=None if base.needs_network else "none",
            # The proxy settings may hold a password, and would stay in the image's history.
            use_config_proxy=base.needs_network,
            rm=True,
            forcerm=True,
            decode=True,
        )
        for event in events:
            for line in _ESCAPES.sub("", event.get("stream", "")).splitlines():
                if started := _STEP.match(line):
                    step = " ".join(line.split())[:160]
                    output.clear()
                    advance(1, " ".join(started[1].split()[:2]))
                elif built := re.match(r"Successfully built (\w+)", line):
                    image_id = built[1]
                elif line.strip() and not line.startswith((" ---> ", "Removing intermediate")):
                    output.append(f"  {line[:200]}")
            if "error" in event:
                raise _build_failure(step, [*output, f"  ...{event['error'].strip()[-120:]}"])
    if not image_id:
        raise _build_failure(step, [*output, "  The engine stopped without an image."])
    return image_id


def _build_failure(step: str, output: list[str]) -> SystemFault:
    text = "\n".join(output)
    if "exec format error" in text:
        hint = "Building for another architecture needs QEMU. Or use --context on such a machine."
    elif "no space left" in text.lower():
        hint = "Free some space for the engine, as with `docker image prune`."
    else:
        hint = "`toolkit build --context DIR` writes the files, to look into or build by hand."
    return SystemFault(f"The build failed at {step}\n{text}", hint)
