"""The description of an image for one platform: its targets, models, backends and packages."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from toolkit.backends import BACKENDS, Backend
from toolkit.builds.catalog import Build
from toolkit.builds.settings import variables
from toolkit.bundle import Bundle, BundleInfo
from toolkit.deploy.packages import Package, combined_build
from toolkit.deploy.references import slug
from toolkit.errors import InputError
from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for
from toolkit.models.choices import Choice, Choices, TunedOn
from toolkit.models.names import served_name
from toolkit.models.tuned import tuned_cpu
from toolkit.rendering import bundle_options
from toolkit.tasks import TASKS, task_name

ROOT = "/opt/toolkit"
MODEL_FOLDER = f"{ROOT}/model"
MODELS_FOLDER = f"{ROOT}/models"

_ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Alternative:
    """A Bundle of a model on a backend, and the image's targets that can run it."""

    bundle: Bundle
    backend: Backend
    targets: tuple[Machine, ...]


@dataclass(frozen=True)
class ImageModel:
    alternatives: tuple[Alternative, ...]
    # The name to serve it under, if the user gave one.
    given_name: str | None = None

    @property
    def info(self) -> BundleInfo:
        return self.alternatives[0].bundle.info

    @property
    def name(self) -> str:
        return self.given_name or served_name(self.info.name)


@dataclass(frozen=True)
class ImageSpec:
    """What an image holds. Its targets have one architecture."""

    targets: tuple[Machine, ...]
    base_image: str
    models: tuple[ImageModel, ...] = ()
    # The backend of an image that has no model.
    bare_backend: Backend | None = None
    # What the models need beside their backends, and what the user added.
    packages: tuple[Package, ...] = ()
    with_parquet: bool = False

    @classmethod
    def bare(cls, backend: Backend, targets: Sequence[Machine], base_image: str) -> "ImageSpec":
        """Describe an image without a model. A backend that a target cannot run is refused."""
        for target in targets:
            if error := refusal(backend, None, target):
                raise error
        return cls(tuple(targets), base_image, bare_backend=backend)

    @property
    def arch(self) -> str:
        """The targets' architecture, as images and Kubernetes name it."""
        return _ARCHES[self.targets[0].arch]

    @property
    def platform(self) -> str:
        return f"linux/{self.arch}"

    @property
    def target_names(self) -> list[str]:
        return names_of(self.targets)

    @property
    def alternatives(self) -> list[Alternative]:
        return [own for model in self.models for own in model.alternatives]

    @property
    def backends(self) -> list[Backend]:
        """The backends in the order of their names, so that the models' order changes no layer."""
        found = {own.backend for own in self.alternatives} | set(filter(None, [self.bare_backend]))
        return sorted(found, key=lambda backend: backend.name)

    @property
    def backend_names(self) -> list[str]:
        return [backend.name for backend in self.backends]

    @cached_property
    def build(self) -> Build:
        """One build with the packages of all the backends."""
        builds = [backend.build for backend in self.backends]
        return combined_build(builds, self.targets[0].arch, self.packages)

    @property
    def needs_compiler(self) -> bool:
        return any(backend.compiles for backend in self.backends)

    @cached_property
    def common_cpu(self) -> Machine:
        """A CPU with only the flags that all the targets have, to compile for."""
        first, *others = self.targets
        shared = (flag for flag in first.features if all(flag in own for own in others))
        return replace(first, microarch=", ".join(self.target_names), features=tuple(shared))

    @property
    def has_choices(self) -> bool:
        """Whether each model's folder holds `choices.json` and Bundles, and is not a Bundle."""
        return bool(self.models) and len(self.alternatives) * len(self.targets) > 1

    def folder_of(self, model: ImageModel) -> str:
        return MODEL_FOLDER if len(self.models) == 1 else f"{MODELS_FOLDER}/{model.name}"

    def choices_of(self, model: ImageModel) -> Choices:
        """Return a Choice for each of the model's alternatives, in their order."""
        seen: Counter[str] = Counter()
        choices = []
        for own in model.alternatives:
            info, build = own.bundle.info, own.backend.build
            cpu = tuned_cpu(info) or own.targets[0]
            seen[stem := slug(info.variant, own.backend.name, cpu.name)] += 1
            choice = Choice(
                folder=stem if seen[stem] == 1 else f"{stem}.{seen[stem]}",
                model_file=info.model_file,
                variant=info.variant,
                backend=own.backend.name,
                targets=tuple(names_of(own.targets)),
                needs_all=build.needed_flags(self.common_cpu),
                needs_any=info.target.any_features if info.target else (),
                tuned_on=_tuned_on(info),
                env=variables(build, cpu),
            )
            choices.append(choice)
        return Choices(name=model.name, choices=tuple(choices))

    def bundle_folder(self, model: ImageModel, choice: Choice) -> str:
        return f"{self.folder_of(model)}/{choice.folder}" if self.has_choices else MODEL_FOLDER

    @property
    def command(self) -> list[str]:
        """What the image runs by default."""
        if not self.models:
            return ["toolkit", "detect"]
        options = [flag for own in self.alternatives for flag in bundle_options(own.bundle.info)]
        if self.has_choices:
            options = [flag for flag in options if not flag.startswith("--variant")]
        if self.has_choices or self.models[0].given_name:
            options.append(f"--name={','.join(model.name for model in self.models)}")
        return ["toolkit", "serve", *map(self.folder_of, self.models), *dict.fromkeys(options)]

    @property
    def default_tag(self) -> str:
        names = [model.given_name or model.info.name for model in self.models]
        variants = {own.bundle.info.variant for own in self.alternatives}
        name = slug("toolkit", *names, *(variants if len(variants) == 1 else ()))
        return f"{name}:{slug(*self.backend_names, *self.target_names)}"


def names_of(targets: Sequence[Machine]) -> list[str]:
    return list(dict.fromkeys(target.name for target in targets))


def refusal(backend: Backend, bundle: Bundle | None, target: Machine) -> InputError | None:
    """Explain why an image cannot run a backend, or a Bundle on it, on `target`."""
    BACKENDS.check_works_in_image(backend.name)
    if reason := backend.build.unsuited(target):
        return InputError(
            f"{backend.name} cannot run on {target.name}. {reason}",
            "Choose another --target or --backend.",
        )
    if bundle is None:
        return None
    info = bundle.info
    if info.task:
        TASKS.check_works_in_image(task_name(info.task))
    if unsupported := backend.refusal(info.variant, info.format):
        return unsupported
    if info.target is None or info.target.suits(target.features):
        return None
    if info.variant == "bf16":
        return InputError(
            f"{info.name} is bf16, which {target.name} does not have.",
            "Build from the float model, add a Bundle for that CPU, or choose another --target.",
        )
    return InputError(
        f"{info.name} has 8-bit weights for {info.target.name}, which could overflow on "
        f"{target.name}, since it has no VNNI.",
        "Build from the float model with --variant int8, add a Bundle for that CPU, or choose "
        "another --target.",
    )


def _tuned_on(info: BundleInfo) -> TunedOn | None:
    if info.tuning is None or (cpu := tuned_cpu(info)) is None:
        return None
    features = tuple(flag for flag in flags_for(Use.IMAGE) if flag in cpu)
    evidence: dict[str, Any] = info.tuning.evidence
    if evidence.get("timings_from_elsewhere"):
        return TunedOn(name=cpu.name, features=features)
    return TunedOn(
        name=cpu.name,
        features=features,
        model_name=cpu.model_name,
        machine_kind=info.tuning.machine_kind,
        speedup=((evidence.get("chosen") or {}).get("speedup") or {}).get("value"),
    )
