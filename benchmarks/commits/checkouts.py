"""One version of toolkit under test: a copy of its source, and the models that it has made."""

import compileall
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common.ratios import PROGRAMS

from toolkit.files import value_digest, write_atomically

REPOSITORY = PROGRAMS.parent.parent
# What it takes to run toolkit and to build its images.
_SOURCE = (
    *("toolkit", "model_zoo", "templates", "scripts"),
    *("pyproject.toml", "README.md", "LICENSE"),
)
# These folders of the package only use models, so a change to them keeps the prepared ones.
_USES_MODELS = (
    *("benchmark", "cli", "deploy", "evaluation", "inference"),
    *("protocol", "reporting", "results", "serving", "tuning"),
)
# toolkit keys what it keeps in these folders by content, so all versions can share them.
_SHARED_FOLDERS = ("envs", "downloads")


@dataclass(frozen=True)
class Model:
    """The arguments of `toolkit.get`. Each checkout makes the model with its own code."""

    name: str
    source: str | Path
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Prepared:
    bundle: Path
    model_file: Path


@dataclass(frozen=True)
class Checkout:
    source: Path
    # Its TOOLKIT_HOME.
    home: Path
    work: Path

    @property
    def env(self) -> dict[str, str]:
        return {**os.environ, "PYTHONPATH": str(self.source), "TOOLKIT_HOME": str(self.home)}

    def python(self, *arguments: object) -> list[str]:
        """Return a Python command. A Model among the arguments stands for its Bundle's folder."""
        return [sys.executable, *map(self._as_text, arguments)]

    def job(self, name: str, arguments: Mapping[str, Any]) -> list[str]:
        """Return the command for one of the jobs in `programs/run_commit.py`."""
        as_json = json.dumps(arguments, default=self._as_text)
        return self.python(PROGRAMS / "run_commit.py", name, as_json)

    def run(self, command: list[str]) -> str:
        """Run a command on this checkout, and return what it printed."""
        return subprocess.run(
            command,
            env=self.env,
            cwd=self.work,
            input="",
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    def prepare(self, model: Model) -> Prepared:
        """Make a model, unless this checkout has made it before."""
        arguments = {"model": model.source, **model.options}
        key = value_digest(json.dumps(arguments, default=str))
        record = self.home / "prepared" / f"{key[:16]}.json"
        if not record.exists():
            began = time.monotonic()
            write_atomically(record, self.run(self.job("get", arguments)))
            seconds = time.monotonic() - began
            print(f"{self.source.name} made {model.name} in {seconds:.0f} s", file=sys.stderr)
        return Prepared(*map(Path, json.loads(record.read_text())))

    def result_file(self, *key: object) -> Path:
        """Return where to keep an untimed result, which holds until the source changes."""
        folder = self.home / "results" / self.source.name
        folder.mkdir(parents=True, exist_ok=True)
        return folder / value_digest(repr(key))[:16]

    @contextmanager
    def with_empty_store(self) -> Iterator["Checkout"]:
        """Yield this checkout with a home that has its builds and passed checks, but no models."""
        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            home = _make_home(Path(folder), self.work)
            if (self.home / "checks").exists():
                shutil.copytree(self.home / "checks", home / "checks")
            yield replace(self, home=home)

    def _as_text(self, value: object) -> str:
        return str(self.prepare(value).bundle if isinstance(value, Model) else value)


def open_checkout(revision_or_folder: str | Path, work: Path) -> Checkout:
    """Copy a folder or a git revision into `work`, so that later edits cannot disturb a run."""
    (work / "sources").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        origin, copy = Path(revision_or_folder), Path(scratch, "copy")
        if not (origin / "toolkit" / "__init__.py").exists():
            origin = _unpack(str(revision_or_folder), Path(scratch, "revision"))
        _copy_source(origin, copy)
        source = work / "sources" / _digest(copy)
        home = work / "homes" / _digest(copy, ignoring=_USES_MODELS)
        if not source.exists():
            copy.rename(source)
    # Otherwise PYTHONDONTWRITEBYTECODE would add the time of compiling to every start.
    compileall.compile_dir(source / "toolkit", quiet=1)
    return Checkout(source, _make_home(home, work), work)


def _unpack(revision: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", revision], capture_output=True)
    if archive.returncode:
        sys.exit(f"{revision} is neither a checkout of toolkit nor a git revision of this one.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def _copy_source(origin: Path, copy: Path) -> None:
    copy.mkdir()
    build_products = shutil.ignore_patterns("__pycache__", "*.binpb")
    for name in _SOURCE:
        if (origin / name).is_dir():
            shutil.copytree(origin / name, copy / name, ignore=build_products)
        elif (origin / name).exists():
            shutil.copy(origin / name, copy)


def _digest(source: Path, ignoring: Collection[str] = ()) -> str:
    """Return a digest of the files that toolkit runs on, without some folders of the package."""
    digest = hashlib.sha256()
    for folder in ("toolkit", "model_zoo", "templates"):
        for file in sorted((source / folder).rglob("*")):
            name = file.relative_to(source)
            if file.is_file() and name.parts[1] not in ignoring:
                digest.update(f"{name}\0".encode() + file.read_bytes())
    return digest.hexdigest()[:12]


def _make_home(home: Path, work: Path) -> Path:
    home.mkdir(parents=True, exist_ok=True)
    for name in _SHARED_FOLDERS:
        (work / name).mkdir(exist_ok=True)
        if not (home / name).is_symlink():
            (home / name).symlink_to(work / name)
    return home
