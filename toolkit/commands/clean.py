"""`toolkit clean`, which deletes what toolkit can download or make again."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from toolkit import progress
from toolkit.files import home, owning_home, remove, size_on_disk
from toolkit.models.sources.hub_caches import users_cache

# Only these are deleted, since TOOLKIT_HOME may be a folder that holds other things too.
_FOLDERS = {
    "models": ("store", "downloads", "evidence", "surveys", "training", "trials", "corpora"),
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
