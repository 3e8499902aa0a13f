"""A Bundle's folder: sealing it with checksums, and opening it again."""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from toolkit.bundle.info import (
    FORMAT_VERSION,
    INFO_FILE,
    LABELS_FILE,
    MAIN_COMPONENT,
    MAX_INFO_BYTES,
    MODEL_FILES,
    PATH_PATTERN,
    PROCESSOR_FILE,
    REFERENCE_FILE,
    SAVED_MODEL_FILE,
    TOKENIZER_FILE,
    BundleInfo,
    Component,
)
from toolkit.errors import InputError, Unsupported, suggest
from toolkit.files import file_digest, value_digest, write_atomically

# These say how a Bundle was stored, made or measured, or what loads it, not what it computes.
_NOT_IN_CHECKSUM = {"format_version", "recipe", "accuracy", "tuning"}
_NOT_IN_CHECKSUM |= {"opset", "oldest_runtime", "libraries"}


@dataclass(frozen=True)
class Bundle:
    """A Bundle's folder, and the description that was read from it."""

    path: Path
    info: BundleInfo

    @property
    def model_path(self) -> Path:
        return self.path / self.info.model_file

    @property
    def checksum(self) -> str:
        """Identifies what the Bundle computes; evidence added later leaves it unchanged."""
        return value_digest(
            self.info.model_dump(mode="json", exclude=_NOT_IN_CHECKSUM, exclude_defaults=True)
        )

    @property
    def size_bytes(self) -> int:
        """The size of the model and what feeds it, without the reference outputs."""
        names = {INFO_FILE, *self.info.files} - {REFERENCE_FILE}
        return sum((self.path / name).stat().st_size for name in names)

    def at(self, path: Path) -> "Bundle":
        """Return the same Bundle under another path, such as its path inside a container."""
        return Bundle(path, self.info)

    def component(self, name: str) -> "Bundle":
        """Return a component as a Bundle of its own, which a backend can load."""
        info = self.info
        if name == MAIN_COMPONENT:
            return self
        if name not in info.components:
            raise InputError(
                f"{info.name} has no component named {name!r}.",
                suggest(name, [MAIN_COMPONENT, *info.components]),
            )
        files = {path.partition("/")[2]: digest for path, digest in info.files_of(name).items()}
        fields = dict(info.components[name])
        own = BundleInfo(name=f"{info.name} {name}", source=info.source, files=files, **fields)
        return Bundle(self.path / name, own.needing(info.oldest_runtime.get("onnxruntime"), None))

    def last_stage(self) -> "Bundle":
        """Return a cascade's main model alone."""
        return Bundle(self.path, self.info.model_copy(update={"cascade": None}))

    def worst_case(self) -> "Bundle":
        """Return a cascade that takes every input through every stage. Any other model stays."""
        cascade = self.info.cascade and self.info.cascade.never_answering_early()
        return Bundle(self.path, self.info.model_copy(update={"cascade": cascade}))

    def with_components(self, folder: Path, components: Mapping[str, "Bundle"]) -> "Bundle":
        """Write into `folder` a Bundle that has the main graphs of `components` beside its own."""
        self.copy_files(folder)
        described = {
            name: Component.model_validate(part.info, from_attributes=True)
            for name, part in components.items()
        }
        fields = dict(self.info, components=self.info.components | described)
        info = BundleInfo.model_validate(fields)
        for name, part in components.items():
            kept = {*part.info.files_of(part.info.model_file), REFERENCE_FILE}
            part.copy_files(folder / name, skip=part.info.files.keys() - kept)
        return seal(folder, info)

    def changed_to(self, variant: str) -> BundleInfo:
        """The description of a variant that is made from this one. No evidence carries over."""
        parent = self.info.parent or self.info.model_digest
        changes = {"variant": variant, "parent": parent, "accuracy": None, "tuning": None}
        return self.info.model_copy(update=changes)

    def converted(self, folder: Path, model_format: str, **changes: Any) -> "Bundle":
        """Start this model in another format: `folder` gets all but the model's own files."""
        if self.info.cascade:
            raise Unsupported(
                f"{self.info.name} is a cascade, which has no {model_format} format.",
                "Keep it as ONNX, or tune it with --no-cascade.",
            )
        self.copy_files(folder, skip=(self.info.model_file, SAVED_MODEL_FILE))
        changes |= {"format": model_format, "model_file": MODEL_FILES[model_format]}
        changes |= {"accuracy": None, "tuning": None, "savings": ()}
        return Bundle(folder, self.info.model_copy(update=changes))

    def labels(self) -> tuple[str, ...] | None:
        if LABELS_FILE not in self.info.files:
            return None
        return tuple(json.loads((self.path / LABELS_FILE).read_bytes()))

    def copy_files(self, folder: Path, *, skip: Collection[str] = ()) -> None:
        """Copy all but `bundle.json`. A graph that is skipped takes its weights with it."""
        folder.mkdir(parents=True, exist_ok=True)
        skipped = {path for name in skip for path in self.info.files_of(name)}
        for name in self.info.files.keys() - skipped:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path / name, folder / name)


def write_labels(folder: Path, labels: tuple[str, ...]) -> None:
    write_atomically(folder / LABELS_FILE, json.dumps(labels, indent=0, ensure_ascii=False))


def write_info(folder: Path, info: BundleInfo) -> None:
    write_atomically(folder / INFO_FILE, info.model_dump_json(indent=2) + "\n")


def seal(folder: Path, info: BundleInfo) -> Bundle:
    """Make a Bundle of `folder` by recording the checksum of every file in it."""
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    if odd := [name for name in names if not re.fullmatch(PATH_PATTERN, name)]:
        raise InputError(
            f"A Bundle cannot hold a file named {min(odd)!r}.",
            "Use letters, digits, dots, hyphens and underscores, no leading dot, and at most "
            "seven levels of folders.",
        )
    files = {name: file_digest(folder / name) for name in sorted(names - {INFO_FILE})}
    graphs = info.onnx_files
    if not graphs or any(files.get(name) != info.files.get(name) for name in graphs):
        info = info.needing(None, None)
    info = info.model_copy(update={"files": files, "format_version": FORMAT_VERSION})
    write_info(folder, info)
    return Bundle(folder, info)


def open_bundle(folder: Path, shown_as: Path | None = None) -> Bundle:
    """Read a Bundle and verify its files against their checksums."""
    shown_as = shown_as or folder
    info = _read_info(folder / INFO_FILE, shown_as)
    needed = [info.model_file, REFERENCE_FILE]
    if info.text:
        needed.append(TOKENIZER_FILE)
    if info.processor:
        needed.append(PROCESSOR_FILE)
    for name, component in info.components.items():
        needed += [f"{name}/{component.model_file}", f"{name}/{REFERENCE_FILE}"]
    # A model that is a folder has no checksum of its own; its files have.
    folders = {str(parent) for name in info.files for parent in PurePosixPath(name).parents}
    for name in sorted({*needed, *info.files} - folders):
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
