"""Install this checkout into a virtual environment, for the Makefile.

python scripts/make_venv.py FOLDER [EXTRA ...]

With the extra `floors`, each dependency and each package of the other extras is installed at the
lowest version that pyproject.toml allows.
"""

import re
import subprocess
import sys
import tomllib
import venv
from importlib.util import find_spec
from pathlib import Path


def pip_for(folder: Path) -> list[str]:
    """Make the environment if need be, and return the pip command that installs into it.

    Debian and Ubuntu ship a Python that cannot put pip in an environment. Theirs is used then.
    """
    python = str(folder / "bin" / "python")
    has_own = any(folder.glob("lib/python*/site-packages/pip"))
    can_add = find_spec("ensurepip") is not None
    if not (has_own or can_add or find_spec("pip")):
        sys.exit("This Python has no pip. On Debian or Ubuntu: apt install python3-venv")
    if not has_own:
        venv.create(folder, symlinks=True, with_pip=can_add)
    return (
        [python, "-m", "pip"]
        if has_own or can_add
        else [sys.executable, "-m", "pip", "--python", python]
    )


def floor_of(requirement: str) -> str:
    """Turn `name>=1.2,<2; marker` into `name==1.2; marker`."""
    versions, semicolon, marker = requirement.partition(";")
    found = re.match(r"([\w.-]+).*?[>=]=\s*([\w.]+)", versions)
    if not found:
        sys.exit(f"{requirement!r} in pyproject.toml has no lowest version. Give it one with >=.")
    return f"{found[1]}=={found[2]}{semicolon}{marker}"


def floors(extras: set[str]) -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    optional = (own for extra in sorted(extras) for own in project["optional-dependencies"][extra])
    return [floor_of(own) for own in (*project["dependencies"], *optional)]


def main(folder: str, *extras: str) -> int:
    print(f"Installing toolkit into {folder} ...", flush=True)
    command = [*pip_for(Path(folder)), "install", "--disable-pip-version-check", "--editable"]
    if extras:
        # Compiling would take half of the time, and the tests import few of these modules.
        command += [f".[{','.join(extras)}]", "--no-compile"]
    else:
        command += ["."]
    if "floors" in extras:
        command += floors(set(extras) - {"floors"})
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as pip:
        lines = []
        for line in pip.stdout or ():
            lines.append(line)
            if line.startswith(("Collecting", "Installing")):
                print(" ", " ".join(line.split()[:2]).replace("collected", "packages"), flush=True)
    if pip.returncode:
        sys.stderr.writelines(lines[-20:])
    return pip.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
