"""Reading files under a root with `proc/` and `sys/`: this system, a folder or an archive."""

import os
from collections import defaultdict
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Protocol

MAX_FILE_BYTES = 16 * 2**20
MAX_ENTRIES = 200_000
_MAX_LINKS = 40


class Tree(Protocol):
    def read(self, path: str) -> str | None:
        """Return a regular file's stripped text, or None if there is none to read."""

    def names(self, path: str) -> list[str]:
        """Return the names in a folder, or none if it is missing."""


class LinkedTree(Tree, Protocol):
    def link(self, path: str) -> str | None:
        """Return where a symbolic link points, or None for anything else."""


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self, path: str) -> str | None:
        file = self._root / path.lstrip("/")
        try:
            if not file.is_file():
                return None
            with file.open("rb") as stream:
                return _text(path, stream.read(MAX_FILE_BYTES + 1))
        except OSError:
            return None

    def names(self, path: str) -> list[str]:
        try:
            return sorted(entry.name for entry in (self._root / path.lstrip("/")).iterdir())
        except OSError:
            return []

    def link(self, path: str) -> str | None:
        try:
            return os.fspath((self._root / path).readlink())
        except OSError:
            return None


class Archive:
    """An uncompressed tar, read in memory."""

    def __init__(self, data: bytes) -> None:
        import tarfile

        self._data = data
        self._files: dict[str, tuple[int, int]] = {}
        self._links: dict[str, str] = {}
        self._folders: dict[str, set[str]] = defaultdict(set)
        try:
            with tarfile.open(fileobj=BytesIO(data), mode="r:") as archive:
                for count, member in enumerate(archive, 1):
                    if count > MAX_ENTRIES:
                        raise ValueError(f"it holds more than {MAX_ENTRIES:,} entries")
                    path = self._add_to_folders(member.name)
                    if member.issym():
                        self._links[path] = member.linkname
                    elif member.islnk():
                        if place := self._files.get("/".join(_parts(member.linkname))):
                            self._files[path] = place
                    elif member.isreg() and not member.issparse():
                        self._files[path] = (member.offset_data, member.size)
        except tarfile.TarError as error:
            raise ValueError(f"the archive is damaged ({error})") from None

    def _add_to_folders(self, name: str) -> str:
        if len(name) > 4096:
            raise ValueError("an entry's name is longer than 4096 characters")
        parts = _parts(name)
        for depth in reversed(range(len(parts))):
            siblings = self._folders["/".join(parts[:depth])]
            if parts[depth] in siblings:
                break
            siblings.add(parts[depth])
        return "/".join(parts)

    def read(self, path: str) -> str | None:
        if path not in self._files:
            return None
        start, size = self._files[path]
        return _text(path, self._data[start : start + min(size, MAX_FILE_BYTES + 1)])

    def names(self, path: str) -> list[str]:
        return sorted(self._folders.get(path, ()))

    def link(self, path: str) -> str | None:
        return self._links.get(path)


class Confined:
    """A view of one folder of a tree in which links resolve as they would under chroot."""

    def __init__(self, tree: LinkedTree, base: str = "") -> None:
        self._tree = tree
        self._base = _parts(base)

    def read(self, path: str) -> str | None:
        resolved = self._resolve(path)
        return None if resolved is None else self._tree.read(resolved)

    def names(self, path: str) -> list[str]:
        resolved = self._resolve(path)
        return [] if resolved is None else self._tree.names(resolved)

    def _resolve(self, path: str) -> str | None:
        done: list[str] = []
        pending = _parts(path)
        links = 0
        while pending:
            part = pending.pop(0)
            if part == "..":
                done = done[:-1]
            elif (target := self._tree.link("/".join([*self._base, *done, part]))) is None:
                done.append(part)
            elif (links := links + 1) > _MAX_LINKS:
                return None
            else:
                done = [] if PurePosixPath(target).is_absolute() else done
                pending = _parts(target) + pending
        return "/".join(self._base + done)


def capture_root(tree: LinkedTree) -> Tree | None:
    """Find the capture in a tree, at its top or in the one folder that wraps it."""
    top = Confined(tree)
    if top.read("proc/cpuinfo"):
        return top
    wrapped = [Confined(tree, name) for name in tree.names("") if tree.link(name) is None]
    found = [root for root in wrapped if root.read("proc/cpuinfo")]
    return found[0] if len(found) == 1 else None


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _text(path: str, data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    # Copies of sysfs files are often padded with NULs to the size that the kernel reported.
    return data.decode(errors="replace").replace("\0", "").strip()
