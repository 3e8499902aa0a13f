"""The zoo: one TOML manifest for each model."""

import json
import tomllib
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import StringConstraints

from toolkit.bundle import MODEL_FILES, VARIANTS, FileName, Record
from toolkit.files import shipped_folder

FOLDER = shipped_folder("model_zoo")

_SourcePath = Annotated[str, StringConstraints(pattern=r"^(\w+/)?\w[\w.-]*$")]


class RangesFile(Record):
    format_version: Literal[1]
    revision: str
    data: str
    ranges: dict[str, tuple[float, float]]


class Entry(Record):
    format_version: Literal[1]
    name: str
    description: str
    task: str
    license: str
    source: str
    revision: str
    files: dict[_SourcePath, str]
    ranges: FileName | None = None

    def read_ranges(self) -> RangesFile | None:
        if self.ranges is None:
            return None
        return RangesFile.model_validate(json.loads((FOLDER / self.ranges).read_bytes()))

    def to_json(self) -> dict[str, Any]:
        shown = self.model_dump(exclude={"format_version", "files", "ranges"})
        return {**shown, "variants": list(VARIANTS), "formats": list(MODEL_FILES)}


@cache
def entries() -> dict[str, Entry]:
    return {
        path.stem: Entry(name=path.stem, **tomllib.loads(path.read_text(encoding="utf-8")))
        for path in sorted(FOLDER.glob("*.toml"))
    }


def entry_for(source: str, revision: str | None) -> Entry | None:
    """The entry made from this Hub model, at this revision if one is given."""
    matches = (e for e in entries().values() if e.source == source)
    return next((entry for entry in matches if revision in (None, entry.revision)), None)
