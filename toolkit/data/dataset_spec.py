"""The record that says where a data set is and how to read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.data.columns import Columns


@dataclass(frozen=True)
class DatasetSpec:
    """A data set as the user named it, to score, calibrate or profile on."""

    # A file or a folder, spelt as it was given. It is None if the user gave no data.
    source: str | None = None
    columns: Columns = field(default_factory=Columns)
    task_options: Mapping[str, Any] = field(default_factory=dict)
    label_map: Mapping[str, str] | None = None
    # The most examples to draw.
    limit: int | None = None

    @classmethod
    def of(
        cls,
        source: str | Path | None,
        columns: Columns | None = None,
        task_options: Mapping[str, Any] | None = None,
        label_map: Mapping[str, str] | None = None,
        limit: int | None = None,
    ) -> "DatasetSpec":
        """Build the record from a public function's arguments, any of which may be None."""
        text = None if source is None else str(source)
        return cls(text, columns or Columns(), dict(task_options or {}), label_map, limit)

    @property
    def path(self) -> Path:
        assert self.source is not None
        return Path(self.source)

    @property
    def short_name(self) -> str:
        """The file and its folder, which name the data in a Bundle without giving its location."""
        return "/".join(self.path.resolve().parts[-2:])

    @property
    def names_labels(self) -> bool:
        """Whether the options show that the user expects the data to have labels."""
        return bool(self.label_map or self.columns.label)
