"""The build context, which is the Dockerfile and every file that it copies.

The same inputs give the same bytes. Files are streamed, since a model may not fit in memory.
"""

import hashlib
import io
import shutil
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from toolkit.bundle import INFO_FILE
from toolkit.deploy.bases import Base
from toolkit.deploy.contents import ROOT, ImageModel, ImageSpec
from toolkit.deploy.dockerfile import render_dockerfile
from toolkit.deploy.wheels import installed_from, wheels_for
from toolkit.files import PACKAGE, file_digest, shipped_folder, value_digest
from toolkit.models.choices import CHOICES_FILE


@dataclass(frozen=True)
class Link:
    """A hard link to an earlier file of the context, or a symbolic link to a path in the image."""

    target: str
    is_symbolic: bool = False


# Maps each path in the context to its content, or to the local file that holds its content.
Context = Mapping[str, bytes | Path | Link]

_SCRIPT = "code/bin/toolkit"


def assemble(spec: ImageSpec, base: Base) -> Context:
    """List the files of an image's context, downloading its wheels if need be."""
    wheels = wheels_for(spec, base)
    files: dict[str, bytes | Path | Link] = {
        "Dockerfile": render_dockerfile(spec, can_run=base.can_run).encode(errors="replace"),
        _SCRIPT: f'#!/bin/sh\nexec {ROOT}/venv/bin/python -P -m toolkit "$@"\n'.encode(),
    }
    folders = {"code/toolkit": PACKAGE}
    folders |= {f"code/toolkit/{name}": shipped_folder(name) for name in ("model_zoo", "templates")}
    if base.can_run:
        folders["wheels"] = wheels
    else:
        files |= _environment(installed_from(wheels, base, spec.targets[0].arch), base)
    for prefix, folder in folders.items():
        for path in folder.rglob("*"):
            inner = path.relative_to(folder)
            if path.is_file() and not any(p.startswith((".", "__pycache__")) for p in inner.parts):
                files[f"{prefix}/{inner.as_posix()}"] = path
    for model in spec.models:
        files |= _model_files(spec, model)
    return dict(sorted(files.items()))


def _environment(packages: Path, base: Base) -> Context:
    """List the files of a virtual environment, for a base in which `venv` cannot be run."""
    python, prefix = PurePosixPath(base.python_path), f"venv/lib/python{base.python}/site-packages"
    settings = f"home = {python.parent}\ninclude-system-site-packages = false\n"
    paths = (path for path in packages.rglob("*") if path.is_file())
    return {
        "venv/pyvenv.cfg": settings.encode(),
        **{f"venv/bin/{name}": Link(str(python), True) for name in ("python", "python3")},
        # Python on the RHEL family looks for compiled packages there.
        "venv/lib64": Link("lib", True),
        **{f"{prefix}/{path.relative_to(packages).as_posix()}": path for path in paths},
    }


def _model_files(spec: ImageSpec, model: ImageModel) -> Context:
    """List the files of a model's layer. A file that several of its Bundles have is there once."""
    # Each of several layers brings its parent folders. Otherwise their times would be those of the
    # build, and a layer's digest would change whenever a model before it did.
    top = f"models/{model.name}{spec.folder_of(model)}" if spec.models[1:] else "model"
    choices = spec.choices_of(model)
    files: dict[str, bytes | Path | Link] = {}
    if spec.has_choices:
        files[f"{top}/{CHOICES_FILE}"] = choices.model_dump_json(indent=2).encode()
    folders = {
        f"{top}/{choice.folder}/" if spec.has_choices else f"{top}/": own.bundle
        for choice, own in zip(choices.choices, model.alternatives, strict=True)
    }
    first_copies: dict[tuple[str, str], str] = {}
    for folder, bundle in sorted(folders.items()):
        files[folder + INFO_FILE] = bundle.info.model_dump_json(indent=2).encode()
        for name, checksum in bundle.info.files.items():
            first = first_copies.setdefault((name, checksum), folder + name)
            files[folder + name] = bundle.path / name if first == folder + name else Link(first)
    return files


def digest(context: Context) -> str:
    def of(item: bytes | Path | Link) -> str:
        if isinstance(item, Link):
            return item.target
        return file_digest(item) if isinstance(item, Path) else hashlib.sha256(item).hexdigest()

    return value_digest({name: of(item) for name, item in context.items()})


def write_folder(context: Context, folder: Path) -> None:
    for name, item in context.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(item, Link):
            with _open(item) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
            # Whatever the umask, the image's user must be able to read it.
            path.chmod(_mode(name, item))
        elif item.is_symbolic:
            path.symlink_to(item.target)
        else:
            path.hardlink_to(folder / item.target)
    for name in _folders(context):
        (folder / name).chmod(0o755)


def write_tar(context: Context, stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name in _folders(context):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for name, item in context.items():
            entry = tarfile.TarInfo(name)
            entry.mode = _mode(name, item)
            if isinstance(item, Link):
                entry.type = tarfile.SYMTYPE if item.is_symbolic else tarfile.LNKTYPE
                entry.linkname = item.target
                archive.addfile(entry)
                continue
            entry.size = item.stat().st_size if isinstance(item, Path) else len(item)
            with _open(item) as source:
                archive.addfile(entry, source)


def _folders(context: Context) -> list[str]:
    return sorted({str(own) for file in context for own in PurePosixPath(file).parents[:-1]})


def _mode(name: str, item: bytes | Path | Link) -> int:
    is_program = name.startswith("venv/") and isinstance(item, Path) and item.stat().st_mode & 0o100
    return 0o755 if is_program or name == _SCRIPT else 0o644


def _open(item: bytes | Path) -> IO[bytes]:
    return item.open("rb") if isinstance(item, Path) else io.BytesIO(item)
