"""The two Hub caches: toolkit's own, and the one that the user's Hugging Face libraries share.

Models are always read from toolkit's own, which links to the files that the user's has. toolkit
never deletes or replaces a file in the user's.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from toolkit.files import home, staged, write_atomically

COMMIT = re.compile(r"[0-9a-f]{40}")
WEIGHTS_SUFFIXES = (".safetensors", ".onnx")


def own_cache() -> Path:
    return home() / "downloads"


def users_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def download_cache() -> Path:
    """Return where new files go: the user's cache if they named one that can be written."""
    if any(map(os.environ.get, ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"))):
        cache = users_cache()
        if os.access(next(filter(os.path.exists, (cache, *cache.parents))), os.W_OK):
            return cache
    return own_cache()


def folder_in(cache: Path, repository: str) -> Path:
    return cache / f"models--{repository.replace('/', '--')}"


def cached_files(repository: str, commit: str) -> dict[str, Path]:
    """Return the files of a commit that either cache has, by their names in the repository."""
    # One commit may be cached as both bert-base-uncased and google-bert/bert-base-uncased.
    pattern = f"models*--{repository.rpartition('/')[2]}/snapshots/{commit}"
    return {
        file.relative_to(snapshot).as_posix(): file
        for cache in (users_cache(), own_cache())
        for snapshot in cache.glob(pattern)
        for file in snapshot.rglob("*")
        if file.is_file()
    }


def cached_commit(repository: str, revision: str) -> str | None:
    """Return the commit that a revision was last known to be, if its weights are cached."""
    refs = (folder_in(c, repository) / "refs" / revision for c in (own_cache(), users_cache()))
    newest_first = sorted(filter(os.path.isfile, refs), key=os.path.getmtime, reverse=True)
    commits = (revision, *(ref.read_text().strip() for ref in newest_first))
    for commit in filter(COMMIT.fullmatch, commits):
        if any(name.endswith(WEIGHTS_SUFFIXES) for name in cached_files(repository, commit)):
            return commit
    return None


def record_commit(repository: str, revision: str, commit: str) -> None:
    """Note a revision's commit for offline use. One that the user's cache has noted stays."""
    for cache in {own_cache(), download_cache()} if revision != commit else ():
        folder = folder_in(cache, repository)
        ref = folder / "refs" / revision
        if (folder / "snapshots" / commit).is_dir() and (cache == own_cache() or not ref.exists()):
            write_atomically(ref, commit)


def link_cached(repository: str, commit: str, names: Iterable[str]) -> list[str]:
    """Link these files into toolkit's own snapshot, and return those that no cache has."""
    snapshot = folder_in(own_cache(), repository) / "snapshots" / commit
    absent = [name for name in names if not (snapshot / name).is_file()]
    cached = cached_files(repository, commit) if absent else {}
    for name in cached.keys() & absent:
        _link(snapshot / name, cached[name])
    return [name for name in absent if name not in cached]


def link_blobs(repository: str) -> None:
    """Let a download into toolkit's cache reuse what the user has of the other commits."""
    own = folder_in(own_cache(), repository) / "blobs"
    for blob in folder_in(users_cache(), repository).glob("blobs/*"):
        if not blob.suffix and not (own / blob.name).exists():
            _link(own / blob.name, blob)


def _link(link: Path, target: Path) -> None:
    with staged(link) as temporary:
        temporary.symlink_to(target.resolve())
