"""Downloading an image's wheels on the host, and locking them by hash."""

import compileall
import platform
import py_compile
import sys
import zipfile
from collections.abc import Iterator, Sequence
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from toolkit import progress
from toolkit.builds import pip
from toolkit.builds.catalog import WORKER_PACKAGES, Build
from toolkit.builds.compiling import compiled_wheel
from toolkit.builds.pins import pins_beside
from toolkit.deploy.bases import Base
from toolkit.deploy.contents import ROOT, ImageSpec
from toolkit.deploy.packages import Package
from toolkit.errors import InputError, SystemFault
from toolkit.files import file_digest, home, locked, remove, staged, value_digest
from toolkit.hardware import Machine, detect
from toolkit.tasks import task_type_of

LOCK_FILE = "requirements.txt"

# What the command line and the server need, so that they work inside an image too.
_COMMAND_PACKAGES = (
    *("click>=8.2", "rich>=13.9", "aiohttp>=3.11", "grpcio>=1.70", "protobuf>=5"),
    *("orjson>=3.10", "prometheus-client>=0.20", "python-calamine>=0.12", "bm25s>=0.3"),
    "pyyaml>=6",
)
# Python has this module from 3.14 on.
_ZSTD_PACKAGE = "backports.zstd>=1"
# It would add more than half to a serving image's packages, so it is left out unless asked for.
_PARQUET_PACKAGE = "pyarrow>=17"
_GPU_PREFIXES = ("nvidia-", "cuda-", "triton")


def wheels_for(spec: ImageSpec, base: Base) -> Path:
    """Return a folder with all the wheels that an image needs on a base."""
    arch, builds = spec.targets[0].arch, dict.fromkeys(own.build for own in spec.backends)
    tasks = {task_type_of(own.bundle.info) for own in spec.alternatives}
    # Sorted, so that neither the order of the models nor their names change the folder.
    more = sorted({package for task in tasks for package in task.packages})
    compiled = (compiled_for(build, base, spec.common_cpu) for build in builds)
    local = list(filter(None, compiled))
    return gather_wheels(spec.build, base, arch, spec.with_parquet, more, local, spec.packages)


def gather_wheels(
    build: Build,
    base: Base,
    arch: str,
    with_parquet: bool = False,
    more: Sequence[str] = (),
    compiled: Sequence[Path] = (),
    packages: Sequence[Package] = (),
) -> Path:
    """Return a folder with the wheels, their lock file and pip. It is downloaded only once."""
    if f"{base.python}.0" not in SpecifierSet(build.pythons):
        raise InputError(
            f"The {build.name} build needs Python {build.pythons}; the base has {base.python}.",
            "Choose another --base-image.",
        )
    wanted = [*build.runtime("linux", arch), *WORKER_PACKAGES, *_COMMAND_PACKAGES, "pip>=23.1"]
    wanted += [_ZSTD_PACKAGE] if base.python in SpecifierSet("<3.14") else []
    wanted += [_PARQUET_PACKAGE] if with_parquet else []
    markers = _markers(base.python, arch)
    packages = [own for own in packages if _applies(own.requirement, markers)]
    # pip must meet a compiled wheel before the requirement that it satisfies.
    wanted = list(dict.fromkeys([*map(str, compiled), *wanted, *more, *map(_for_pip, packages)]))
    checksums = [file_digest(own.file) if own.file else own.hashes for own in packages]
    key = [wanted, base.python, base.glibc, arch, *filter(None, checksums)]
    name = f"{build.name}-{value_digest(key)[:16]}"
    folder = home() / "wheels" / name
    with locked(f"wheels-{name}", "gathering the same wheels"):
        lock_file = folder / LOCK_FILE
        is_whole = lock_file.is_file() and lock_file.read_text() == _lock_text(folder)
        if is_whole and _keeps_pins(folder, wanted):
            return folder
        for leftover in folder.parent.glob(f".{name}.*"):
            remove(leftover)
        title = f"Gathering {build.name} wheels for Python {base.python} on {arch}"
        with progress.step(title) as advance, staged(folder) as staging:
            staging.mkdir()
            _download(build, staging, wanted, base, arch, advance)
            # pip evaluates environment markers for this machine, and not for the image.
            while missing := set(_missing_requirements(staging, markers)) - set(wanted):
                wanted += sorted(missing)
                _download(build, staging, wanted, base, arch, advance)
            _check_hashes(staging, packages)
            next(staging.glob("pip-*.whl")).rename(staging / "pip.whl")
            _refuse_gpu_packages(staging)
            (staging / LOCK_FILE).write_text(_lock_text(staging))
    return folder


def _keeps_pins(folder: Path, wanted: Sequence[str]) -> bool:
    wheels = wheels_in(folder)
    pins = ((wheels[name], pin) for name, pin in pins_beside(wanted).items() if name in wheels)
    return all(parse_wheel_filename(wheel.name)[1] == Version(pin) for wheel, pin in pins)


