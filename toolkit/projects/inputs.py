"""What one model of a project is made from: its arguments, and the checksums of its files."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from toolkit.data import Columns, DatasetSpec, Examples
from toolkit.data.queries import with_query_options
from toolkit.files import value_digest
from toolkit.models.sources.manifests import Entry, entry_for, entry_named
from toolkit.models.spec import COCO, IMAGENET, ModelSpec
from toolkit.processors.preprocess import names_a_file
from toolkit.projects.checksums import checksum_of, checksum_of_files
from toolkit.projects.lock_file import LinkedFiles
from toolkit.projects.project_file import ModelSettings, Project

PATH_KEYS = ("data", "calibration", "weights", "qrels", "candidates")
_FILE_STARTS = (".", "/", "~")


@dataclass(frozen=True)
class ModelInputs:
    project: Project
    name: str

    @property
    def settings(self) -> ModelSettings:
        return self.project.file.models[self.name]

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The files and folders that its keys name, by the key. Each is known to exist."""
        given = self.settings.given()
        texts = {key: given[key] for key in PATH_KEYS if key in given} | description_files(given)
        source = self.settings.source
        # Without the last test, a file in the current folder would pass for one of the project's.
        is_path = source.startswith(_FILE_STARTS) or os.path.lexists(self.project.located(source))
        if not entry_named(source) and (is_path or os.path.lexists(source)):
            texts["source"] = source
        paths = {key: self.project.located(text) for key, text in texts.items()}
        for key, path in paths.items():
            if not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113
                raise self.project.fault(
                    ["models", self.name, key],
                    f"there is no file or folder {texts[key]}.",
                    f"Paths are relative to {self.project.path.parent}.",
                )
        return paths

    @cached_property
    def _entry(self) -> Entry | None:
        source, revision = self.settings.source, self.settings.revision
        return (
            None if "source" in self.paths else entry_named(source) or entry_for(source, revision)
        )

    @cached_property
    def checksums(self) -> dict[str, str]:
        """The checksum of each of `paths`. That of a zoo model covers its manifest."""
        found = {key: checksum_of(path) for key, path in self.paths.items()}
        if entry := self._entry:
            ignored = {"folder", "description", "verified"}
            manifest = entry.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
            names = filter(None, [entry.path, entry.ranges, *description_files(manifest).values()])
            files = (entry.folder / Path(name).expanduser() for name in names)
            found["source"] = value_digest(
                [manifest, [checksum_of(f) for f in files if f.exists()]]
            )
        return dict(sorted(found.items()))

    def model_options(self, commit: str | None) -> dict[str, Any]:
        """Return the arguments that describe the model. `commit` is the lock's, if it holds."""
        given = self.settings.given() | {key: str(path) for key, path in self.paths.items()}
        if self.settings.processor:
            given["processor"] += ":" + self.settings.processor.rpartition(":")[2]
        options = {key: value for key, value in given.items() if key in vars(ModelSpec())}
        return {
            **options,
            "model": self.paths.get("source", self.settings.source),
            "commit": commit,
        }

    def spec(self, commit: str | None) -> ModelSpec:
        return ModelSpec(**self.model_options(commit)).for_inputs(self.paths.get("data"))

    @cached_property
    def data(self) -> DatasetSpec:
        own, paths = self.settings, self.paths
        columns = Columns(
            own.text_column,
            own.text_pair_column,
            own.label_column,
            sheet=own.sheet,
            header=own.header,
            skip_bad_rows=own.skip_bad_rows,
        )
        options = with_query_options(
            own.task_options, own.split, paths.get("qrels"), paths.get("candidates"), own.depth
        )
        return DatasetSpec.of(paths.get("data"), columns, options, own.label_map or None)

    @property
    def calibration(self) -> DatasetSpec | None:
        path = self.paths.get("calibration")
        return DatasetSpec.of(path, self.data.columns) if path else None

    def linked_files(self, read: Iterable[Examples]) -> LinkedFiles | None:
        """Describe the files outside `paths` that the model and these examples refer to."""
        patterns = {self._pattern(own.parent, glob.escape(own.name)) for own in self._weights()}
        covered = [os.path.normpath(path) for path in self.paths.values()]
        for folder, suffix in {kind for examples in read for kind in _kinds_of_files(examples)}:
            if not any(folder.is_relative_to(own) for own in covered):
                patterns.add(self._pattern(folder, f"*{glob.escape(suffix)}"))
        if not patterns:
            return None
        return LinkedFiles(patterns=tuple(sorted(patterns)), checksum=self.checksum_for(patterns))

    def checksum_for(self, patterns: Iterable[str]) -> str:
        folder = self.project.path.parent
        found = (own for pattern in patterns for own in glob.glob(pattern, root_dir=folder))  # noqa: PTH207
        return checksum_of_files(
            folder, filter(os.path.isfile, (f"{folder}/{own}" for own in found))
        )

    def _pattern(self, folder: Path, name: str) -> str:
        return f"{glob.escape(os.path.relpath(folder, self.project.path.parent))}/{name}"

    def _weights(self) -> list[Path]:
        """Return the files in which an ONNX source keeps its weights."""
        from toolkit.graph.onnx_files import external_files

        source = self.paths.get("source")
        is_onnx = source and source.is_file() and source.suffix.lower() == ".onnx"
        return external_files(source) if source and is_onnx else []


def description_files(given: dict[str, Any]) -> dict[str, str]:
    """Return those of the keys that describe a model which name a file."""
    files = {}
    if given.get("labels") not in (None, IMAGENET, COCO):
        files["labels"] = given["labels"]
    if "preprocess" in given and names_a_file(given["preprocess"]):
        files["preprocess"] = given["preprocess"]
    if "processor" in given:
        files["processor"] = given["processor"].rpartition(":")[0] or given["processor"]
    return files


def _kinds_of_files(examples: Examples) -> Iterator[tuple[Path, str]]:
    """Yield the folder and the suffix of each photo, recording, mask and file of YOLO's labels."""
    for own in (*examples.inputs, *examples.gallery, *(examples.labels or ())):
        if isinstance(own, str) and own.startswith("/") and os.path.isfile(own):  # noqa: PTH113
            path = Path(os.path.normpath(own))
            yield path.parent, path.suffix
            if examples.classes:
                before, images, after = f"{path.parent}/".rpartition("/images/")
                yield Path(f"{before}/labels/{after}") if images else path.parent, ".txt"
