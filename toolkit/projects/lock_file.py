"""`toolkit.lock`, which pins what a project's Bundles were made from, and how.

The docstrings of the fields are the descriptions in the JSON Schema.
"""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue

from toolkit.backends import backend_named
from toolkit.bundle import Accuracy, Target, Tuning
from toolkit.bundle.cascade import Stage
from toolkit.bundle.info import PackageName
from toolkit.files import strict_json, write_atomically
from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for
from toolkit.projects.documents import StrictRecord, read_document

MAX_LOCK_BYTES = 64 << 20

# Values below this depth are written on one line each, so that a diff of the lock stays short.
_MAX_INDENTED_DEPTH = 8

_Version = Annotated[str, Field(pattern=r"^[0-9][0-9a-z.!+]*$")]
Checksum = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class LockedAccuracy(Accuracy, StrictRecord):
    """What the Bundle lost against its source, in points, and on which data."""


class LockedTuning(Tuning, StrictRecord):
    """The settings that the search chose. `evidence` is its whole Result."""


class LockedStage(Stage, StrictRecord):
    """The rule by which an early stage of a cascade answers."""


class LockedCpu(StrictRecord):
    """The CPU that a Bundle was made for, with the features that decide how it is made."""

    name: str
    wide_sums: bool = False
    """Whether int8 can have 8-bit weights, which takes VNNI on x86."""
    bf16: bool = False

    @classmethod
    def of(cls, cpu: Machine, *others: Machine) -> Self:
        """Describe `cpu`, with only the features that the `others` have too."""

        def all_have(use: Use) -> bool:
            return all(any(flag in own for flag in flags_for(use)) for own in (cpu, *others))

        return cls(name=cpu.name, wide_sums=all_have(Use.WIDE_SUMS), bf16=all_have(Use.BF16))

    def has_all_of(self, other: "LockedCpu") -> bool:
        return self.wide_sums >= other.wide_sums and self.bf16 >= other.bf16

    def as_machine(self) -> Machine:
        """Return a Machine for which Steps make what they made for this CPU."""
        uses = {Use.WIDE_SUMS: self.wide_sums, Use.BF16: self.bf16}
        features = tuple(flag for use in uses if uses[use] for flag in flags_for(use))
        return Machine(arch="x86_64", microarch=self.name, features=features)


class LockedBundle(StrictRecord):
    """One Bundle of a model, with all that is needed to make it again and to check it."""

    targets: tuple[str, ...] = ()
    """The project's targets that it serves."""
    made_by: Literal["tune", "get"]
    cpu: LockedCpu | None = None
    """Null for a model that is made alike for every CPU."""
    needs: tuple[str, ...] = ()
    """A CPU needs one of these features to run it, if there are any."""
    variant: str
    format: str
    backend: str
    recipe: tuple[dict[str, JsonValue], ...] = ()
    """The steps that make it, as in bundle.json."""
    stages: tuple[LockedStage, ...] = ()
    prompt_lookup: bool = False
    checksum: Checksum
    model_checksum: Checksum
    """The checksum of its files, without the reference outputs, which differ between CPUs."""
    packages: dict[str, str] = Field(default={})
    """The versions of the packages that made it and ran it."""
    accuracy: LockedAccuracy | None = None
    tuning: LockedTuning | None = None

    def why_not_on(self, cpu: Machine) -> str | None:
        """Explain why it cannot give right answers on `cpu`, or return None if it can."""
        if not Target(name=cpu.name, any_features=self.needs).suits(cpu.features):
            return f"It needs one of {', '.join(self.needs)}, and {cpu.name} has none."
        return backend_named(self.backend).build.unsuited(cpu)


class LinkedFiles(StrictRecord):
    """Files that the model or its data refers to, such as the images in a list."""

    patterns: tuple[str, ...]
    checksum: Checksum


class LockedModel(StrictRecord):
    settings: dict[str, JsonValue]
    """The model's keys in the project file, without those that have their defaults."""
    revision: str | None = None
    """The source's commit on the Hugging Face Hub."""
    checksums: dict[str, Checksum] = Field(default={})
    """The SHA-256 of each file or folder that a key names, by the key."""
    linked: LinkedFiles | None = None
    bundles: Annotated[tuple[LockedBundle, ...], Field(min_length=1)]


class LockedImage(StrictRecord):
    settings: dict[str, JsonValue]
    """The keys of [image] that decide which packages it has."""
    packages: dict[PackageName, _Version] = Field(default={})
    """The version of every Python package in the image, if all its platforms have the same."""


class Lock(StrictRecord):
    """What `toolkit apply` found for a project. Commit it, and do not edit it."""

    format_version: Literal[1] = 1
    toolkit_version: str = ""
    packages: dict[str, str] = Field(default={})
    """The versions of toolkit's main dependencies when a model was last locked."""
    targets: dict[str, Checksum] = Field(default={})
    """A checksum of each target's name and features."""
    models: dict[str, LockedModel]
    image: LockedImage | None = None


def read_lock(path: Path) -> Lock | None:
    if not path.exists():
        return None
    remedy = "Restore it from version control, or delete it and run `toolkit apply`."
    return read_document(path, Lock, json.loads, MAX_LOCK_BYTES, remedy)


def write_lock(path: Path, lock: Lock) -> None:
    write_atomically(path, _formatted(lock.model_dump(mode="json"), 0) + "\n")


def _formatted(value: Any, depth: int) -> str:
    """Write JSON with indentation, but keep each list of numbers or texts on one line."""
    is_table = isinstance(value, dict) and value
    is_list = isinstance(value, list) and any(isinstance(own, dict) for own in value)
    if not (is_table or is_list) or depth >= _MAX_INDENTED_DEPTH:
        return strict_json(value)
    items = value.items() if is_table else ((None, own) for own in value)
    lines = (
        f"{'  ' * (depth + 1)}{f'{json.dumps(key)}: ' if is_table else ''}"
        + _formatted(own, depth + 1)
        for key, own in items
    )
    opening, closing = ("{", "}") if is_table else ("[", "]")
    return f"{opening}\n" + ",\n".join(lines) + f"\n{'  ' * depth}{closing}"
