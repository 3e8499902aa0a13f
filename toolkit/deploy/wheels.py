"""Downloading an image's wheels on the host, and locking them by hash."""

import platform
import zipfile
from collections.abc import Iterator, Sequence
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from toolkit import progress
from toolkit.builds import pip
from toolkit.builds.catalog import WORKER_PACKAGES, Build
from toolkit.builds.compiling import compiled_wheel
from toolkit.deploy.bases import Base
from toolkit.errors import InputError, SystemFault
from toolkit.files import file_digest, home, locked, remove, staged, value_digest
from toolkit.hardware import Machine, detect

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


def gather_wheels(
    build: Build,
    base: Base,
    arch: str,
    with_parquet: bool = False,
    more: Sequence[str] = (),
    compiled: Path | None = None,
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
    wanted += [*more, str(compiled)] if compiled else more
    name = f"{build.name}-{value_digest([wanted, base.python, base.glibc, arch])[:16]}"
    folder = home() / "wheels" / name
    with locked(f"wheels-{name}", "gathering the same wheels"):
        lock_file = folder / LOCK_FILE
        if lock_file.is_file() and lock_file.read_text() == _lock_text(folder):
            return folder
        for leftover in folder.parent.glob(f".{name}.*"):
            remove(leftover)
        title = f"Gathering {build.name} wheels for Python {base.python} on {arch}"
        with progress.step(title) as advance, staged(folder) as staging:
            staging.mkdir()
            options = [f"--python-version={base.python}", "--implementation=cp"]
            # pip adds the tags that are older than manylinux2014 by itself.
            tags = [f"manylinux_2_{n}" for n in range(base.glibc, 4, -1)] + ["manylinux2014"]
            tags += ["linux"] if compiled else []
            options += [f"--platform={tag}_{arch}" for tag in tags]
            pip.download(build, staging, wanted, options, advance)
            # pip evaluates environment markers for this machine, and not for the image.
            while missing := set(_missing_requirements(staging, base.python, arch)) - set(wanted):
                wanted += sorted(missing)
                pip.download(build, staging, wanted, options, advance)
            next(staging.glob("pip-*.whl")).rename(staging / "pip.whl")
            _refuse_gpu_packages(staging)
            (staging / LOCK_FILE).write_text(_lock_text(staging))
    return folder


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


def _wheels(folder: Path) -> dict[str, Path]:
    return {parse_wheel_filename(path.name)[0]: path for path in sorted(folder.glob("*-*.whl"))}


def _missing_requirements(folder: Path, python: str, arch: str) -> Iterator[str]:
    markers = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": arch,
        "platform_system": "Linux",
        "sys_platform": "linux",
        "extra": "",
    }
    wheels = _wheels(folder)
    for path in wheels.values():
        with zipfile.ZipFile(path) as wheel:
            inner = next(n for n in wheel.namelist() if n.split("/")[1:] == ["METADATA"])
            needs = BytesHeaderParser().parsebytes(wheel.read(inner)).get_all("Requires-Dist", [])
        for need in map(Requirement, needs):
            applies = need.marker is None or need.marker.evaluate(markers)
            if applies and canonicalize_name(need.name) not in wheels:
                yield f"{need.name}{need.specifier}"


def _refuse_gpu_packages(folder: Path) -> None:
    if found := [name for name in _wheels(folder) if name.startswith(_GPU_PREFIXES)]:
        raise SystemFault(
            f"pip's sources gave a build that needs the GPU package {found[0]}.",
            "Remove the source of that build from pip's configuration.",
        )


def _lock_text(folder: Path) -> str:
    lines = [
        f"{name}=={parse_wheel_filename(path.name)[1]} --hash=sha256:{file_digest(path)}\n"
        for name, path in _wheels(folder).items()
    ]
    installer = folder / "pip.whl"
    return "".join(lines) + f"# pip.whl: {installer.exists() and file_digest(installer)}\n"
