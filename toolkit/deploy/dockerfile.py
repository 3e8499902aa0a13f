"""The description of an image, and the Dockerfile that is rendered from it."""

import os
from dataclasses import dataclass

from toolkit import __version__
from toolkit.backends import BACKENDS, Backend
from toolkit.builds.settings import variables
from toolkit.bundle import Bundle
from toolkit.deploy.references import checked_reference, slug
from toolkit.errors import InputError
from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for
from toolkit.rendering import bundle_options, render
from toolkit.tasks import TASKS, task_name

DEFAULT_BASE_IMAGE = "python:3.12-slim-bookworm"
ROOT = "/opt/toolkit"
MODEL_FOLDER = f"{ROOT}/model"
BACKEND_LABEL = "toolkit.backend"
MODEL_LABEL = "toolkit.bundle"
# The Dockerfile takes the first of these that is new enough.
PYTHONS = ("python3", "python3.12", "python3.11", "python3.13")

_ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class ImageSpec:
    """What an image holds. It refuses a backend or a Bundle that the target CPU cannot run."""

    backend: Backend
    target: Machine
    base_image: str
    bundle: Bundle | None = None
    with_parquet: bool = False

    def __post_init__(self) -> None:
        BACKENDS.check_works_in_image(self.backend.name)
        if reason := self.backend.build.unsuited(self.target):
            raise InputError(
                f"{self.backend.name} cannot run on {self.target.name}. {reason}",
                "Choose another --target or --backend.",
            )
        if self.bundle is None:
            return
        info = self.bundle.info
        if info.task:
            TASKS.check_works_in_image(task_name(info.task))
        if refusal := self.backend.refusal(info.variant, info.format):
            raise refusal
        if info.target and not info.target.suits(self.target.features):
            if info.variant == "bf16":
                raise InputError(
                    f"{info.name} is bf16, which {self.target.name} does not have.",
                    "Build from the float model, or choose another --target.",
                )
            raise InputError(
                f"{info.name} has 8-bit weights for {info.target.name}, which could overflow on "
                f"{self.target.name}, since it has no VNNI.",
                "Build from the float model with --variant int8, or choose another --target.",
            )

    @property
    def arch(self) -> str:
        """The target's architecture, as images and Kubernetes name it."""
        return _ARCHES[self.target.arch]

    @property
    def platform(self) -> str:
        return f"linux/{self.arch}"

    @property
    def pins(self) -> tuple[str, ...]:
        return self.backend.build.runtime("linux", self.target.arch)

    @property
    def command(self) -> list[str]:
        """What the image runs by default."""
        if self.bundle is None:
            return ["toolkit", "detect"]
        return ["toolkit", "serve", MODEL_FOLDER, *bundle_options(self.bundle.info)]

    @property
    def default_tag(self) -> str:
        model = (self.bundle.info.name, self.bundle.info.variant) if self.bundle else ()
        return f"{slug('toolkit', *model)}:{slug(self.backend.name, self.target.name)}"


def base_image_named(name: str | None) -> str:
    chosen = name if name is not None else os.environ.get("TOOLKIT_BASE_IMAGE")
    return checked_reference(chosen, "--base-image") if chosen else DEFAULT_BASE_IMAGE


def render_dockerfile(spec: ImageSpec) -> str:
    build = spec.backend.build
    env = {
        "TOOLKIT_HOME": "/tmp/toolkit",
        "TOOLKIT_IN_IMAGE": "1",
        "TOOLKIT_BACKEND": spec.backend.name,
        "TOOLKIT_TARGET": spec.target.name,
        "TOOLKIT_TARGET_FEATURES": " ".join(f for f in flags_for(Use.IMAGE) if f in spec.target),
        "TOOLKIT_NEEDED_FEATURES": " ".join(build.needed_flags(spec.target)),
        **variables(build, spec.target),
    }
    labels = _labels(spec)
    return render("Dockerfile", spec=spec, pythons=PYTHONS, root=ROOT, env=env, labels=labels)


def _labels(spec: ImageSpec) -> dict[str, str]:
    runtime = f"{spec.backend.name} for {spec.target.name}"
    standard = {
        "title": "toolkit",
        "description": runtime,
        "version": __version__,
        "base.name": spec.base_image,
    }
    custom = {
        BACKEND_LABEL: spec.backend.name,
        "toolkit.packages": " ".join(spec.pins),
        "toolkit.target": spec.target.name,
    }
    if spec.bundle:
        info = spec.bundle.info
        standard["title"] = info.name
        standard["description"] = f"{info.name} ({info.variant}) on {runtime}"
        if info.source.license:
            standard["licenses"] = info.source.license
        custom[MODEL_LABEL] = spec.bundle.checksum
    return {f"org.opencontainers.image.{key}": value for key, value in standard.items()} | custom
