"""Building, tagging and pushing images through the engine, and reading those that were built."""

import json
import re
import shutil
import tarfile
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any

from toolkit import progress
from toolkit.bundle import MAX_INFO_BYTES, Bundle, open_bundle
from toolkit.deploy import bases, context
from toolkit.deploy.contents import MODEL_FOLDER, ImageSpec
from toolkit.deploy.dockerfile import BACKEND_LABEL, render_dockerfile
from toolkit.deploy.references import name_and_tag
from toolkit.errors import InputError, SystemFault
from toolkit.execution.container import ContainerSpec, create_container
from toolkit.execution.engine import Engine
from toolkit.files import home, locked, value_digest
from toolkit.models.choices import CHOICES_FILE, Choices, parse_choices

if TYPE_CHECKING:
    from docker.models.images import Image

# Its value is a digest of all that went into the image.
_INPUTS_LABEL = "toolkit.inputs"
_STEP = re.compile(r"(?:\[\d+/\d+\] )?(?:Step|STEP) \d+/\d+ ?: (.*)")
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")


def build_image(engine: Engine, spec: ImageSpec) -> "Image":
    """Return the image for `spec`, building it only if the engine does not have it already."""
    return build_on(engine, spec, *bases.inspect_base(engine, spec))


def build_on(engine: Engine, spec: ImageSpec, base_id: str, base: bases.Base) -> "Image":
    """Do the same on a base that has been inspected."""
    files = context.assemble(spec, base)
    inputs = value_digest([context.digest(files), base_id])
    if built := _built_from(engine, inputs):
        return built
    # Two builds that ran together would each make their own copy of the layers that they share.
    with (
        locked(f"image-{value_digest(base_id)[:16]}", "building on the same base image"),
        engine.errors("build the image"),
    ):
        if built := _built_from(engine, inputs):
            return built
        title = f"Building the {spec.build.name} image for {spec.platform}"
        # The engine adds one step for the label.
        text = render_dockerfile(spec, can_run=base.can_run)
        steps = len(re.findall(r"^[A-Z]+ ", text, re.MULTILINE)) + 1
        with progress.step(title, steps) as advance, tempfile.TemporaryFile(dir=home()) as archive:
            context.write_tar(files, archive)
            archive.seek(0)
            if engine.uses_containerd and spec.arch != engine.arch:
                events = _buildkit_events(engine, archive, spec.platform, inputs, base)
                return engine.client.images.get(_follow_build(events, advance))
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
            return engine.client.images.get(_follow_build(events, advance))


def _buildkit_events(
    engine: Engine, archive: IO[bytes], platform: str, inputs: str, base: bases.Base
) -> Iterator[Mapping[str, Any]]:
    """Build with BuildKit, which the SDK has no call for.

    Under the containerd image store, the classic builder gives each step the engine's own
    platform, and then fails to find the step's image for the one that it was asked for.
    """
    from docker.errors import create_api_error_from_http_exception
    from requests import HTTPError

    api = engine.client.api
    options = {
        "version": "2",
        "platform": platform,
        "labels": json.dumps({_INPUTS_LABEL: inputs}),
        "networkmode": None if base.needs_network else "none",
    }
    url, headers = f"{api.base_url}/v{api.api_version}/build", {"Content-Type": "application/x-tar"}
    with api.post(url, archive, params=options, headers=headers, stream=True) as response:
        try:
            response.raise_for_status()
        except HTTPError as error:
            create_api_error_from_http_exception(error)
        yield from map(json.loads, filter(None, response.iter_lines()))


def _built_from(engine: Engine, inputs: str) -> "Image | None":
    with engine.errors("build the image"):
        found = engine.client.images.list(filters={"label": f"{_INPUTS_LABEL}={inputs}"})
    # An image that a user built on top of ours inherits the label, and has more layers.
    return min(found, key=lambda image: len(image.attrs["RootFS"]["Layers"]), default=None)


