"""Installing a build's packages with pip, under the user's own pip configuration."""

import re
import sys
from pathlib import Path

from toolkit import progress
from toolkit.builds.catalog import Build
from toolkit.builds.commands import Finished, run_command
from toolkit.errors import SystemFault, disk_full
from toolkit.files import remove

_NETWORK_TROUBLE = re.compile(r"Retrying \(|ConnectionError|ProxyError|SSLError|timed out")
_NOT_FOUND = re.compile(r"No matching distribution found for (\S+)")
_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


def install(build: Build, folder: Path, wheels: Path | None, advance: progress.Advance) -> None:
    """Fill the empty virtual environment at `folder`."""
    # pip reads the configuration of the environment that it installs into, not of ours.
    if (own_settings := Path(sys.prefix, "pip.conf")).is_file():
        (folder / "pip.conf").symlink_to(own_settings)
    command = ["--python", str(folder / "bin" / "python"), "install", "--no-user", "--no-compile"]
    command += ["--no-index", f"--find-links={wheels}"] if wheels else []
    _fetch(build, folder, [*command, *build.requirements()], [], advance)


def install_apart(build: Build, folder: Path, requirement: str, advance: progress.Advance) -> None:
    """Put one pure Python package in `folder`, without what it depends on."""
    command = ["install", "--no-user", "--no-compile", "--no-deps", f"--target={folder}"]
    _fetch(build, folder, [*command, requirement], [], advance)


def download(
    build: Build, folder: Path, wanted: list[str], platform: list[str], advance: progress.Advance
) -> None:
    """Put wheels in `folder`, for the Python and platform that these pip options describe."""
    _fetch(build, folder, ["download", f"--dest={folder}", *wanted], platform, advance)


def _fetch(
    build: Build, folder: Path, command: list[str], platform: list[str], advance: progress.Advance
) -> None:
    scratch = folder / "scratch"
    scratch.mkdir()

    def show(line: str) -> None:
        if line.startswith(("Collecting", "Installing")):
            advance(0, " ".join(line.split()[:2]).replace("collected", "packages"))

    def pip(*arguments: str) -> Finished:
        always = ["--only-binary=:all:", "--no-input", "--disable-pip-version-check"]
        # Whatever PYTHONPATH holds would count as installed, and then be missing at run time.
        env = {"TMPDIR": str(scratch), "PYTHONPATH": "", "PYTHONUNBUFFERED": "1"}
        return run_command([sys.executable, "-m", "pip", *arguments, *platform, *always], env, show)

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


def _failure(build: Build, result: Finished, folder: Path) -> SystemFault:
    output = "\n".join(result.lines)
    if re.search(r"\[Errno (27|28|122)\]", output):
        return disk_full(folder.parent)
    start = f"The {build.name} build could not be fetched"
    if _NETWORK_TROUBLE.search(output):
        return SystemFault(
            f"{start}: pip cannot reach its package index.",
            "Check the network and pip's proxy and index settings, or install from a folder of "
            "wheels with `toolkit setup --wheels DIR`.",
        )
    if missing := _not_found(result):
        return SystemFault(
            f"{start}: pip's sources have no wheel of {missing} for this Python and platform.",
            "Add that wheel to them, or choose another Python (`setup --python`, `--base-image`).",
        )
    errors = [line for line in result.lines if line.startswith("ERROR")] or result.lines
    cause = _CREDENTIALS.sub("", "\n".join(errors[-3:]))
    return SystemFault(f"{start}. pip said:\n{cause}", "Fix that, and try again.")
