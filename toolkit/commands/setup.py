"""`toolkit setup`: choose the builds for a CPU, install them and test them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from toolkit.backends import BACKENDS, Backend
from toolkit.builds import environments
from toolkit.builds.catalog import Build
from toolkit.builds.environments import Environment, Interpreter
from toolkit.builds.settings import variables
from toolkit.errors import InputError, ToolkitError
from toolkit.execution.ready import can_prove, prove
from toolkit.files import using_home
from toolkit.hardware import Machine, detect

Status = Literal["out", "planned", "present", "installed", "failed"]


@dataclass(frozen=True)
class BuildChoice:
    """What `setup` decided about one build, and what came of it."""

    name: str
    packages: tuple[str, ...]
    env: Mapping[str, str]
    selected: bool
    reason: str
    status: Status
    python: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    # The backends that ran a small model correctly.
    proven: tuple[str, ...] = ()
    # For a build with oneDNN or ZenDNN: whether that model used its operators, and how many.
    active: bool | None = None
    evidence: str | None = None
    error: str | None = None
    pythons: str = ""


@dataclass(frozen=True)
class SetupResult:
    machine: Machine
    builds: tuple[BuildChoice, ...]

    def to_json(self) -> dict[str, Any]:
        return {"machine": self.machine.to_json(), "builds": [asdict(b) for b in self.builds]}


@using_home()
def setup(
    backends: str | Sequence[str] = (),
    *,
    target: str | os.PathLike[str] | None = None,
    python: str | Path | None = None,
    wheels: str | Path | None = None,
    dry_run: bool = False,
) -> SetupResult:
    """Install the builds that suit this CPU or `target`. One that fails does not stop the rest."""
    names = backends.split(",") if isinstance(backends, str) else backends
    asked = [BACKENDS[name] for name in names]
    here = detect()
    machine = here if target is None else detect(target)
    chosen_python = None if python is None else environments.interpreter(python)
    folder = None if wheels is None else Path(wheels).absolute()
    if folder and not folder.is_dir():
        raise InputError(f"{wheels} is not a folder.", "Give --wheels a folder of .whl files.")

    choices, known = [], list(BACKENDS.values())
    for build in dict.fromkeys(backend.build for backend in known):
        wanted = [b for b in asked or known if b.build is build]
        choice = _choose(build, bool(wanted), bool(asked), machine, chosen_python)
        if choice.selected and (machine.arch != here.arch or build.unsuited(here)):
            note = "It is not installed, as this machine cannot run the target's wheels."
            choice = replace(choice, reason=f"{choice.reason} {note}")
        elif choice.selected:
            if present := environments.find(build, chosen_python):
                choice = _with_environment(choice, present, "present")
            if not dry_run:
                choice = _install_and_test(choice, wanted, bool(asked), chosen_python, folder)
        choices.append(choice)
    return SetupResult(machine, tuple(choices))


def _choose(
    build: Build, wanted: bool, by_name: bool, machine: Machine, python: Interpreter | None
) -> BuildChoice:
    refusal = (
        build.unsuited(machine)
        or environments.wrong_python(build, python or environments.interpreter())
        or (None if wanted else "--backend leaves it out.")
        or (None if by_name else build.pointless(machine))
        or (
            "It is installed when a model needs it." if build.is_on_demand and not by_name else None
        )
    )
    return BuildChoice(
        name=build.name,
        packages=build.requirements(machine.arch),
        env=variables(build, machine),
        pythons=build.pythons,
        selected=refusal is None,
        reason=refusal or build.pointless(machine) or build.purpose(machine),
        status="out" if refusal else "planned",
    )


def _with_environment(choice: BuildChoice, environment: Environment, status: Status) -> BuildChoice:
    python, versions = str(environment.python), dict(environment.versions)
    return replace(choice, status=status, python=python, versions=versions)


def _install_and_test(
    choice: BuildChoice,
    backends: Sequence[Backend],
    by_name: bool,
    python: Interpreter | None,
    wheels: Path | None,
) -> BuildChoice:
    try:
        environment = environments.install(backends[0].build, python, wheels)
        if choice.status == "planned":
            choice = _with_environment(choice, environment, "installed")
        for backend in filter(can_prove, backends):
            if (reason := backend.missing_tool()) and not by_name:
                choice = replace(choice, reason=f"{choice.reason} {reason}")
                continue
            if found := prove(backend, environment):
                env = variables(environment.build, detect())
                choice = replace(choice, active=found.active, evidence=found.evidence, env=env)
            choice = replace(choice, proven=(*choice.proven, backend.name))
        if python:
            environments.prefer(environment, python)
    except ToolkitError as error:
        return replace(choice, status="failed", error=str(error))
    return choice
