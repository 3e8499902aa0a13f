"""Rendering an image's Dockerfile."""

import os

from toolkit import __version__
from toolkit.builds.settings import variables
from toolkit.deploy.contents import ROOT as ROOT
from toolkit.deploy.contents import ImageSpec
from toolkit.deploy.references import checked_reference
from toolkit.hardware.features import Use, flags_for
from toolkit.rendering import render

DEFAULT_BASE_IMAGE = "python:3.12-slim-bookworm"
# Where these have several values, spaces separate them.
BACKEND_LABEL = "toolkit.backend"
MODEL_LABEL = "toolkit.bundle"
# Only an image whose models have `choices.json` has this one, with their served names.
MODELS_LABEL = "toolkit.models"
# The Dockerfile takes the first of these that is new enough.
PYTHONS = ("python3", "python3.12", "python3.11", "python3.13")


def base_image_named(name: str | None) -> str:
    chosen = name if name is not None else os.environ.get("TOOLKIT_BASE_IMAGE")
    return checked_reference(chosen, "--base-image") if chosen else DEFAULT_BASE_IMAGE


def render_dockerfile(spec: ImageSpec, *, can_run: bool = True) -> str:
    """Return the Dockerfile. Unless the builder `can_run` the platform, it only copies files."""
    values = {"pins": _pins(spec), "env": _variables(spec), "labels": _labels(spec)}
    return render("Dockerfile", spec=spec, pythons=PYTHONS, root=ROOT, can_run=can_run, **values)


def _pins(spec: ImageSpec) -> list[str]:
    pins = spec.build.runtime("linux", spec.targets[0].arch)
    return list(dict.fromkeys([*pins, *map(str, spec.packages)]))


def _variables(spec: ImageSpec) -> dict[str, str]:
    """Return those that hold for every backend and target. The entry point sets the others."""
    cpu, builds = spec.common_cpu, [backend.build for backend in spec.backends]
    needs = [build.needed_flags(cpu) for build in builds]
    first, *others = (variables(build, target) for build in builds for target in spec.targets)
    return {
        "TOOLKIT_HOME": "/tmp/toolkit",
        "TOOLKIT_IN_IMAGE": "1",
        **({"TOOLKIT_BACKEND": spec.backends[0].name} if len(builds) == 1 else {}),
        "TOOLKIT_TARGET": ", ".join(spec.target_names),
        "TOOLKIT_TARGET_FEATURES": " ".join(flag for flag in flags_for(Use.IMAGE) if flag in cpu),
        "TOOLKIT_NEEDED_FEATURES": " ".join(f for f in needs[0] if all(f in own for own in needs)),
        **{name: v for name, v in first.items() if all(own.get(name) == v for own in others)},
    }


def _labels(spec: ImageSpec) -> dict[str, str]:
    runtime = f"{', '.join(spec.backend_names)} for {', '.join(spec.target_names)}"
    standard = {
        "title": "toolkit",
        "description": runtime,
        "version": __version__,
        "base.name": spec.base_image,
    }
    custom = {
        BACKEND_LABEL: " ".join(spec.backend_names),
        "toolkit.packages": " ".join(_pins(spec)),
        "toolkit.target": " ".join(spec.target_names),
    }
    if bundles := [own.bundle for own in spec.alternatives]:
        title = ", ".join(model.given_name or model.info.name for model in spec.models)
        variants = ", ".join(dict.fromkeys(own.info.variant for own in bundles))
        standard |= {"title": title, "description": f"{title} ({variants}) on {runtime}"}
        if licenses := dict.fromkeys(filter(None, (own.info.source.license for own in bundles))):
            standard["licenses"] = " AND ".join(licenses)
        custom[MODEL_LABEL] = " ".join(dict.fromkeys(own.checksum for own in bundles))
    if spec.has_choices:
        custom[MODELS_LABEL] = " ".join(model.name for model in spec.models)
    return {f"org.opencontainers.image.{key}": value for key, value in standard.items()} | custom
