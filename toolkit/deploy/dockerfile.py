"""What an image holds, and its Dockerfile."""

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

DEFAULT_BASE_IMAGE = "python:3.12-slim-bookworm"
ROOT = "/opt/toolkit"
BACKEND_LABEL = "toolkit.backend"
MODEL_LABEL = "toolkit.bundle"
# In this order, the Dockerfile takes the first that is new enough.
PYTHONS = ("python3", "python3.12", "python3.11", "python3.13")

_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}


@dataclass(frozen=True)
class ImageSpec:
    backend: Backend
    target: Machine
    base_image: str
    bundle: Bundle | None = None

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
                f"{self.target.name}: that has no VNNI.",
                "Build from the float model with --variant int8, or choose another --target.",
            )

    @property
    def platform(self) -> str:
        return _PLATFORMS[self.target.arch]

    @property
    def default_tag(self) -> str:
        model = (self.bundle.info.name, self.bundle.info.variant) if self.bundle else ()
        return f"{slug('toolkit', *model)}:{slug(self.backend.name, self.target.name)}"


def base_image_named(name: str | None) -> str:
    chosen = name if name is not None else os.environ.get("TOOLKIT_BASE_IMAGE")
    return checked_reference(chosen, "--base-image") if chosen else DEFAULT_BASE_IMAGE


def render_dockerfile(spec: ImageSpec) -> str:
    build, info = spec.backend.build, spec.bundle and spec.bundle.info
    on_x86 = spec.target.arch == "x86_64"
    env = {
        "TOOLKIT_HOME": "/tmp/toolkit",
        "TOOLKIT_IN_IMAGE": "1",
        "TOOLKIT_BACKEND": spec.backend.name,
        "TOOLKIT_TARGET": spec.target.name,
        "TOOLKIT_TARGET_FEATURES": " ".join(f for f in flags_for(Use.IMAGE) if f in spec.target),
        "TOOLKIT_NEEDED_FEATURES": " ".join(build.x86_needs if on_x86 else ()),
        **variables(build, spec.target),
    }
    command = ["toolkit", "detect"]
    if info:
        command = ["toolkit", "serve", f"{ROOT}/model", *bundle_options(info)]
    return render(
        "Dockerfile",
        backend=spec.backend.name,
        target=spec.target.name,
        platform=spec.platform,
        base_image=spec.base_image,
        compiler=spec.backend.compiles is not None,
        pins=build.runtime("linux", spec.target.arch),
        pythons=PYTHONS,
        root=ROOT,
        env=env,
        model=info,
        command=command,
        labels=_labels(spec),
    )


def _labels(spec: ImageSpec) -> dict[str, str]:
    runtime = f"{spec.backend.name} for {spec.target.name}"
    standard = {
        "title": "toolkit",
        "description": runtime,
        "version": __version__,
        "base.name": spec.base_image,
    }
    own = {
        BACKEND_LABEL: spec.backend.name,
        "toolkit.packages": " ".join(spec.backend.build.runtime("linux", spec.target.arch)),
        "toolkit.target": spec.target.name,
    }
    if spec.bundle:
        info = spec.bundle.info
        standard |= {
            "title": info.name,
            "description": f"{info.name} ({info.variant}) on {runtime}",
        }
        standard |= {"licenses": info.source.license} if info.source.license else {}
        own[MODEL_LABEL] = spec.bundle.checksum
    return {f"org.opencontainers.image.{key}": value for key, value in standard.items()} | own
