"""`toolkit.toml`, which names a project's models, its target CPUs and its image.

The docstrings of the fields are the descriptions in the JSON Schema.
"""

import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from toolkit.data.text_files import read_text
from toolkit.durations import DURATION, seconds_in
from toolkit.errors import InputError
from toolkit.projects.documents import KeyFault, StrictRecord, line_of, read_document
from toolkit.techniques import ASKED_VARIANTS

PROJECT_FILE = "toolkit.toml"
MAX_PROJECT_BYTES = 1 << 20
MODEL_NAME = "^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"

# The keys that only a search uses, those that only a fixed variant does, and the limits on loss.
SEARCH_KEYS = ("max_changed", "goal", "max_p99_ms", "budget", "cascade", "seed")
VARIANT_KEYS = ("recipe", "prune", "prune_by", "recover", "student")
_LIMIT_KEYS = ("max_drop", "max_changed", "strict")


def _checked(is_right: Callable[[Any], object], wanted: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if not (isinstance(value, str) and is_right(value)):
            raise ValueError(f"it should be {wanted}")
        return value

    return BeforeValidator(check)


def _without_repeats(items: list[str]) -> list[str]:
    return list(dict.fromkeys(items))


Text = Annotated[str, _checked(lambda own: own and "\0" not in own, "a text that is not empty")]
Texts = Annotated[list[Text], AfterValidator(_without_repeats)]
Duration = Annotated[
    str,
    _checked(seconds_in, 'a time with a unit, such as "90s" or "15m"'),
    Field(json_schema_extra={"pattern": DURATION}),
]
_ModelName = Annotated[
    str,
    _checked(
        lambda own: re.fullmatch(MODEL_NAME, own),
        "a name of letters, digits, dots, hyphens and underscores",
    ),
]


class ModelSettings(StrictRecord):
    """One model. Each key means what the option of `tune` or `get` with its name does."""

    source: Text
    """A zoo name, a Hugging Face id, or a path."""
    revision: Text | None = None
    """A Hugging Face model's commit, tag or branch. The lock pins the commit."""
    data: Text | None = None
    """Typical inputs, best with labels, to tune and to gate the model on."""
    calibration: Text | None = None
    """Unlabelled inputs to calibrate and to train on."""

    max_drop: Annotated[float, Field(ge=0)] | None = None
    """The points of accuracy that may be lost. Default: 1, or `max_changed`."""
    max_changed: Annotated[float, Field(gt=0, lt=100)] | None = None
    """The percentage of answers that may differ from the source's, with 95% confidence."""
    strict: bool = False
    """Whether `max_drop` applies to the upper end of the drop's 95% interval."""
    goal: Literal["latency", "throughput"] = "latency"
    max_p99_ms: PositiveFloat | None = None
    """A limit on the 99th percentile of latency."""
    budget: Duration = "15m"
    """The most time that one search may take."""
    backends: Texts = Field(default=[])
    """The backends to try. With `variant`, the one to use."""
    cascade: bool = True
    """Whether the search tries cascades."""
    seed: int = 0
    """The seed for splitting the data."""

    variant: Literal[ASKED_VARIANTS] | None = None  # type: ignore[valid-type]
    """Make this variant, with no search. It is gated on `data`, if there is any."""
    recipe: Literal["plain", "fitted", "static"] | None = None
    prune: Annotated[float, Field(gt=0, lt=1)] | None = None
    prune_by: Literal["weights", "positions"] | None = None
    recover: Duration | None = None
    student: Literal["recurrent", "pooled"] | None = None

    file: Text | None = None
    task: Text | None = None
    labels: Text | None = None
    input_name: Text | None = None
    output_name: Text | None = None
    output_kinds: dict[str, Text] = Field(default={})
    shapes: dict[str, list[PositiveInt]] = Field(default={})
    preprocess: Text | None = None
    max_length: PositiveInt | None = None
    box_format: Text | None = None
    processor: Text | None = None
    weights: Text | None = None
    features: PositiveInt | None = None
    pooling: Text | None = None
    normalize: bool | None = None
    prompt: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    dimensions: PositiveInt | None = None
    trust_pickle: bool = False
    """Allow a pickled model, although loading it can run any code."""
    trust_code: bool = False
    """Allow a Bundle or a zoo entry that brings a processor in Python."""

    text_column: Text | None = None
    text_pair_column: Text | None = None
    label_column: Text | None = None
    label_map: dict[str, str] = Field(default={})
    sheet: Text | None = None
    header: bool | None = None
    skip_bad_rows: bool = False
    split: Text | None = None
    qrels: Text | None = None
    candidates: Text | None = None
    depth: PositiveInt | None = None
    task_options: dict[str, JsonValue] = Field(default={})

    @model_validator(mode="after")
    def _uses_every_key(self) -> Self:
        for key in self.given():
            if key in _LIMIT_KEYS and not self.data:
                cause = f"{key} cannot be checked, as the model has no data."
                raise KeyFault(key, cause, f"Add data, or leave out {key}.")
            if key in SEARCH_KEYS and self.variant:
                cause = f"{key} is for a search, and variant turns the search off."
                raise KeyFault(key, cause, "Leave out one of them.")
            if key in VARIANT_KEYS and not self.variant:
                cause = f"{key} is for a fixed variant, and a search chooses it by itself."
                raise KeyFault(key, cause, f"Add variant, or leave out {key}.")
        if self.variant and self.backends[1:]:
            raise KeyFault("backends", "A fixed variant runs on one backend.", "Name only one.")
        return self

    def given(self) -> dict[str, Any]:
        """Return the keys that do not have their default values."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def allowed_drop(self) -> float:
        return (self.max_changed or 1.0) if self.max_drop is None else self.max_drop


class ImageSettings(StrictRecord):
    """The one image that holds all the models, for all the targets."""

    tags: Texts = Field(default=[])
    """The image's names, such as registry.example.com/team/models:1."""
    base_image: Text | None = None
    """The image to build on. Default: TOOLKIT_BASE_IMAGE, or the slim Python image."""
    packages: Texts = Field(default=[])
    """Further Python packages, as pip names them."""
    requirements: Text | None = None
    """A file of further packages."""
    sbom: Text | None = None
    """The file to write a CycloneDX bill of materials to."""
    with_parquet: bool = False
    """Whether the image can read and write Parquet."""


class ProjectFile(StrictRecord):
    """A toolkit project. Its paths are relative to the folder that holds this file."""

    format_version: Literal[1] = 1
    targets: Texts = Field(default=[])
    """The CPUs to serve on, as names such as zen4 or paths of captures. Default: this machine's."""
    models: dict[_ModelName, ModelSettings] = Field(
        min_length=1, max_length=100, json_schema_extra={"propertyNames": {"pattern": MODEL_NAME}}
    )
    """The models, by the names that they are served under."""
    image: ImageSettings | None = None


@dataclass(frozen=True)
class Project:
    path: Path
    file: ProjectFile

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    def located(self, text: str) -> Path:
        """Return the path that a value of the file stands for."""
        return self.path.parent / os.path.expanduser(text)  # noqa: PTH111  (it never raises)

    def capture(self, target: str) -> str:
        """Return a target as `detect` takes it: a path in the project, or else a CPU's name."""
        is_path = "/" in target or os.path.lexists(self.located(target)) or os.path.lexists(target)
        return str(self.located(target)) if is_path else target

    def fault(self, place: list[str], cause: str, hint: str) -> InputError:
        """Return the error for a key whose value turned out to be wrong."""
        line = self.path.exists() and line_of(place, read_text(self.path), tomllib.loads)
        return InputError(f"{self.path}{f', line {line}' if line else ''}: {cause}", hint)


def project_at(given: object) -> Path | None:
    """Return the project file that an argument names, or None if it names something else."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        return None
    path = Path(given)
    if os.path.isfile(path / PROJECT_FILE):  # noqa: PTH113  (it never raises)
        return path / PROJECT_FILE
    return path if path.suffix == ".toml" else None


def read_project(given: str | os.PathLike[str] | None) -> Project:
    """Read a project from its file or its folder, by default the current one."""
    path = project_at(given or ".") or Path(given or ".")
    if not path.is_file() or path.suffix != ".toml":
        cause = f"There is no project file {path}."
        if path.is_dir():
            cause = f"There is no {PROJECT_FILE} in {path.absolute()}."
        raise InputError(cause, "Write one with `toolkit init MODEL...`, or give a project's path.")
    return Project(path.absolute(), read_project_file(path))


def read_project_file(path: Path) -> ProjectFile:
    remedy = "Correct it. docs/projects.md describes every key."
    return read_document(path, ProjectFile, tomllib.loads, MAX_PROJECT_BYTES, remedy)
