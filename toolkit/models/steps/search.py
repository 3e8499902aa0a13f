"""Steps that make a search model read less of its documents. They change no weight."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.bundle import Bundle, Pooling, seal
from toolkit.bundle.cascade import Rescoring
from toolkit.models.steps.step import Step, StepContext


@dataclass(frozen=True)
class Shorten(Step):
    """Make an embedding of only the first tokens of a text."""

    name, technique = "shorten", "pruned"

    tokens: int

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        pooling = (bundle.info.pooling or Pooling()).model_copy(update={"max_length": self.tokens})
        return _copy_with(bundle, folder, pooling=pooling)


@dataclass(frozen=True)
class Rescore(Step):
    """Make a reranker a cascade. Its fields are those of Rescoring."""

    name, technique = "rescore", "cascade"

    tokens: int
    count: int
    depth: int

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        return _copy_with(bundle, folder, rescoring=Rescoring(**vars(self)))


def _copy_with(bundle: Bundle, folder: Path, **changes: Any) -> Bundle:
    bundle.copy_files(folder)
    return seal(folder, bundle.changed_to(bundle.info.variant).model_copy(update=changes))
