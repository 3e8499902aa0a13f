"""What the store holds: each Bundle with its size, its accuracy and its last use."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from toolkit.bundle import INFO_FILE, Accuracy, Bundle, BundleInfo
from toolkit.errors import ToolkitError
from toolkit.files import home, size_on_disk
from toolkit.models.store import accuracy_of


@dataclass(frozen=True)
class StoredBundle:
    path: Path
    # None for one that is damaged, or that a later release wrote.
    info: BundleInfo | None
    size_bytes: int
    last_used: datetime

    @property
    def name(self) -> str:
        return self.info.name if self.info else self.path.name

    @property
    def names(self) -> set[str]:
        """The words that it goes by: its model, its source and its folder."""
        return {self.name, self.path.name, *([self.info.source.name] if self.info else [])}

    @property
    def checksum(self) -> str | None:
        return Bundle(self.path, self.info).checksum if self.info else None

    @property
    def accuracy(self) -> Accuracy | None:
        # Its task may be a plug-in's that is no longer installed.
        with suppress(ToolkitError):
            return accuracy_of(Bundle(self.path, self.info)) if self.info else None
        return None

    def to_json(self) -> dict[str, Any]:
        info, accuracy = self.info, self.accuracy
        return {
            "name": self.name,
            **{key: info and getattr(info, key) for key in ("task", "variant", "format")},
            "source": info and info.source.model_dump(),
            "recipe": info and info.recipe,
            "target": info and info.target and info.target.name,
            "tuned": bool(info and info.tuning),
            "damaged": info is None,
            "size_bytes": self.size_bytes,
            "accuracy": accuracy and accuracy.model_dump(),
            "last_used": self.last_used.isoformat(timespec="seconds"),
            "checksum": self.checksum,
            "path": str(self.path),
        }


def stored_bundles() -> list[StoredBundle]:
    """Return the store's Bundles by name, the last used first. Their files are not verified."""
    found = []
    for folder in filter(Path.is_dir, (home() / "store").glob("[!.]*")):
        info = None
        with suppress(OSError, ValueError):
            info = BundleInfo.model_validate_json((folder / INFO_FILE).read_bytes())
        # Another process may be replacing it.
        with suppress(FileNotFoundError):
            used = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
            found.append(StoredBundle(folder, info, size_on_disk(folder), used))
    return sorted(found, key=lambda own: (own.name.casefold(), -own.last_used.timestamp()))