def _follow_build(events: Iterable[Mapping[str, Any]], advance: progress.Advance) -> str:
    """Show a build's progress, and return the id of its image."""
    step, image_id = "reading the context", ""
    output: deque[str] = deque(maxlen=12)
    for event in events:
        for line in _COLOUR_CODES.sub("", event.get("stream", "")).splitlines():
            if started := _STEP.match(line):
                step = " ".join(line.split())[:160]
                output.clear()
                advance(1, " ".join(started[1].split()[:2]))
            elif built := re.match(r"Successfully built (\w+)", line):
                image_id = built[1]
            elif line.strip() and not line.startswith((" ---> ", "Removing intermediate")):
                output.append(f"  {line[:200]}")
        if event.get("id") == "moby.image.id":
            image_id = event["aux"]["ID"]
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


def tag_image(engine: Engine, image: "Image", reference: str) -> None:
    with engine.errors(f"tag the image as {reference}"):
        image.tag(*name_and_tag(reference))


def push_image(engine: Engine, reference: str) -> str | None:
    """Push an image with the credentials of `docker login`, and return its manifest's digest."""
    digest = None
    with progress.step(f"Pushing {reference}") as advance, engine.errors(f"push {reference}"):
        for event in engine.client.api.push(reference, stream=True, decode=True):
            if "error" in event:
                raise SystemFault(
                    f"{reference} could not be pushed: {event['error']}",
                    "Check the registry's name, and log in with `docker login`.",
                )
            advance(0, event.get("status", ""))
            if found := re.search(r"digest: (sha256:[0-9a-f]{64})", event.get("status", "")):
                digest = found[1]
    return digest


def find_built_image(engine: Engine, reference: str) -> "Image":
    """Find or pull an image, which `toolkit build` must have made for this architecture."""
    image = engine.local_image(reference) or engine.pull(reference, None, "--image")
    if BACKEND_LABEL not in image.labels:
        raise InputError(
            f"{reference} was not made by `toolkit build`.",
            "To build on it, use --container with --base-image.",
        )
    if image.attrs["Architecture"] != engine.arch:
        raise InputError(
            f"{reference} is for {image.attrs['Architecture']}, and this machine is {engine.arch}.",
            "Measure it on such a machine: under emulation, timings mean nothing.",
        )
    return image


def copy_bundle_out(engine: Engine, image_id: str, folder: Path, inner: str = "") -> Bundle:
    """Copy an image's Bundle to `folder`. `inner` is the folder of one of its model's choices."""
    source = PurePosixPath(MODEL_FOLDER, inner)
    with progress.step("Reading the image's model"), _archive_of(engine, image_id, source) as found:
        extract_files(found, folder)
    return open_bundle(folder, shown_as=Path(source))


def choices_in(engine: Engine, image_id: str) -> Choices:
    """Read the `choices.json` of an image's only model."""
    with _archive_of(engine, image_id, PurePosixPath(MODEL_FOLDER, CHOICES_FILE)) as archive:
        member = archive.getmembers()[0]
        file = archive.extractfile(member) if member.isfile() else None
        return parse_choices(file.read(MAX_INFO_BYTES) if file else b"", MODEL_FOLDER)


@contextmanager
def _archive_of(engine: Engine, image_id: str, path: PurePosixPath) -> Iterator[tarfile.TarFile]:
    with (
        create_container(engine, ContainerSpec(image_id, ["true"])) as container,
        engine.errors("read the image's model"),
        tempfile.TemporaryFile(dir=home()) as stream,
    ):
        stream.writelines(container.get_archive(str(path))[0])
        stream.seek(0)
        with tarfile.open(fileobj=stream) as archive:
            yield archive


def extract_files(archive: tarfile.TarFile, folder: Path) -> None:
    """Write the content of the archive's top folder to `folder`.

    The image may be anyone's, so only regular files are written, and none outside `folder`.
    """
    for member in archive:
        parts = PurePosixPath(member.name).parts[1:]
        source = archive.extractfile(member) if member.isfile() else None
        if source and parts and ".." not in parts:
            path = folder.joinpath(*parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
