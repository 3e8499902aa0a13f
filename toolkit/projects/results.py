"""What `toolkit apply` did, or would do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from toolkit.bundle import Accuracy
from toolkit.projects.applied import GateState

Action = Literal["none", "tune", "get", "remake", "relock", "remove", "build"]


@dataclass(frozen=True, kw_only=True)
class AppliedBundle:
    targets: tuple[str, ...]
    variant: str
    backend: str
    # These are None in a dry run, for a Bundle that is not in the store.
    path: Path | None = None
    checksum: str | None = None
    identical: bool | None = None
    gate: GateState | None = None
    accuracy: Accuracy | None = None
    notes: tuple[str, ...] = ()
    runs_here: bool


@dataclass(frozen=True, kw_only=True)
class AppliedModel:
    name: str
    action: Action
    reasons: tuple[str, ...] = ()
    bundles: tuple[AppliedBundle, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AppliedImage:
    action: Action
    reasons: tuple[str, ...] = ()
    # What `build` returned, now or when the image was last built.
    build: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ApplyResult:
    project: Path
    lock: Path
    dry_run: bool
    locked: bool
    # Whether there was anything to do, and whether that changes the lock.
    changed: bool
    lock_changed: bool
    models: tuple[AppliedModel, ...]
    image: AppliedImage | None = None

    def to_json(self) -> dict[str, Any]:
        return dict(TypeAdapter(ApplyResult).dump_python(self, mode="json"))