def installed_from(wheels: Path, base: Base, arch: str) -> Path:
    """Return a folder in which these wheels are installed, without running the base's Python."""
    name = f"{wheels.name}-installed-{file_digest(wheels / LOCK_FILE)[:8]}"
    folder = wheels.with_name(name)
    with locked(f"wheels-{name}", "installing the same wheels"):
        if folder.is_dir():
            return folder
        with progress.step(f"Installing the wheels for {arch}"), staged(folder) as staging:
            staging.mkdir()
            pip.unpack(list(wheels_in(wheels).values()), staging, _pip_options(base, arch))
            # The scripts name this machine's Python.
            for unused in (staging / "bin", *staging.glob("numpy/*/tests")):
                remove(unused)
            for record in staging.glob("*.dist-info/direct_url.json"):
                remove(record)
            # Bytecode suits any architecture, but only one version of Python.
            if base.python == "{}.{}".format(*sys.version_info):
                compileall.compile_dir(
                    staging,
                    ddir=f"{ROOT}/venv/lib/python{base.python}/site-packages",
                    quiet=2,
                    invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
                )
    return folder


def _pip_options(base: Base, arch: str) -> list[str]:
    # pip adds the tags that are older than manylinux2014 by itself.
    tags = [*(f"manylinux_2_{n}" for n in range(base.glibc, 4, -1)), "manylinux2014", "linux"]
    platforms = (f"--platform={tag}_{arch}" for tag in tags)
    return [f"--python-version={base.python}", "--implementation=cp", *platforms]


def _download(
    build: Build, folder: Path, wanted: list[str], base: Base, arch: str, advance: progress.Advance
) -> None:
    try:
        pip.download(build, folder, wanted, _pip_options(base, arch), advance)
    except pip.MissingWheel as error:
        raise SystemFault(
            f"pip's sources have no wheel of {error.requirement} for {arch} with the base image's "
            f"Python {base.python} and glibc 2.{base.glibc}.",
            "Check its name and version, choose another with --package NAME==VERSION, or choose a "
            "newer --base-image.",
        ) from error


def _for_pip(package: Package) -> str:
    """Spell a requirement without its marker, which pip would evaluate for this machine."""
    requirement = Requirement(str(package.requirement))
    requirement.marker = None
    return str(package.file or requirement)


def _check_hashes(folder: Path, packages: Sequence[Package]) -> None:
    wheels = wheels_in(folder)
    for own in packages:
        if own.hashes and file_digest(wheels[own.name]) not in own.hashes:
            raise InputError(
                f"{wheels[own.name].name} has none of the hashes that are given for {own}.",
                "Check pip's sources. The hashes must include the wheel for the image's platform.",
            )


def compiled_for(build: Build, base: Base, target: Machine) -> Path | None:
    """Return the wheel of the package that a build compiles, if it has one, for an image."""
    if build.compiled is None:
        return None
    library, version = platform.libc_ver()
    if library != "glibc" or target.arch != detect().arch:
        raise InputError(
            f"{build.name} is compiled on this machine, which cannot do that for Linux on "
            f"{target.arch}.",
            "Build the image on such a machine, or use another --backend.",
        )
    if Version(version) > Version(f"2.{base.glibc}"):
        raise InputError(
            f"{build.name} is compiled here for glibc {version}, and the base has 2.{base.glibc}.",
            "Choose a newer --base-image, or build the image on an older system.",
        )
    return compiled_wheel(build, target)


def wheels_in(folder: Path) -> dict[str, Path]:
    return {parse_wheel_filename(path.name)[0]: path for path in sorted(folder.glob("*-*.whl"))}


def metadata_of(path: Path) -> Message:
    with zipfile.ZipFile(path) as wheel:
        inner = next(n for n in wheel.namelist() if n.split("/")[1:] == ["METADATA"])
        return HeaderParser().parsestr(wheel.read(inner).decode(errors="replace"))


def _markers(python: str, arch: str) -> dict[str, str]:
    return {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": arch,
        "platform_system": "Linux",
        "sys_platform": "linux",
        "extra": "",
    }


def _applies(requirement: Requirement, markers: dict[str, str]) -> bool:
    return requirement.marker is None or requirement.marker.evaluate(markers)


def _missing_requirements(folder: Path, markers: dict[str, str]) -> Iterator[str]:
    wheels = wheels_in(folder)
    for path in wheels.values():
        for need in map(Requirement, metadata_of(path).get_all("Requires-Dist", [])):
            if _applies(need, markers) and canonicalize_name(need.name) not in wheels:
                yield f"{need.name}{need.specifier}"


def _refuse_gpu_packages(folder: Path) -> None:
    if found := [name for name in wheels_in(folder) if name.startswith(_GPU_PREFIXES)]:
        raise SystemFault(
            f"pip's sources gave a build that needs the GPU package {found[0]}.",
            "Remove the source of that build from pip's configuration. With --package, name a "
            "CPU build, such as xgboost-cpu.",
        )


def _lock_text(folder: Path) -> str:
    lines = [
        f"{name}=={parse_wheel_filename(path.name)[1]} --hash=sha256:{file_digest(path)}\n"
        for name, path in wheels_in(folder).items()
    ]
    installer = folder / "pip.whl"
    return "".join(lines) + f"# pip.whl: {installer.exists() and file_digest(installer)}\n"
