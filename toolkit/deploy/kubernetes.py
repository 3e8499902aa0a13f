"""What Kubernetes manifests are made of: names, and the nodes that a Bundle can run on."""

import re

from toolkit.deploy.dockerfile import ImageSpec
from toolkit.errors import InputError
from toolkit.execution.cluster import ARCH_LABEL, FEATURES
from toolkit.hardware.features import Use, flags_for

_LABELLED = flags_for(Use.NODE_LABEL)


def checked_name(name: str, option: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise InputError(
            f"{option} {name[:100]!r} is not a name that Kubernetes takes.",
            "Use up to 63 lower-case letters, digits and -, starting with a letter.",
        )
    return name


def node_terms(spec: ImageSpec) -> list[dict[str, str]]:
    """Sets of labels. A node that has all of any one can run the image, and gives right answers."""
    labels = {ARCH_LABEL: spec.platform.partition("/")[2]}
    if spec.target.arch != "x86_64":
        return [labels]
    labels |= {_label(flag): "true" for flag in spec.backend.build.x86_needs if flag in _LABELLED}
    target = spec.bundle and spec.bundle.info.target
    choices = [flag for flag in (target.any_features if target else ()) if flag in _LABELLED]
    return [labels | {_label(flag): "true"} for flag in choices] or [labels]


def _label(flag: str) -> str:
    return f"{FEATURES}cpu-cpuid.{flag.replace('_', '').upper()}"
