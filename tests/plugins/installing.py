"""Installing a plug-in for a test, with no network and no build tool."""

import os
import re
import sys
import sysconfig
import tomllib
import venv
from contextlib import contextmanager
from pathlib import Path

import pytest

from toolkit import plugins
from toolkit.builds import environments

DOCS = Path(__file__).parents[2] / "docs"
_NAMED_CODE_BLOCK = re.compile(r"^```\w+\n(# (\S+\.(?:py|toml))\n.*?)^```", re.M | re.S)


def files_on_page(page):
    """Return a page's files by name: its fenced code blocks that start with `# FILE_NAME`."""
    return {name: code for code, name in _NAMED_CODE_BLOCK.findall((DOCS / page).read_text())}


def install(files, folder):
    """Write the modules, and the metadata that pip would write for their pyproject.toml."""
    project = tomllib.loads(files["pyproject.toml"])["project"]
    name, version = project["name"], project["version"]
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    written = {path: code for path, code in files.items() if path.endswith(".py")}
    written[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    written[f"{info}/entry_points.txt"] = "".join(
        f"[{group}]\n" + "".join(f"{key} = {target}\n" for key, target in points.items())
        for group, points in project["entry-points"].items()
    )
    for path, text in written.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


@contextmanager
def installed(files, folder):
    """Install a plug-in into `folder`, where this process and the commands it starts find it."""
    install(files, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setattr(plugins, "_scanned", {})
        yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(f"{folder}{os.sep}"):
            del sys.modules[name]


def isolate(build):
    """Give a build an environment of its own under TOOLKIT_HOME, without installing anything.

    It shares this Python's packages. Its workers run with `-I`, so they do not see PYTHONPATH,
    where `installed` puts a plug-in.
    """
    folder = environments.new_folder(build)
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    packages.rmdir()
    packages.symlink_to(sysconfig.get_path("purelib"))
    (folder / environments.READY_FILE).write_text(str(environments.interpreter()))
    return environments.find(build)
