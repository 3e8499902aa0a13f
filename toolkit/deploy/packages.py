"""The packages that an image gets beside its backends': those its models need, and the user's."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from toolkit import progress
from toolkit.backends import BACKENDS, Backend
from toolkit.builds.catalog import WORKER_PACKAGES, Build
from toolkit.builds.installed import packages_of
from toolkit.bundle import LIBRARY_NAMES, Bundle
from toolkit.bundle.info import PROCESSOR_FILE
from toolkit.data.text_files import excerpt, read_text
from toolkit.errors import InputError
from toolkit.execution.ready import run_job

MAX_REQUIREMENTS, MAX_NESTING = 2000, 8

# The same libraries without CUDA, or without the graphics libraries that a slim base lacks.
_SLIMMER = {
    "xgboost": "xgboost-cpu",
    "opencv-python": "opencv-python-headless",
    "opencv-contrib-python": "opencv-contrib-python-headless",
}
# Its wheels load the system's OpenMP library.
_NEEDS_LIBGOMP = "lightgbm"
# Earlier releases do not work with NumPy 2, which every estimator's build has.
_OLDEST_SKLEARN = Version("1.4.2")
_HASH = re.compile(r"\s+--hash[= ]\s*sha256:([0-9a-fA-F]{64})")
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[=\s]\s*)(\S.*)")


@dataclass(frozen=True)
class Package:
    requirement: Requirement
    # The model that needs it. It is None for one that the user added.
    model: str | None = None
    # The wheel, if it is a local file, and the SHA-256 checksums that it may have, if any.
    file: Path | None = None
    hashes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    def __str__(self) -> str:
        """Its name and versions. An address is left out, as it may hold a password."""
        return f"{self.requirement.name}{self.requirement.specifier}"


def given_packages(named: str | Sequence[str], file: str | Path | None) -> list[Package]:
    """Read the values of --package and --requirements."""
    texts = [named] if isinstance(named, str) else named
    packages = [_parsed(str(text).strip(), Path(), "--package") for text in texts]
    for package in _in_file(Path(file).expanduser(), 0) if file is not None else ():
        packages.append(package)
        if len(packages) > MAX_REQUIREMENTS:
            raise InputError(
                f"{file} names more than {MAX_REQUIREMENTS:,} packages.", "List only those needed."
            )
    return packages


def _in_file(path: Path, depth: int) -> Iterator[Package]:
    if depth > MAX_NESTING:
        raise InputError(
            f"{path} is included through more than {MAX_NESTING} files.",
            "Check for a file that includes itself.",
        )
    text = ""
    for number, line in enumerate([*read_text(path).split("\n"), ""], 1):
        text += re.sub(r"(^|\s)#.*", "", line).rstrip()
        if text.endswith("\\"):
            text = f"{text[:-1]} "
            continue
        if included := _INCLUDE.fullmatch(text := text.strip()):
            yield from _in_file(path.parent / included[1], depth + 1)
        elif text:
            yield _parsed(text, path.parent, f"{path}, line {number}")
        text = ""


def _parsed(text: str, folder: Path, place: str) -> Package:
    if text.startswith("-"):
        raise InputError(
            f"{place}: pip's option {excerpt(re.split('[ =]', text)[0])} is not taken here.",
            "Name only packages and wheels. Put indexes in pip's configuration, or PIP_INDEX_URL.",
        )
    hashes, text = tuple(own.lower() for own in _HASH.findall(text)), _HASH.sub("", text)
    try:
        if text.endswith(".whl") and "://" not in text:
            if not (file := (folder / Path(text).expanduser()).absolute()).is_file():
                raise InputError(f"{place}: there is no file {file}.", "Check the path.")
            name, version, *_ = parse_wheel_filename(file.name)
            return Package(Requirement(f"{name}=={version}"), None, file, hashes)
        requirement = Requirement(text)
    except (InvalidRequirement, InvalidWheelFilename):
        requirement = None
    if requirement is None or not (requirement.url or ".whl").partition("#")[0].endswith(".whl"):
        raise InputError(
            f"{place}: {excerpt(re.sub('(?<=://)[^/]*@', '', text))} is not a package or a wheel.",
            "Write NAME, NAME==VERSION or FILE.whl. `pip wheel` makes a wheel of source code.",
        )
    return Package(requirement, hashes=hashes)


def needed_by(model: str, bundle: Bundle, backend: Backend) -> list[Package]:
    """Return the packages that a Bundle needs, at the versions that it was made with."""
    info = bundle.info
    versions = _imported_by(bundle.path / PROCESSOR_FILE) if info.processor else {}
    if info.format in LIBRARY_NAMES:
        versions |= _libraries_of(bundle, backend)
    return [
        Package(Requirement(f"{_SLIMMER.get(name, name)}=={version}"), model)
        for name, version in sorted(versions.items())
    ]


def _libraries_of(bundle: Bundle, backend: Backend) -> dict[str, str]:
    from toolkit.convert.sklearn.jobs import find_libraries

    info = bundle.info
    # Bundles of earlier releases do not record them.
    versions = dict(info.libraries) or run_job(
        f"Finding the libraries of {info.name}", BACKENDS[info.format], find_libraries, bundle
    )
    if not info.is_pickled:
        # The user has not said that they trust this Bundle, so it may not bring other code.
        own = set(map(_name_of, backend.build.packages))
        versions = {name: v for name, v in versions.items() if _SLIMMER.get(name, name) in own}
    saved = Version(versions.get("scikit-learn", str(_OLDEST_SKLEARN)))
    if saved < _OLDEST_SKLEARN or saved.is_devrelease:
        del versions["scikit-learn"]
        progress.warn(
            f"{info.name} was saved by scikit-learn {saved}, which an image cannot have, so it "
            "gets a current release."
        )
    return versions


def _imported_by(file: Path) -> dict[str, str]:
    """Return the installed packages that a processor imports, beyond those of every image."""
    modules = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.add(node.module)
    modules = {name.partition(".")[0] for name in modules} - {"toolkit", *sys.stdlib_module_names}
    always = set(map(_name_of, WORKER_PACKAGES))
    return {name: own for name, own in packages_of(modules).items() if name not in always}


def settled(packages: Sequence[Package]) -> tuple[Package, ...]:
    """Keep one version of each package that models need. The user's choice overrules theirs."""
    given = [own for own in packages if own.model is None]
    needed: dict[str, Package] = {}
    for own in packages:
        if own.model is None or _is_overruled(own.requirement, given):
            continue
        if (other := needed.setdefault(own.name, own)).requirement != own.requirement:
            raise InputError(
                f"{other.model} needs {other}, but {own.model} needs {own}.",
                f"Choose one for both, as with --package {own}, or build an image for each.",
            )
    return (*(needed[name] for name in sorted(needed)), *given)


