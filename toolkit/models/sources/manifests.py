"""The zoo: one TOML manifest for each model, in toolkit's own folder or one in TOOLKIT_ZOO."""

import json
import os
import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from toolkit import progress
from toolkit.backends import engines_for
from toolkit.bundle import Bundle, FileName, ImageSettings, Record
from toolkit.bundle.generation import ModelKind
from toolkit.data.text_files import read_text
from toolkit.errors import InputError, first_words
from toolkit.files import shipped_folder
from toolkit.techniques import ASKED_VARIANTS, ONNX_VARIANTS

FOLDER = shipped_folder("model_zoo")
MAX_MANIFEST_BYTES = 1 << 20

_SourcePath = Annotated[str, StringConstraints(pattern=r"^(\w+/)?\w[\w.-]*$")]
_LISTED = {"name", "description", "task", "license", "source", "revision", "verified"}


class RangesFile(Record):
    """Activation ranges that come with a zoo model, so that int8 needs no calibration data."""

    format_version: Literal[1]
    revision: str
    data: str
    ranges: dict[str, tuple[float, float]]


class Entry(Record):
    """A model in the zoo, as its manifest describes it."""

    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1] = 1
    name: str
    # The folder of the manifest, which its paths are relative to.
    folder: Path
    description: str = ""
    task: str | None = None
    license: str | None = None
    # Whether the entry has been tested with its real weights.
    verified: bool = True

    # A Hugging Face id. With `files` and their checksums, it is pinned.
    source: str | None = None
    revision: str | None = None
    # The ONNX file to take from the repository or the folder.
    file: str | None = None
    files: dict[_SourcePath, str] = Field(default_factory=dict)
    # For a pinned model that an engine runs: its kind, and its config.json's name for its
    # architecture, which decides the default engine.
    generates: ModelKind | None = None
    model_type: str | None = None
    # A RangesFile. Only the entries that come with toolkit can have one.
    ranges: FileName | None = None
    # One of toolkit's own networks, for weights that transformers cannot load.
    architecture: Literal["inception-v3", "vgg16", "reid-resnet50"] | None = None
    image: ImageSettings | None = None

    # Or a scikit-learn class, which is fitted to `rows` synthetic rows.
    estimator: str | None = None
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    rows: PositiveInt = 10_000

    # Or any file or folder that MODEL could name.
    path: str | None = None

    # The options that describe a model.
    labels: str | None = None
    preprocess: str | None = None
    input_name: str | None = None
    output_name: str | None = None
    shapes: dict[str, tuple[PositiveInt, ...]] = Field(default_factory=dict)
    max_length: PositiveInt | None = None
    output_kinds: dict[str, str] = Field(default_factory=dict)
    pooling: str | None = None
    normalize: bool | None = None
    prompt: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    dimensions: PositiveInt | None = None
    box_format: str | None = None
    processor: str | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(map(bool, (self.source or self.architecture, self.estimator, self.path))) != 1:
            raise ValueError("it needs one of source, path and estimator")
        if self.files and not (self.revision and self.task):
            raise ValueError("pinned files need a revision and a task")
        if self.files and self.file:
            raise ValueError("with `file`, pin the model by its revision alone")
        if self.architecture and not (self.image and self.task):
            raise ValueError("an architecture needs an image recipe and a task")
        return self

    def read_ranges(self) -> RangesFile | None:
        if self.ranges is None:
            return None
        return RangesFile.model_validate(json.loads((self.folder / self.ranges).read_bytes()))

    def _variants(self) -> list[str]:
        if self.generates:
            engines = engines_for(self.generates, self.model_type)
            return list(dict.fromkeys(name for own in engines for name in own.variants))
        has_students = self.task == "text-classification"
        names = (name for name in ASKED_VARIANTS if name in ONNX_VARIANTS)
        return [name for name in names if has_students or "distilled" not in name]

    def to_json(self) -> dict[str, Any]:
        formats = ["onnx", "sklearn"] if self.estimator else ["onnx", "torch", "tensorflow"]
        if self.generates:
            formats = [own.format for own in engines_for(self.generates, self.model_type)]
        return {
            **self.model_dump(include=_LISTED),
            "variants": ["float"] if self.estimator else self._variants(),
            "formats": ["onnx"] if self.path else formats,
            "needs_weights": bool(self.architecture and not self.source),
        }


def _manifests() -> dict[str, Path]:
    """Return the manifests by name. As on PATH the first folder wins, and toolkit's comes last."""
    names = os.environ.get("TOOLKIT_ZOO", "").split(os.pathsep)
    folders = [Path(name).expanduser() for name in names if name]
    if missing := next((folder for folder in folders if not folder.is_dir()), None):
        raise InputError(f"TOOLKIT_ZOO names {missing}, which is not a folder.", "Fix or unset it.")
    return {
        path.stem: path for folder in (FOLDER, *folders[::-1]) for path in folder.glob("*.toml")
    }


def entry_named(name: str) -> Entry | None:
    path = _manifests().get(name)
    return _read_manifest(path) if path else None


def entries() -> dict[str, Entry]:
    """Return the zoo's entries. A manifest that cannot be read is left out, with a warning."""
    found = {}
    for name, path in sorted(_manifests().items()):
        try:
            found[name] = _read_manifest(path)
        except InputError as error:
            progress.warn(error.message)
    return found


def _read_manifest(path: Path) -> Entry:
    try:
        if path.is_file() and path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is over the limit of {MAX_MANIFEST_BYTES:,} bytes")
        fields = tomllib.loads(read_text(path))
        return Entry.model_validate({**fields, "name": path.stem, "folder": path.parent.absolute()})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join(
            [*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")]
        )
    except (ValueError, RecursionError) as error:
        cause = first_words(error)
    raise InputError(f"The manifest {path} cannot be used: {cause}.", "Fix it, or remove it.")


@cache
def _built_in_entries() -> list[Entry]:
    return list(map(_read_manifest, sorted(FOLDER.glob("*.toml"))))


def entry_for(source: str, revision: str | None) -> Entry | None:
    """Return the built-in entry that pins this Hub model, at this revision if one is given."""
    matches = (e for e in _built_in_entries() if e.source == source and e.files)
    return next((entry for entry in matches if revision in (None, entry.revision)), None)


def shipped_ranges(bundle: Bundle) -> RangesFile | None:
    """Return the activation ranges that the zoo has for this model, if it has any."""
    source = bundle.info.source
    entry = entry_for(source.name, source.revision) if source.revision else None
    return entry.read_ranges() if entry else None
