"""Project folders for the tests, and a fresh machine to apply them on."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import toolkit
from toolkit.tuning.engines.search import EngineSearch
from toolkit.tuning.run import TuningRun


def table(folder, name, project, **keys):
    """Copy a tiny model's files into a project's folder, and return its table for toolkit.toml."""
    lines = [f"[models.{name}]"]
    for key, value in {"source": project.model, **project.description, **keys}.items():
        if isinstance(value, Path):
            (copy := folder / name / value.name).parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists():
                (shutil.copytree if value.is_dir() else shutil.copy)(value, copy)
            value = f"{name}/{value.name}"
        if value is not None:
            lines.append(f"{key} = {json.dumps(value)}")
    return "\n".join(lines) + "\n"


def write_project(folder, *parts):
    (folder / "toolkit.toml").write_text("\n".join(parts))
    return folder


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1))


def lock_of(folder):
    return json.loads((folder / "toolkit.lock").read_text())


def actions(result):
    return {model.name: model.action for model in result.models}


@contextmanager
def empty_store(home):
    """A TOOLKIT_HOME that shares only the installed builds and the downloads with the tests'."""
    usual = Path(os.environ["TOOLKIT_HOME"])
    home.mkdir(exist_ok=True)
    for name in ("envs", "checks", "downloads"):
        if (usual / name).exists() and not (home / name).exists():
            (home / name).symlink_to(usual / name)
    with patch.dict(os.environ, TOOLKIT_HOME=str(home)):
        yield


@contextmanager
def fresh_machine(home):
    """An empty store, in which any search fails."""
    no_search = {"side_effect": AssertionError("a search was started")}
    with (
        empty_store(home),
        patch.object(TuningRun, "execute", **no_search),
        patch.object(EngineSearch, "execute", **no_search),
    ):
        yield


def remade(folder, tmp_path):
    """Apply a copy of a project from its lock on a fresh machine, and return its Bundles."""
    copy = shutil.copytree(folder, tmp_path / "checkout")
    with fresh_machine(tmp_path / "fresh-home"):
        result = toolkit.apply(copy, locked=True, require_gate=True)
    assert set(actions(result).values()) == {"remake"}
    assert (copy / "toolkit.lock").read_bytes() == (folder / "toolkit.lock").read_bytes()
    bundles = [own for model in result.models for own in model.bundles]
    assert all(own.path.is_relative_to(tmp_path / "fresh-home") for own in bundles)
    return bundles


def files_of(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