def combined_build(builds: Sequence[Build], arch: str, packages: Sequence[Package]) -> Build:
    """Return one build with the pins of all of these, except those that `packages` overrule."""
    pins = dict.fromkeys(pin for build in builds for pin in build.pins(arch))
    kept = [pin for pin in pins if not _is_overruled(Requirement(pin), packages)]
    return replace(
        builds[0],
        name="+".join(dict.fromkeys(build.name for build in builds)),
        # A build cannot be empty, so if every pin is overruled, it keeps their bare names.
        packages=tuple(kept or map(_name_of, pins)),
        on_arm=None,
        pythons=",".join(dict.fromkeys(build.pythons for build in builds)),
        cpu_wheel=next(filter(None, (build.cpu_wheel for build in builds)), None),
        needs_libgomp=any(build.needs_libgomp for build in builds)
        or any(own.name == _NEEDS_LIBGOMP for own in packages),
    )


def _is_overruled(pin: Requirement, packages: Sequence[Package]) -> bool:
    """Say whether one of `packages` asks for another version or another file than the pin."""
    versions = [own.version for own in pin.specifier if own.operator == "=="]
    return any(
        own.file or own.requirement.url or not own.requirement.specifier.contains(version, True)
        for own in packages
        for version in versions
        if own.name == canonicalize_name(pin.name)
    )


def _name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)
