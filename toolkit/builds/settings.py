"""The environment variables that a build runs with on a Machine."""

import os

from toolkit.builds.catalog import Build
from toolkit.files import finding, record_pass
from toolkit.hardware import Machine


def cpu_kind(machine: Machine) -> list[str]:
    """Return the facts about a CPU that decide which kernels a runtime picks."""
    return [machine.arch, machine.name, *machine.features]


def switch_value(build: Build, machine: Machine) -> str | None:
    """Return the value that the user set, or else the fastest on this kind of CPU, if known."""
    if build.switch is None:
        return None
    value: str | None = os.environ.get(build.switch.variable) or finding(_key(build, machine))
    return value


def record_switch(build: Build, machine: Machine, value: str) -> None:
    record_pass(_key(build, machine), value)


def variables(build: Build, machine: Machine) -> dict[str, str]:
    if build.switch is None:
        return dict(build.env)
    value = switch_value(build, machine) or build.switch.values[0]
    return {**build.env, build.switch.variable: value}


def _key(build: Build, machine: Machine) -> list[object]:
    return ["switch", build.name, build.packages, cpu_kind(machine)]
