"""Opening and unpacking a user's zip, within limits and inside one folder."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from toolkit import progress
from toolkit.errors import InputError
from toolkit.files import file_digest, home, locked, remove, staged

MAX_ZIP_BYTES = 8 << 30
MAX_ZIP_FILES = 10_000


@contextmanager
def opened_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """No member can unpack past the size that it states, so those sizes are all to check."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if len(members) > MAX_ZIP_FILES or sum(m.file_size for m in members) > MAX_ZIP_BYTES:
                raise InputError(
                    f"{path} is over the limit of {MAX_ZIP_FILES:,} files or "
                    f"{MAX_ZIP_BYTES >> 30} GiB unpacked.",
                    "If you trust it, unpack it and give the folder.",
                )
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise InputError(f"{path} is damaged: {error}.", "Copy it again.") from None


def unpacked(path: Path) -> Path:
    """A folder with its content, kept under TOOLKIT_HOME. A link becomes a plain file."""
    digest = file_digest(path)[:32]
    folder = home() / "downloads" / "zips" / digest
    with locked(f"zip-{digest}", f"unpacking {path.name}"):
        if folder.is_dir():
            return folder
        for leftover in folder.parent.glob(f".{digest}.*"):
            remove(leftover)
        with opened_zip(path) as archive:
            places = {_place(path, m.filename): m for m in archive.infolist() if not m.is_dir()}
            with progress.step(f"Unpacking {path.name}"), staged(folder) as spare:
                spare.mkdir()
                extract(path, archive, places, spare)
    return folder


def extract(
    path: Path,
    archive: zipfile.ZipFile,
    places: Mapping[PurePosixPath, zipfile.ZipInfo],
    folder: Path,
) -> None:
    """Write each member of the zip at `path` to its place in `folder`."""
    for place, member in places.items():
        if not places.keys().isdisjoint(place.parents):
            raise InputError(
                f"{path} is damaged: a file is also a folder of {place}.", "Pack it again."
            )
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, (folder / place).open("wb") as copy:
            shutil.copyfileobj(source, copy)


def _place(path: Path, name: str) -> PurePosixPath:
    place = PureWindowsPath(name)
    if place.anchor or ".." in place.parts or not place.parts:
        raise InputError(
            f"{path} would write outside its folder: it holds {name[:200]!r}.",
            "Pack it again from inside the model's folder.",
        )
    return PurePosixPath(*place.parts)
