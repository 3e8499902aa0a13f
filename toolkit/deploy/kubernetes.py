"""Rendering the Kubernetes Deployment, Service and autoscaler that serve an image's model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from toolkit.deploy.contents import ImageSpec
from toolkit.deploy.references import slug
from toolkit.errors import InputError
from toolkit.execution.cluster import ARCH_LABEL, FEATURES
from toolkit.hardware.features import Use, flags_for
from toolkit.models.choices import Choice
from toolkit.rendering import render

# The memory for the server's own process allows for as many bodies of this size as it holds.
_MAX_BODY, _SERVER_BYTES = "8m", 300 << 20
_HEADROOM = 1.3


@dataclass(frozen=True)
class Deployment:
    """The options of `toolkit kube` that are about the cluster, and not about the model."""

    image: str
    replicas: int
    max_replicas: int | None
    name: str | None
    namespace: str | None
    cpus: int | None

    def __post_init__(self) -> None:
        _check_count(self.replicas, "--replicas", 1)
        _check_count(self.max_replicas, "--max-replicas", self.replicas)
        _check_count(self.cpus, "--cpus", 1)
        _check_name(self.name, "--name")
        _check_name(self.namespace, "--namespace")
        # Unlike a namespace, a Service cannot start with a digit.
        if self.name and self.name[0].isdigit():
            raise InputError(f"--name {self.name!r} starts with a digit.", "Start with a letter.")


@dataclass(frozen=True)
class PodSize:
    instances: int
    threads: int
    # The peak memory of one instance, and in words how that figure was found.
    worker_bytes: int
    method: str


def render_manifests(
    deployment: Deployment, specs: Sequence[ImageSpec], sizes: Sequence[Sequence[PodSize]]
) -> str:
    """`specs` has each platform's image, and `sizes` each model's alternatives in them all."""
    spec = specs[0]
    largest = [max(own, key=lambda size: size.worker_bytes * size.instances) for own in sizes]
    cpus = sum(max(size.threads * size.instances for size in own) for own in sizes)
    memory = _HEADROOM * sum(own.worker_bytes * own.instances for own in largest) + _SERVER_BYTES
    # Where the Bundles differ in their layouts, the server fits each to the pod as it starts.
    shapes = {(size.threads, size.instances) for own in sizes for size in own}
    (threads, instances), *others = shapes
    layout = [] if others else [f"--threads={threads}", f"--instances={instances}"]
    command = dict.fromkeys(word for own in specs for word in own.command)
    if any(own.has_choices for own in specs) or len({tuple(own.command) for own in specs}) > 1:
        command = dict.fromkeys(word for word in command if not word.startswith("--variant"))
    targets = ", ".join(name for own in specs for name in own.target_names)
    summaries = (
        f"{model.info.name} ({model.info.variant}) on {model.alternatives[0].backend.name} for "
        f"{targets}: {size.instances}x{size.threads} (instances x threads), "
        f"{size.worker_bytes >> 20} MiB each, {size.method}."
        for model, size in zip(spec.models, largest, strict=True)
    )
    return render(
        "serving.yaml",
        summary=" ".join(summaries),
        name=deployment.name
        or _default_name(" ".join(own.given_name or own.info.name for own in spec.models)),
        namespace=deployment.namespace,
        image=deployment.image,
        args=[*command, *layout, f"--max-body={_MAX_BODY}"],
        cpus=deployment.cpus or cpus,
        memory_mib=64 * math.ceil(memory / (64 << 20)),
        terms=[term for own in specs for term in _node_terms(own)],
        replicas=deployment.replicas,
        max_replicas=deployment.max_replicas,
    )


def _check_count(value: int | None, option: str, least: int) -> None:
    if value is not None and not (isinstance(value, int) and least <= value <= 100_000):
        raise InputError(f"{option} cannot be {value!r}.", f"Give a whole number from {least} up.")


def _check_name(name: str | None, option: str) -> None:
    if name is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise InputError(
            f"{option} {name[:100]!r} is not a name that Kubernetes takes.",
            "Use up to 63 lower-case letters, digits and -, starting with a letter.",
        )


def _default_name(model: str) -> str:
    name = slug(model)[:57].strip("-")
    return name if name[:1].isalpha() else f"model-{name}".strip("-")


def _node_terms(spec: ImageSpec) -> list[dict[str, str]]:
    """Return sets of labels. A node that has one whole set can run the image correctly."""
    required = {ARCH_LABEL: spec.arch}
    if spec.targets[0].arch != "x86_64":
        return [required]
    labels = {
        flag: f"{FEATURES}cpu-cpuid.{flag.replace('_', '').upper()}"
        for flag in flags_for(Use.NODE_LABEL)
    }

    def ways_to_run(choice: Choice) -> list[frozenset[str]]:
        always = frozenset(labels[flag] for flag in choice.needs_all if flag in labels)
        return [always | {labels[flag]} for flag in choice.needs_any if flag in labels] or [always]

    terms = [frozenset[str]()]
    for model in spec.models:
        ways = [way for own in spec.choices_of(model).choices for way in ways_to_run(own)]
        joined = dict.fromkeys(term | way for term, way in product(terms, ways))
        terms = [term for term in joined if not any(other < term for other in joined)]
    return [required | dict.fromkeys(sorted(term), "true") for term in terms]
