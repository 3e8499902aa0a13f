"""`toolkit clean`, which deletes what toolkit can download or make again."""

import math
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from toolkit import progress
from toolkit.errors import InputError, suggest
from toolkit.files import home, owning_home, remove, size_on_disk
from toolkit.models.inventory import StoredBundle, stored_bundles
from toolkit.models.sources.hub_caches import folder_in, own_cache, users_cache
from toolkit.models.sources.manifests import entry_named
from toolkit.models.sources.model_files import SUFFIXES

# What is kept of the work on models, which takes only time to do again.
_CACHES = ("surveys", "training", "trials", "corpora")
# Only these are deleted, since TOOLKIT_HOME may be a folder that holds other things too.
_FOLDERS = {
    "models": ("store", "downloads", "evidence", *_CACHES, "projects"),
    "builds": ("envs", "wheels", "compiled", "checks"),
}


@dataclass(frozen=True)
class Removed:
    path: Path
    size_bytes: int


def clean(kinds: Collection[str] = (), *, dry_run: bool = False) -> list[Removed]:
    """Delete the stored "models", the installed "builds", or by default both."""
    # toolkit makes this file first, so a folder that lacks it has never been its home.
    if not (home() / "locks" / "home.lock").exists():
        return []
    folders = [home() / name for kind in kinds or _FOLDERS for name in _FOLDERS[kind]]
    hub_cache = users_cache().resolve()
    for folder in [own for own in folders if hub_cache.is_relative_to(own.resolve())]:
        progress.warn(f"{folder} is kept, because it holds your Hugging Face cache.")
        folders.remove(folder)
    with nullcontext() if dry_run else owning_home():
        found = [Removed(folder, size_on_disk(folder)) for folder in folders if folder.exists()]
        if dry_run:
            return found
        for item in found:
            # An environment whose removal is interrupted must not look ready.
            for marker in item.path.glob("*/ready"):
                remove(marker)
            remove(item.path)
    return found


def clean_part(
    models: Sequence[str] = (), older_than: float | None = None, *, dry_run: bool = False
) -> list[Removed]:
    """Delete the Bundles of some `models`, or those unused for `older_than` seconds, or both.

    A model's download goes with the last of its Bundles.
    """
    is_home = (home() / "locks" / "home.lock").exists()
    before = time.time() - older_than if older_than else math.inf
    with owning_home() if is_home and not dry_run else nullcontext():
        stored = stored_bundles() if is_home else []
        named = (
            [own for model in models for own in _bundles_of(model, stored)] if models else stored
        )
        doomed = {own.path: own for own in named if own.last_used.timestamp() < before}
        kept = [own for own in stored if own.path not in doomed]
        paths = [*doomed, *_evidence_of(doomed.values(), kept)]
        downloads = _downloads_of(models, doomed.values())
        if is_home and not models:
            everything = (own for name in _CACHES for own in (home() / name).glob("[!.]*"))
            paths += (own for own in everything if own.lstat().st_mtime < before)
            downloads |= set(own_cache().glob("models--*"))
        if not users_cache().resolve().is_relative_to(own_cache().resolve()):
            unused = downloads - _downloads_of((), kept)
            paths += sorted(own for own in unused if own.exists() and _changed_at(own) < before)
        found = [Removed(path, size_on_disk(path)) for path in paths]
        for item in [] if dry_run else found:
            remove(item.path)
    return found


def _bundles_of(model: str, stored: Sequence[StoredBundle]) -> list[StoredBundle]:
    """Return the Bundles that a MODEL stands for. The path of one in the store is only that one."""
    path = Path(model).expanduser().resolve()
    found = [own for own in stored if own.path.resolve() == path]
    found = found or [own for own in stored if model in own.names]
    if not found and (path.suffix.lower() in SUFFIXES or path.exists()):
        # A model that was read from a file or a folder has only the last part of its path.
        found = [own for own in stored if own.info and own.info.source.name == path.name]
    if not found and not any(own.exists() for own in _downloads_of([model], ())):
        hint = f"{suggest(model, sorted({own.name for own in stored}))} " if stored else ""
        raise InputError(
            f"The store has nothing of {model!r}.",
            f"{hint}`toolkit list --stored` shows what it has.",
        )
    return found


def _evidence_of(doomed: Collection[StoredBundle], kept: Sequence[StoredBundle]) -> Iterator[Path]:
    """Yield the files of evidence. A tuned Bundle shares them with the one that it is a copy of."""
    ours, theirs = ({own.checksum for own in side} for side in (doomed, kept))
    for checksum in sorted(filter(None, ours - theirs)):
        yield from (home() / "evidence").glob(f"{checksum}.*")


def _downloads_of(models: Sequence[str], bundles: Collection[StoredBundle]) -> set[Path]:
    entries = ((name, entry_named(name)) for name in models)
    sources = [entry.source if entry and entry.source else name for name, entry in entries]
    sources += (own.info.source.name for own in bundles if own.info and own.info.source.revision)
    # The source of a single file is its repository, and then its name.
    return {folder_in(own_cache(), "/".join(own.split("/")[:2])) for own in sources}


def _changed_at(folder: Path) -> float:
    return max(Path(parent).stat().st_mtime for parent, _, _ in os.walk(folder))
