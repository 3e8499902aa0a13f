"""The request for an export. This module can be imported without torch and without onnx."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.bundle import MODEL_FILES, TORCHSCRIPT, TORCHSCRIPT_FILE, Bundle, BundleInfo, Source


@dataclass(frozen=True)
class ExportRequest:
    """The Bundle that an export is to make."""

    name: str
    task: str
    source: Source
    model_format: str

    def unsealed(self, folder: Path, fields: dict[str, Any]) -> Bundle:
        """Return the Bundle that is being made in `folder`, which has no checksums yet."""
        is_script = self.model_format == TORCHSCRIPT
        info = BundleInfo(
            name=self.name,
            variant="float",
            format="torch" if is_script else self.model_format,
            model_file=TORCHSCRIPT_FILE if is_script else MODEL_FILES[self.model_format],
            source=self.source,
            task=self.task,
            **fields,
        )
        return Bundle(folder, info)
