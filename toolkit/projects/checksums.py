"""Checksums of a project's files and folders. A file is read again only if it may have changed."""

import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from toolkit.files import file_digest, finding, record_pass, value_digest

# A file can change twice within one tick of its file system's clock, which may be this long.
_CLOCK_TICK_NS = 2 * 10**9
# What operating systems and Python leave in folders, and the project's own files.
_IGNORED = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini", "toolkit.toml", "toolkit.lock")


def checksum_of(path: Path) -> str:
    """Return a file's SHA-256, or a checksum of the names and contents of a folder's files."""
    if path.is_dir():
        return checksum_of_files(path, _files_in(path))
    return digests_of([str(path)])[0]


def checksum_of_files(folder: Path, files: Iterable[str]) -> str:
    """Return one checksum of some files, and of their paths from `folder`."""
    paths, start = sorted(set(files)), os.path.join(folder, "")  # noqa: PTH118
    names = [
        own.removeprefix(start) if own.startswith(start) else os.path.relpath(own, folder)
        for own in paths
    ]
    return value_digest(sorted(zip(names, digests_of(paths), strict=True)))


def digests_of(files: list[str]) -> list[str]:
    """Return the SHA-256 of each file. They are remembered until a size or a time changes."""
    stats = list(map(os.stat, files))
    state = value_digest([[s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino] for s in stats])
    key = ["checksums", value_digest(files)]
    if (known := finding(key)) and known[0] == state:
        return list(known[1])
    is_settled = all(time.time_ns() - own.st_ctime_ns > _CLOCK_TICK_NS for own in stats)
    digests = [file_digest(Path(own)) for own in files]
    if is_settled:
        record_pass(key, [state, digests])
    return digests


def _files_in(folder: Path) -> Iterator[str]:
    """Yield the files that are not hidden. Links are followed, but into no folder twice."""
    seen = set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_counts, folders))
        # These are texts, as making a Path of each of 50,000 images would take half a second.
        yield from filter(os.path.isfile, (f"{parent}/{own}" for own in filter(_counts, names)))


def _counts(name: str) -> bool:
    return not name.startswith(".") and name not in _IGNORED
