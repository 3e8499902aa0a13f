"""Installing a build's packages with pip, under the user's own pip configuration."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from toolkit import progress
from toolkit.builds.catalog import Build
from toolkit.builds.commands import Finished, run_command
from toolkit.errors import SystemFault, disk_full
from toolkit.files import remove

_NETWORK_TROUBLE = re.compile(r"Retrying \(|ConnectionError|ProxyError|SSLError|timed out")
_NOT_FOUND = re.compile(r"No matching distribution found for (\S+)")
_COMPILED_FILES = re.compile(r"\s*\[(\d+)/(\d+)\]")
_COMPILER_ERROR = re.compile(r": (fatal )?error: |CMake Error")
_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


class MissingWheel(SystemFault):
    """pip's sources have no wheel that meets a requirement."""

    requirement = ""


def install(
    build: Build, folder: Path, wheels: Path | None, advance: progress.Advance, *compiled: Path
) -> None:
    """Fill the empty virtual environment at `folder`. `compiled` are wheels that were made here."""
    # pip reads the configuration of the environment that it installs into, not of ours.
    if (own_settings := Path(sys.prefix, "pip.conf")).is_file():
        (folder / "pip.conf").symlink_to(own_settings)
    command = ["--python", str(folder / "bin" / "python"), "install", "--no-user", "--no-compile"]
    command += ["--no-index", f"--find-links={wheels}"] if wheels else []
    _fetch(build, folder, [*command, *map(str, compiled), *build.requirements()], [], advance)


def install_apart(build: Build, folder: Path, requirement: str, advance: progress.Advance) -> None:
    """Put one pure Python package in `folder`, without what it depends on."""
    command = ["install", "--no-user", "--no-compile", "--no-deps", f"--target={folder}"]
    _fetch(build, folder, [*command, requirement], [], advance)


def unpack(wheels: Sequence[Path], folder: Path, platform: list[str]) -> None:
    """Install these wheels and no others in `folder`, for the platform that the options name."""
    command = ["install", "--no-user", "--no-compile", "--no-deps", "--no-index", *platform]
    result = _pip(
        [*command, f"--target={folder}", *map(str, wheels)], folder.parent, lambda _: None
    )
    if not result.ok:
        cause = "\n".join(result.lines[-3:])
        raise SystemFault(f"The wheels could not be installed. pip said:\n{cause}", "Try again.")


def download(
    build: Build, folder: Path, wanted: list[str], platform: list[str], advance: progress.Advance
) -> None:
    """Put wheels in `folder`, for the Python and platform that these pip options describe."""
    _fetch(build, folder, ["download", f"--dest={folder}", *wanted], platform, advance)


def download_source(
    build: Build, folder: Path, requirement: str, advance: progress.Advance
) -> None:
    """Put one package's source distribution in `folder`."""
    command = ["download", "--no-deps", f"--dest={folder}", requirement]
    _fetch(build, folder, command, [f"--no-binary={Requirement(requirement).name}"], advance)


def compile_wheel(
    build: Build, folder: Path, source: Path, env: Mapping[str, str], advance: progress.Advance
) -> None:
    """Compile the source of one package, and put its wheel in `folder`."""

    def show(line: str) -> None:
        if done := _COMPILED_FILES.match(line):
            advance(0, f"file {done[1]} of {done[2]}")

    command = ["wheel", "--verbose", "--no-deps", "--no-cache-dir", f"--wheel-dir={folder}"]
    result = _pip([*command, str(source)], source.parent, show, env)
    if not result.ok:
        raise _failure(build, result, folder, "compiled")


def _pip(
    arguments: Sequence[str],
    scratch: Path,
    on_line: Callable[[str], None],
    more: Mapping[str, str] | None = None,
) -> Finished:
    # Whatever PYTHONPATH holds would count as installed, and then be missing at run time.
    env = {"TMPDIR": str(scratch), "PYTHONPATH": "", "PYTHONUNBUFFERED": "1", **(more or {})}
    always = ["--no-input", "--disable-pip-version-check"]
    return run_command([sys.executable, "-m", "pip", *arguments, *always], env, on_line)


def _fetch(
    build: Build, folder: Path, command: list[str], options: list[str], advance: progress.Advance
) -> None:
    scratch = folder / "scratch"
    scratch.mkdir()

    def show(line: str) -> None:
        if line.startswith(("Collecting", "Installing")):
            advance(0, " ".join(line.split()[:2]).replace("collected", "packages"))

    def pip(*arguments: str) -> Finished:
        return _pip([*arguments, "--only-binary=:all:", *options], scratch, show)

    result, wheel = pip(*command), build.cpu_wheel
    if wheel and "--no-index" not in command and _not_found(result) == f"{wheel.requirement}+cpu":
        advance(0, "Asking the index of CPU wheels")
        # Only this one wheel comes from there; its dependencies come from the user's sources.
        source = [f"--index-url={wheel.index}", f"--dest={scratch}", f"{wheel.requirement}+cpu"]
        result = pip("download", "--no-deps", *source)
        if result.ok:
            result = pip(*command, f"--find-links={scratch}")
    remove(scratch)
    if not result.ok:
        raise _failure(build, result, folder)


def _not_found(result: Finished) -> str | None:
    found = None if result.ok else _NOT_FOUND.search("\n".join(result.lines))
    return found[1] if found else None


def _failure(build: Build, result: Finished, folder: Path, verb: str = "fetched") -> SystemFault:
    output = "\n".join(result.lines)
    if re.search(r"\[Errno (27|28|122)\]", output):
        return disk_full(folder.parent)
    start = f"The {build.name} build could not be {verb}"
    if _NETWORK_TROUBLE.search(output):
        return SystemFault(
            f"{start}: pip cannot reach its package index.",
            "Check the network and pip's proxy and index settings, or install from a folder of "
            "wheels with `toolkit setup --wheels DIR`.",
        )
    if missing := _not_found(result):
        error = MissingWheel(
            f"{start}: pip's sources have no wheel of {missing} for this Python and platform.",
            "Add that wheel to them, or choose another Python (`setup --python`, `--base-image`).",
        )
        error.requirement = missing
        return error
    errors = [line for line in result.lines if _COMPILER_ERROR.search(line)]
    errors = (
        errors or [line for line in result.lines if line.startswith("ERROR")] or [*result.lines]
    )
    cause = _CREDENTIALS.sub("", "\n".join(errors[-3:]))
    return SystemFault(f"{start}. pip said:\n{cause}", "Fix that, and try again.")
