"""A Bundle's folder: sealing it with checksums, and opening it again."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from toolkit.bundle.info import (
    FORMAT_VERSION,
    INFO_FILE,
    LABELS_FILE,
    MAX_INFO_BYTES,
    MODEL_FILES,
    REFERENCE_FILE,
    SAVED_MODEL_FILE,
    TOKENIZER_FILE,
    BundleInfo,
)
from toolkit.errors import InputError
from toolkit.files import file_digest, value_digest, write_atomically


@dataclass(frozen=True)
class Bundle:
    path: Path
    info: BundleInfo

    @property
    def model_path(self) -> Path:
        return self.path / self.info.model_file

    @property
    def checksum(self) -> str:
        """Identifies what the Bundle computes; evidence added later leaves it unchanged."""
        described = self.info.model_dump(
            mode="json", exclude={"accuracy", "tuning"}, exclude_defaults=True
        )
        return value_digest(described)

    @property
    def size_bytes(self) -> int:
        """The size of the model and what feeds it, without the reference outputs."""
        names = {INFO_FILE, *self.info.files} - {REFERENCE_FILE}
        return sum((self.path / name).stat().st_size for name in names)

    def at(self, path: Path) -> "Bundle":
        """The same Bundle, as one who sees its folder at `path` knows it."""
        return Bundle(path, self.info)

    def changed_to(self, variant: str) -> BundleInfo:
        """The description of a variant that is made from this one. No evidence carries over."""
        parent = self.info.parent or self.info.files[self.info.model_file]
        changes = {"variant": variant, "parent": parent, "accuracy": None, "tuning": None}
        return self.info.model_copy(update=changes)

    def converted(self, folder: Path, model_format: str, **changes: Any) -> "Bundle":
        """A draft of this model in another format: `folder` gets all but the model's own files."""
        self.copy_files(folder, skip=(self.info.model_file, SAVED_MODEL_FILE))
        changes |= {"format": model_format, "model_file": MODEL_FILES[model_format]}
        changes |= {"accuracy": None, "tuning": None, "savings": ()}
        return Bundle(folder, self.info.model_copy(update=changes))

    def labels(self) -> tuple[str, ...] | None:
        if LABELS_FILE not in self.info.files:
            return None
        return tuple(json.loads((self.path / LABELS_FILE).read_bytes()))

    def copy_files(self, folder: Path, *, skip: tuple[str, ...] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in self.info.files.keys() - set(skip):
            shutil.copyfile(self.path / name, folder / name)


def write_labels(folder: Path, labels: tuple[str, ...]) -> None:
    write_atomically(folder / LABELS_FILE, json.dumps(labels, indent=0, ensure_ascii=False))


def write_info(folder: Path, info: BundleInfo) -> None:
    write_atomically(folder / INFO_FILE, info.model_dump_json(indent=2) + "\n")


def seal(folder: Path, info: BundleInfo) -> Bundle:
    """Make a Bundle of `folder` by recording the checksum of every file in it."""
    names = sorted(path.name for path in folder.iterdir() if path.name != INFO_FILE)
    info = info.model_copy(update={"files": {name: file_digest(folder / name) for name in names}})
    write_info(folder, info)
    return Bundle(folder, info)


def open_bundle(folder: Path, shown_as: Path | None = None) -> Bundle:
    """Read a Bundle and verify its files against their checksums."""
    shown_as = shown_as or folder
    info = _read_info(folder / INFO_FILE, shown_as)
    needed = {info.model_file, REFERENCE_FILE, *([TOKENIZER_FILE] if info.text else [])}
    for name in sorted(needed | info.files.keys()):
        if not (folder / name).is_file():
            raise _damaged(shown_as, f"{name} is missing")
        if file_digest(folder / name) != info.files.get(name):
            raise _damaged(shown_as, f"{name} does not match its checksum")
    return Bundle(folder.absolute(), info)


def _read_info(path: Path, folder: Path) -> BundleInfo:
    if not path.is_file():
        raise _damaged(folder, f"{INFO_FILE} is missing")
    if path.stat().st_size > MAX_INFO_BYTES:
        raise _damaged(folder, f"{INFO_FILE} is over the limit of {MAX_INFO_BYTES:,} bytes")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise _damaged(folder, f"{INFO_FILE} is not valid JSON") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"The Bundle {folder} has format version {version}; this toolkit reads up to "
            f"{FORMAT_VERSION}.",
            "Upgrade toolkit.",
        )
    try:
        return BundleInfo.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the document"
        raise _damaged(folder, f"in {INFO_FILE}, {place}: {problem['msg']}") from None


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(
        f"The Bundle {folder} is damaged: {cause}.",
        "Copy it again from its origin, or remake it with `toolkit get model`.",
    )
