"""Rendering the Kubernetes Deployment, Service and autoscaler that serve an image's model."""

import math
import re
from dataclasses import dataclass

from toolkit.deploy.dockerfile import ImageSpec
from toolkit.deploy.references import slug
from toolkit.errors import InputError
from toolkit.execution.cluster import ARCH_LABEL, FEATURES
from toolkit.hardware.features import Use, flags_for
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


def render_manifests(deployment: Deployment, spec: ImageSpec, size: PodSize) -> str:
    assert spec.bundle
    info = spec.bundle.info
    layout = [f"--threads={size.threads}", f"--instances={size.instances}"]
    memory = _HEADROOM * size.worker_bytes * size.instances + _SERVER_BYTES
    return render(
        "serving.yaml",
        summary=f"{info.name} ({info.variant}) on {spec.backend.name} for {spec.target.name}: "
        f"{size.instances}x{size.threads} (instances x threads), "
        f"{size.worker_bytes >> 20} MiB each, {size.method}.",
        name=deployment.name or _default_name(info.name),
        namespace=deployment.namespace,
        image=deployment.image,
        args=[*spec.command, *layout, f"--max-body={_MAX_BODY}"],
        cpus=deployment.cpus or size.threads * size.instances,
        memory_mib=64 * math.ceil(memory / (64 << 20)),
        terms=_node_terms(spec),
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
    if spec.target.arch != "x86_64":
        return [required]
    labels = {
        flag: f"{FEATURES}cpu-cpuid.{flag.replace('_', '').upper()}"
        for flag in flags_for(Use.NODE_LABEL)
    }
    required |= {labels[flag]: "true" for flag in spec.backend.build.x86_needs if flag in labels}
    target = spec.bundle and spec.bundle.info.target
    choices = [labels[flag] for flag in (target.any_features if target else ()) if flag in labels]
    return [required | {label: "true"} for label in choices] or [required]
