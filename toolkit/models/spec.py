"""The record that says which model is meant, and what the user says about it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit import progress
from toolkit.bundle import INFO_FILE, open_bundle
from toolkit.convert.describe import Description
from toolkit.data import holds_arrays
from toolkit.errors import flag_for
from toolkit.files import PACKAGE, home, write_atomically
from toolkit.models.sources.checkpoints import imagenet_names
from toolkit.models.sources.estimators import Estimator
from toolkit.models.sources.manifests import entry_named
from toolkit.models.sources.model_files import SUFFIXES
from toolkit.models.sources.tokenizer_files import as_tokenizer_json
from toolkit.processors.preprocess import names_a_file

ModelName = str | os.PathLike[str] | Estimator

# The values of --labels that stand for ImageNet's thousand class names, and for COCO's eighty.
IMAGENET, COCO = "imagenet", "coco"


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Description):
    """A MODEL argument, with the options that choose among its versions and describe it."""

    # A zoo name, a path, a Hugging Face id or an estimator. Some commands can do without one.
    model: ModelName | None = None
    revision: str | None = None
    # The Hub's commit that the revision stood for when a project was locked.
    commit: str | None = None
    # One of the ONNX files in a Hugging Face repository or folder.
    file: str | None = None
    trust_pickle: bool = False
    # Whether a Bundle or a zoo entry may bring a processor, which is code.
    trust_code: bool = False
    # For a zoo entry: a checkpoint in place of its own, or an estimator's number of columns.
    weights: str | Path | None = None
    features: int | None = None

    def description(self) -> Description:
        """Return only the options that describe the model."""
        given = {name: getattr(self, name) for name in vars(Description())}
        if self.labels == IMAGENET and not Path(IMAGENET).is_file():
            given["labels"] = file = home() / "downloads" / "imagenet-names.txt"
            if not file.is_file():
                write_atomically(file, "\n".join(imagenet_names()))
        if self.labels == COCO and not Path(COCO).is_file():
            given["labels"] = PACKAGE / "data" / "coco_names.txt"
        if self.preprocess and names_a_file(self.preprocess):
            given["preprocess"] = as_tokenizer_json(self.preprocess)
        return Description(**given).with_implied_task()

    def for_inputs(self, *paths: object) -> "ModelSpec":
        """Return the spec for running the model on these inputs, which may be ready-made arrays."""
        named = (Path(str(own)) for own in paths if own and os.path.exists(str(own)))  # noqa: PTH110
        return replace(self, has_array_inputs=True) if any(map(holds_arrays, named)) else self

    def beside(self, baseline: ModelName | None) -> "ModelSpec":
        """Return the spec of a model that has this baseline.

        A pruned Bundle may take smaller images than its source, so --preprocess is for the file.
        """
        if not (self.preprocess and _is_file_name(baseline)):
            return self
        is_bundle = ((folder := Path(str(self.model))) / INFO_FILE).is_file()
        if is_bundle and (info := open_bundle(folder).info).image and "pruned" in info.variant:
            return replace(self, preprocess=None)
        return self

    def for_baseline(self, model: ModelName) -> "ModelSpec":
        """Return the spec of a baseline. A bare file is described as this model is.

        Any baseline gets the same options for its embedding.
        """
        if _is_file_name(model):
            return replace(self, model=model, file=None, weights=None, features=None)
        if self.embedding:
            flags = ", ".join(map(flag_for, self.embedding))
            progress.note(f"The baseline gets {flags} too.")
        spec = ModelSpec(
            model=model,
            trust_pickle=self.trust_pickle,
            trust_code=self.trust_code,
            **self.embedding,
        )
        if isinstance(model, str) and (entry := entry_named(model)):
            if entry.estimator:
                return replace(spec, features=self.features)
            return replace(spec, weights=self.weights)
        return spec


def _is_file_name(model: ModelName | None) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in SUFFIXES
