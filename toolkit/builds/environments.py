"""Where each build lives: the running Python if it has the packages, else a folder of its own."""

import json
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from toolkit import progress
from toolkit.builds import pip
from toolkit.builds.catalog import WORKER_PACKAGES, Build
from toolkit.builds.commands import run_command
from toolkit.builds.compiling import compiled_wheel
from toolkit.errors import InputError, SystemFault
from toolkit.files import home, locked, remove, staged, value_digest, write_atomically
from toolkit.hardware import detect

# Written last, once an environment is complete. It names the interpreter that made it.
READY_FILE = "ready"


@dataclass(frozen=True)
class Interpreter:
    path: Path
    version: str
    # Its `sys.path`. The ready file holds the repr, which therefore must not change.
    search: tuple[str, ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class Environment:
    build: Build
    python: Path
    versions: Mapping[str, str]
    # None for one that toolkit did not make: the one that it runs in, or one that the user named.
    folder: Path | None = None


def interpreter(path: str | Path | None = None) -> Interpreter:
    """Return the Python that environments are made from, by default the running one."""
    if path is None:
        return Interpreter(Path(sys.executable), ".".join(map(str, sys.version_info[:3])))
    found = shutil.which(path)
    script = (
        "import json, sys; print(json.dumps(sys.path)); "
        "print('Python', '.'.join(map(str, sys.version_info[:3])))"
    )
    try:
        lines = run_command([found, "-I", "-c", script]).lines if found else ()
    except OSError:
        lines = ()
    if not found or not lines or not lines[-1].startswith("Python 3"):
        raise InputError(
            f"{path} is not a working Python 3 interpreter.",
            "Give --python the path of one, such as /usr/bin/python3.",
        )
    # Its warnings are among the lines too.
    search: list[str] = next((json.loads(line) for line in lines if line.startswith('["')), [])
    return Interpreter(Path(found).absolute(), lines[-1].split()[1], tuple(search))


def wrong_python(build: Build, python: Interpreter) -> str | None:
    """Explain why the build cannot be installed for `python`, or return None if it can."""
    if build.linux_only and sys.platform != "linux":
        return "It has wheels for Linux only."
    if python.version in SpecifierSet(build.pythons):
        return None
    return f"It needs Python {build.pythons}, not {python.version}."


def in_image() -> bool:
    """Say whether this runs in an image, which holds its builds and no tools to make models."""
    return "TOOLKIT_IN_IMAGE" in os.environ


def running(build: Build) -> Environment | None:
    """Return the running Python, if it already holds this build."""
    versions = _versions_of(build, sys.path)
    return Environment(build, Path(sys.executable), versions) if versions else None


def find(build: Build, python: Interpreter | None = None) -> Environment | None:
    """Find an environment that is ready.

    One that the user named comes first, then the last one installed, and then the running Python.
    """
    if named := python or _preferred(build):
        versions = _versions_of(build, named.search)
        if versions and _versions(WORKER_PACKAGES, named.search) and named.path.exists():
            return Environment(build, named.path, versions)
        if python is None:
            progress.warn(
                f"{named.path} no longer has the {build.name} build, so another environment is "
                "used. Choose one with `toolkit setup --python`."
            )
    ready = [f / READY_FILE for f in _folders(build) if (f / READY_FILE).is_file()]
    for marker in sorted(ready, key=lambda path: path.stat().st_mtime, reverse=True):
        environment = _open(build, marker.parent)
        if environment and (python is None or marker.read_text() == str(python)):
            return environment
    return running(build) if python is None else None


def prefer(environment: Environment, python: Interpreter) -> None:
    """Make later commands use this environment, which was found or made for `python`."""
    file = _preference_file(environment.build)
    if environment.folder:
        # The file system's own clock is too coarse to order two choices made in quick succession.
        os.utime(environment.folder / READY_FILE, ns=(time.time_ns(),) * 2)
        remove(file)
    else:
        saved = {"path": str(python.path), "version": python.version, "search": python.search}
        write_atomically(file, json.dumps({"format": 1, **saved}))


def _preferred(build: Build) -> Interpreter | None:
    try:
        saved = json.loads(_preference_file(build).read_bytes())
        return Interpreter(Path(saved["path"]), saved["version"], tuple(saved["search"]))
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _preference_file(build: Build) -> Path:
    return home() / "envs" / f"{build.name}.json"


def install(
    build: Build, python: Interpreter | None = None, wheels: Path | None = None
) -> Environment:
    """Find the build's environment, or make it."""
    if environment := find(build, python):
        return environment
    if in_image():
        raise SystemFault(
            f"This image does not hold the {build.name} build.",
            "Use its own backend, or build another image with --backend.",
        )
    base = python or interpreter()
    if reason := wrong_python(build, base):
        raise SystemFault(
            f"The {build.name} build cannot be installed. {reason}",
            "Run `toolkit setup --python PATH` with another interpreter.",
        )
    with locked(f"build-{build.name}", f"installing {build.name}"):
        if environment := find(build, python):
            return environment
        for leftover in _folders(build):
            if not (leftover / READY_FILE).is_file() or not _open(build, leftover):
                remove(leftover)
        folder = new_folder(build)
        try:
            return _create(build, base, folder, wheels)
        except BaseException:
            remove(folder)
            raise


def add_on(build: Build, requirement: str) -> Path:
    """Return a folder with a package that a build needs for a few models only, for `sys.path`."""
    name = Requirement(requirement).name
    folder = home() / "envs" / f"{name}-{value_digest(requirement)[:8]}"
    with locked(f"build-{name}", f"installing {name}"):
        if not folder.is_dir():
            with progress.step(f"Installing {name}") as advance, staged(folder) as staging:
                staging.mkdir()
                pip.install_apart(build, staging, requirement, advance)
    return folder


def new_folder(build: Build) -> Path:
    """Return an unused path for an environment of this build."""
    # A new name each time: the pip of a killed run may still be writing to the last one.
    return home() / "envs" / f"{_prefix(build)}-{secrets.token_hex(3)}"


def _create(build: Build, python: Interpreter, folder: Path, wheels: Path | None) -> Environment:
    compiled = [compiled_wheel(build, detect())] if build.compiled and not wheels else []
    folder.mkdir(parents=True)
    with progress.step(f"Installing the {build.name} build") as advance:
        made = run_command([python.path, "-I", "-m", "venv", "--without-pip", folder])
        if not made.ok:
            raise SystemFault(
                f"{python.path} could not make a virtual environment: {' '.join(made.lines[-1:])}",
                "Fix that, or choose another interpreter with `toolkit setup --python`.",
            )
        pip.install(build, folder, wheels, advance, *compiled)
    environment = _open(build, folder)
    if environment is None:
        raise SystemFault(
            f"pip installed the {build.name} build somewhere other than {folder}.",
            "Remove `target`, `prefix` or `root` from pip's configuration.",
        )
    write_atomically(folder / READY_FILE, str(python))
    return environment


def _prefix(build: Build) -> str:
    # A home folder may be shared with another kind of CPU, which could not run what was compiled.
    flags = build.needed_flags(detect()) if build.compiled else ()
    return f"{build.name}-{value_digest((*build.requirements(), *flags))[:8]}"


def _folders(build: Build) -> list[Path]:
    return list((home() / "envs").glob(f"{_prefix(build)}-*"))


def _open(build: Build, folder: Path) -> Environment | None:
    python = folder / "bin" / "python"
    versions = _versions(
        (*build.pins(), *build.tools), map(str, folder.glob("lib/python*/site-packages"))
    )
    return Environment(build, python, versions, folder) if versions and python.exists() else None


def _versions_of(build: Build, search: Sequence[str]) -> dict[str, str] | None:
    """Return the versions of a build's packages in an environment that toolkit did not make."""
    if in_image():
        # A model or the user may have asked for other versions than the pinned ones.
        return _versions((Requirement(pin).name for pin in build.pins()), search)
    sets = build.accepts or [(*build.pins(), *build.tools)]
    return next(filter(None, (_versions(wanted, search) for wanted in sets)), None)


def _versions(requirements: Iterable[str], search: Iterable[str]) -> dict[str, str] | None:
    """Return the installed version of each requirement, or None if any is not met."""
    path, versions = list(search), {}
    for requirement in map(Requirement, requirements):
        found = next(iter(metadata.distributions(name=requirement.name, path=path)), None)
        if found is None or not requirement.specifier.contains(found.version, prereleases=True):
            return None
        versions[requirement.name] = found.version
    return versions
