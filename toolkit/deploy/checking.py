"""Starting each model in a finished image, before the image gets a name."""

import json
from dataclasses import dataclass

from toolkit import progress
from toolkit.builds.settings import cpu_kind
from toolkit.deploy.contents import ROOT, ImageSpec
from toolkit.errors import SystemFault
from toolkit.execution.container import ContainerSpec, run_container
from toolkit.execution.engine import Engine
from toolkit.files import has_passed, record_pass
from toolkit.hardware import detect
from toolkit.models.choices import Choice


@dataclass(frozen=True)
class BuiltModel:
    """One Bundle in an image."""

    name: str
    variant: str
    backend: str
    platform: str
    targets: tuple[str, ...]
    # Its folder in the image, and its checksum.
    path: str
    bundle: str
    # Whether it gave its reference outputs in the finished image.
    checked: bool


def checked_models(spec: ImageSpec, image: tuple[Engine, str] | None = None) -> list[BuiltModel]:
    """List an image's Bundles. Given an engine that can run it and its id, check each of them."""
    built = []
    for model in spec.models:
        for choice, own in zip(spec.choices_of(model).choices, model.alternatives, strict=True):
            folder = spec.bundle_folder(model, choice)
            title = f"{model.name} ({choice.folder if spec.has_choices else choice.variant})"
            is_checked = image is not None and _check(*image, spec.platform, title, folder, choice)
            described = choice.variant, choice.backend, spec.platform, choice.targets, folder
            built.append(BuiltModel(model.name, *described, own.bundle.checksum, is_checked))
    return built


def _check(
    engine: Engine, image_id: str, platform: str, title: str, folder: str, choice: Choice
) -> bool:
    """Raise an error if a Bundle fails. Return False if the engine's CPU cannot run it."""
    if has_passed(identity := ["image", image_id, folder, cpu_kind(detect())]):
        return True
    container = ContainerSpec(
        image_id,
        ["-P", "-m", "toolkit.serving.image_check", folder, choice.model_dump_json()],
        env=choice.env,
        entrypoint=f"{ROOT}/venv/bin/python",
        platform=platform,
        keeps_user=True,
    )
    with progress.step(f"Checking {title} in the image"):
        code, printed, log = run_container(engine, container)
        lines = [line for line in printed.splitlines() if line.startswith('{"check": ')]
        last_words = "".join(log.strip().splitlines()[-1:])[:300]
        crash = {"error": f"It ended with exit code {code}. {last_words}"}
        found = json.loads(lines[-1])["check"] if lines else crash
        if "error" in found:
            raise SystemFault(
                f"{title} does not work in the image, which was therefore not tagged. "
                f"{found['error']}",
                "Add a missing package or another version with --package, and your own code as a "
                f"wheel. To look inside: docker run --rm -it {image_id.partition(':')[2][:12]} sh",
            )
    if "lacking" in found:
        progress.warn(f"{title} was not checked, as this CPU lacks {', '.join(found['lacking'])}.")
        return False
    record_pass(identity)
    return True
