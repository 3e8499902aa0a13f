"""Opening and unpacking a user's zip, with limits on its size and on where it may write."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from toolkit import progress
from toolkit.errors import InputError
from toolkit.files import file_digest, home, locked, remove, staged

MAX_ZIP_BYTES = 8 << 30
MAX_ZIP_FILES = 10_000


def is_within_limits(sizes: Sequence[int]) -> bool:
    """Whether toolkit unpacks a zip whose files have these sizes."""
    return len(sizes) <= MAX_ZIP_FILES and sum(sizes) <= MAX_ZIP_BYTES


@contextmanager
def opened_zip(path: Path, suffixes: str | tuple[str, ...] = "") -> Iterator[zipfile.ZipFile]:
    """Open a zip, and refuse it if it is damaged or would unpack to too much.

    A caller that reads only the files with some `suffixes` names them, and no others count. A file
    cannot unpack to more than the size that the zip states, so checking those sizes is enough.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = (
                member for member in archive.infolist() if member.filename.endswith(suffixes)
            )
            if not is_within_limits([member.file_size for member in members]):
                raise InputError(
                    f"{path} is over the limit of {MAX_ZIP_FILES:,} files or "
                    f"{MAX_ZIP_BYTES >> 30} GiB unpacked.",
                    "If you trust it, unpack it and give the folder.",
                )
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise InputError(f"{path} is damaged: {error}.", "Copy it again.") from None


def unpacked(path: Path) -> Path:
    """Unpack a zip under TOOLKIT_HOME, once, and return the folder. Links become plain files."""
    digest = file_digest(path)[:32]
    folder = home() / "downloads" / "zips" / digest
    with locked(f"zip-{digest}", f"unpacking {path.name}"):
        if folder.is_dir():
            return folder
        for leftover in folder.parent.glob(f".{digest}.*"):
            remove(leftover)
        with opened_zip(path) as archive:
            files = (member for member in archive.infolist() if not member.is_dir())
            members = {_safe_path(path, member.filename): member for member in files}
            with progress.step(f"Unpacking {path.name}"), staged(folder) as temporary:
                temporary.mkdir()
                extract(path, archive, members, temporary)
    return folder


def extract(
    path: Path,
    archive: zipfile.ZipFile,
    members: Mapping[PurePosixPath, zipfile.ZipInfo],
    folder: Path,
) -> None:
    """Write each member of the zip at `path` to its path in `folder`."""
    for target, member in members.items():
        if not members.keys().isdisjoint(target.parents):
            raise InputError(
                f"{path} is damaged: a file is also a folder of {target}.", "Pack it again."
            )
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, (folder / target).open("wb") as copy:
            shutil.copyfileobj(source, copy)


def _safe_path(path: Path, name: str) -> PurePosixPath:
    """Return a member's path, unless it leads out of the folder. Either slash is a separator."""
    target = PureWindowsPath(name)
    if target.anchor or ".." in target.parts or not target.parts:
        raise InputError(
            f"{path} would write outside its folder: it holds {name[:200]!r}.",
            "Pack it again from inside the model's folder.",
        )
    return PurePosixPath(*target.parts)
