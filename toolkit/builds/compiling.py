"""Compiling a package that has no wheels, for one kind of CPU."""

import os
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

from toolkit import progress
from toolkit.builds import pip
from toolkit.builds.catalog import Build, Compiled
from toolkit.errors import SystemFault
from toolkit.files import home, locked, remove, staged, value_digest
from toolkit.hardware import Machine, default_threads, detect

# Each compiler process may take this much memory.
_BYTES_PER_JOB = 1 << 30


def compiled_wheel(build: Build, cpu: Machine) -> Path:
    """Return the wheel of a build's compiled package for a CPU. It is compiled only once."""
    package = _package_of(build)
    options = package.cmake_options(cpu)
    name = f"{build.name}-compiled-{value_digest([package.requirement, cpu.arch, options])[:16]}"
    folder = home() / "wheels" / name
    with locked(f"wheels-{name}", f"compiling {build.name}"):
        if not folder.is_dir():
            if not shutil.which(compiler := os.environ.get("CXX", "c++")):
                raise SystemFault(
                    f"{build.name} is compiled for the CPU, and the compiler {compiler} was not "
                    "found.",
                    "Install g++ or clang++, name one in CXX, or use another --backend.",
                )
            archive = _archive(build)
            title = f"Compiling {build.name} for {cpu.name}, which takes a few minutes"
            with progress.step(title) as advance, staged(folder) as staging:
                source = _unpacked(archive, staging / "source")
                pip.compile_wheel(build, staging, source, _variables(package, cpu, source), advance)
                remove(staging / "source")
    return next(folder.glob("*.whl"))


def source_tools(build: Build) -> Path:
    """Return a folder with the scripts that only the package's source has, such as a converter."""
    package = _package_of(build)
    archive = _archive(build)
    folder = archive.parent.with_name(f"{archive.parent.name}-tools")
    with locked(f"wheels-{folder.name}", f"unpacking {build.name}"):
        if not folder.is_dir():
            with staged(folder) as staging:
                source = _unpacked(archive, staging / "source")
                for name in package.tools:
                    (source / name).rename(staging / Path(name).name)
                remove(staging / "source")
    return folder


def _package_of(build: Build) -> Compiled:
    assert build.compiled
    return build.compiled


def _archive(build: Build) -> Path:
    requirement = _package_of(build).requirement
    folder = home() / "wheels" / f"{build.name}-source-{value_digest(requirement)[:16]}"
    with locked(f"wheels-{folder.name}", f"fetching {build.name}"):
        if not folder.is_dir():
            title = f"Fetching the source of {build.name}"
            with progress.step(title) as advance, staged(folder) as staging:
                staging.mkdir()
                pip.download_source(build, staging, requirement, advance)
    return next(folder.glob("*.tar.gz"))


def _unpacked(archive: Path, folder: Path) -> Path:
    """Unpack a source distribution, and return the one folder that it holds."""
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    return next(folder.iterdir())


def _variables(package: Compiled, cpu: Machine, source: Path) -> dict[str, str]:
    options = dict(package.cmake_options(cpu))
    for project, code in package.cmake_includes.items():
        (file := source / f"{project}-include.cmake").write_text(code)
        options[f"CMAKE_PROJECT_{project}_INCLUDE"] = str(file)
    here = detect()
    fitting = (here.usable_memory_bytes or sys.maxsize) // _BYTES_PER_JOB
    return {
        "CMAKE_ARGS": shlex.join(f"-D{name}={value}" for name, value in options.items()),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(max(min(default_threads(here), fitting), 1)),
    }
