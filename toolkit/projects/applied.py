"""The record, under TOOLKIT_HOME, of each locked Bundle that is stored and has been checked."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Literal

from toolkit import __version__
from toolkit.bundle import INFO_FILE, Accuracy, Bundle, BundleInfo, Record
from toolkit.files import home, mark_used, value_digest, write_atomically
from toolkit.projects.checksums import digests_of
from toolkit.projects.lock_file import LockedBundle, LockedModel

# Those of toolkit's dependencies that decide what a Bundle holds and computes.
_MAIN_PACKAGES = ("numpy", "onnx", "onnx-ir", "onnxruntime", "pillow", "tokenizers")

# "passed" was measured on this machine. "unchanged" is the model as it came, which has no loss to
# measure. "unmeasured" is a changed model that has no data, or that this CPU cannot run.
GateState = Literal["passed", "unchanged", "unmeasured"]


class Applied(Record):
    # The Bundle's folder in the store.
    folder: str
    checksum: str
    gate: GateState
    accuracy: Accuracy | None = None
    # Whether its model's files are those of the lock, bit for bit.
    identical: bool = True
    # What the user should know of how it was checked.
    notes: tuple[str, ...] = ()
    packages: dict[str, str]

    @property
    def path(self) -> Path:
        return home() / "store" / self.folder

    def is_whole(self) -> bool:
        """Verify the Bundle. Only files that may have changed since the last time are read."""
        try:
            info = info_at(self.path)
            digests = digests_of([f"{self.path}/{name}" for name in info.files])
        except (OSError, ValueError):
            return False
        return (
            digests == [*info.files.values()] and Bundle(self.path, info).checksum == self.checksum
        )


def info_at(folder: Path) -> BundleInfo:
    """Read the description of a Bundle in the store, without verifying its files."""
    return BundleInfo.model_validate_json((folder / INFO_FILE).read_bytes())


def trust_options(folders: Iterable[Path]) -> dict[str, bool]:
    """Return the options that open these Bundles, which were made from sources that are trusted."""
    infos = list(map(info_at, folders))
    return {
        "trust_pickle": any(own.is_pickled for own in infos),
        "trust_code": any(own.processor for own in infos),
    }


@cache
def main_packages() -> dict[str, str]:
    found = {}
    for name in _MAIN_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def current_packages() -> dict[str, str]:
    return {"toolkit": __version__, **main_packages()}


def find_applied(model: LockedModel, bundle: LockedBundle) -> Applied | str:
    """Return the record of a locked Bundle, or else the reason why it has to be made again."""
    try:
        found = Applied.model_validate_json(_file(model, bundle).read_bytes())
    except (OSError, ValueError):
        return "its Bundle is not in the store"
    if not found.is_whole():
        return "its Bundle is damaged" if found.path.exists() else "its Bundle is not in the store"
    if changed := [k for k, v in current_packages().items() if found.packages.get(k) != v]:
        return f"{', '.join(changed)} changed since its Bundle was checked"
    mark_used(found.path)
    return found


def record_applied(model: LockedModel, bundle: LockedBundle, applied: Applied) -> None:
    write_atomically(_file(model, bundle), applied.model_dump_json())


def _file(model: LockedModel, bundle: LockedBundle) -> Path:
    key = [
        model.model_dump(mode="json", exclude={"bundles"}),
        bundle.model_dump(mode="json", exclude={"targets"}),
    ]
    return home() / "projects" / f"{value_digest(key)[:32]}.json"
