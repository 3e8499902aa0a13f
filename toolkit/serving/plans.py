"""From a MODEL to how it is served: its Bundle, its backend, and its layout on this Machine."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from toolkit.backends import Backend
from toolkit.bundle import Bundle
from toolkit.errors import InputError
from toolkit.execution.ready import ready_environment
from toolkit.hardware import Layout, detect, plan_layout
from toolkit.models.tuned import tuned_settings
from toolkit.serving.served import Plan

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


@dataclass(frozen=True)
class Sizing:
    """What the user set. The rest comes from a tuned Bundle, or else from the Machine."""

    threads: int | None = None
    instances: int | Literal["auto"] | None = None
    max_batch: int | None = None
    max_queue: int = 128
    timeout: float = 120.0

    def __post_init__(self) -> None:
        for name in ("threads", "instances", "max_batch", "max_queue"):
            value = getattr(self, name)
            is_unset = value is None or (name, value) == ("instances", "auto")
            if not is_unset and not (isinstance(value, int) and value >= 1):
                raise InputError(f"{name} cannot be {value!r}.", "Use a whole number from 1 up.")
        if not 0 < self.timeout < math.inf:
            raise InputError("The timeout must be above zero.", "It is in seconds.")
        plan_layout(detect(), self.threads, self.instances or "auto")


def plan_for(
    name: str,
    version: str,
    bundle: Bundle,
    backend: Backend,
    sizing: Sizing,
    aliases: Mapping[str, str],
) -> Plan:
    machine = detect()
    tuned = tuned_settings(bundle.info, machine)
    layout: Layout
    if tuned and not (sizing.threads or sizing.instances):
        layout = plan_layout(machine, tuned.threads, tuned.instances)
    else:
        layout = plan_layout(machine, sizing.threads, sizing.instances or "auto")
    # Under a quota, the cores are shared with other containers, which would all pin the same ones.
    if (machine.usable_cpus or 0) < len(machine.allowed_cpus or ()):
        layout = replace(layout, cpus=None)
    most = sizing.max_batch or (tuned.batch if tuned else None)
    limits = most, sizing.max_queue, sizing.timeout
    return Plan(
        name, version, bundle, backend, ready_environment(backend), layout, *limits, aliases
    )


def checked_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise InputError(
            f"{name[:200]!r} cannot be a served model's name.",
            "Use up to 128 letters, digits and _ . -",
        )
    return name


def names_for(parts: Sequence[tuple[str, str, str]]) -> list[str]:
    """From each one's model, variant and backend. Only what tells namesakes apart is added."""
    names = []
    for own in parts:
        namesakes = [other for other in parts if other[0] == own[0]]
        telling = [own[at] for at in (1, 2) if len({other[at] for other in namesakes}) > 1]
        names.append(
            re.sub(r"[^\w.-]+", "-", "-".join([own[0], *telling]), flags=re.ASCII).strip(".-")[:128]
            or "model"
        )
    return names
