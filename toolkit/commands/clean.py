"""`toolkit clean`: deleting what toolkit can make again."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from toolkit.files import home, owning_home, remove, size_on_disk

# Only these are touched: TOOLKIT_HOME may be a folder that holds other things too.
_FOLDERS = {
    "models": ("store", "downloads", "evidence", "surveys", "trials"),
    "builds": ("envs", "wheels", "compiled", "checks"),
}


@dataclass(frozen=True)
class Removed:
    path: Path
    size_bytes: int


def clean(kinds: Collection[str] = (), *, dry_run: bool = False) -> list[Removed]:
    """Delete the stored "models", the installed "builds", or by default both."""
    # toolkit makes this before anything else, so a folder without it is not one of toolkit's.
    if not (home() / "locks" / "home.lock").exists():
        return []
    folders = [home() / name for kind in kinds or _FOLDERS for name in _FOLDERS[kind]]
    with nullcontext() if dry_run else owning_home():
        found = [Removed(folder, size_on_disk(folder)) for folder in folders if folder.exists()]
        if not dry_run:
            # An environment that is cut off halfway through its removal must not look ready.
            for marker in (m for item in found for m in item.path.glob("*/ready")):
                remove(marker)
            for item in found:
                remove(item.path)
    return found
