"""The build context, which is the Dockerfile and every file that it copies.

The same inputs give the same bytes. Files are streamed, since a model may not fit in memory.
"""

import hashlib
import io
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from toolkit.bundle import INFO_FILE
from toolkit.deploy.bases import Base
from toolkit.deploy.dockerfile import ROOT, ImageSpec, render_dockerfile
from toolkit.deploy.wheels import compiled_for, gather_wheels
from toolkit.files import PACKAGE, file_digest, shipped_folder, staged, value_digest
from toolkit.tasks import task_type_of

# Maps each path in the context to its content, or to the local file that holds its content.
Context = Mapping[str, bytes | Path]

_SCRIPT = "code/bin/toolkit"


def assemble(spec: ImageSpec, base: Base) -> Context:
    """List the files of an image's context, downloading its wheels if need be."""
    more = task_type_of(spec.bundle.info).packages if spec.bundle else ()
    build, target = spec.backend.build, spec.target
    compiled = compiled_for(build, base, target)
    wheels = gather_wheels(build, base, target.arch, spec.with_parquet, more, compiled)
    files: dict[str, bytes | Path] = {
        "Dockerfile": render_dockerfile(spec).encode(errors="replace"),
        _SCRIPT: f'#!/bin/sh\nexec {ROOT}/venv/bin/python -P -m toolkit "$@"\n'.encode(),
    }
    folders = {"wheels": wheels, "code/toolkit": PACKAGE}
    folders |= {f"code/toolkit/{name}": shipped_folder(name) for name in ("model_zoo", "templates")}
    for prefix, folder in folders.items():
        for path in folder.rglob("*"):
            inner = path.relative_to(folder)
            if path.is_file() and not any(p.startswith((".", "__pycache__")) for p in inner.parts):
                files[f"{prefix}/{inner.as_posix()}"] = path
    if bundle := spec.bundle:
        files |= {f"model/{name}": bundle.path / name for name in bundle.info.files}
        files[f"model/{INFO_FILE}"] = bundle.info.model_dump_json(indent=2).encode()
    return dict(sorted(files.items()))


def digest(context: Context) -> str:
    return value_digest(
        {
            name: file_digest(item) if isinstance(item, Path) else hashlib.sha256(item).hexdigest()
            for name, item in context.items()
        }
    )


def write_folder(context: Context, folder: Path) -> None:
    with staged(folder.resolve()) as staging:
        for name, item in context.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            with _open(item) as source, (staging / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
        # Whatever the umask, the image's user must be able to read them.
        for path in staging.rglob("*"):
            path.chmod(0o755 if path.is_dir() or path == staging / _SCRIPT else 0o644)


def write_tar(context: Context, stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name in sorted({str(p) for file in context for p in PurePosixPath(file).parents[:-1]}):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for name, item in context.items():
            entry = tarfile.TarInfo(name)
            entry.size = item.stat().st_size if isinstance(item, Path) else len(item)
            entry.mode = 0o755 if name == _SCRIPT else 0o644
            with _open(item) as source:
                archive.addfile(entry, source)


def _open(item: bytes | Path) -> IO[bytes]:
    return item.open("rb") if isinstance(item, Path) else io.BytesIO(item)
