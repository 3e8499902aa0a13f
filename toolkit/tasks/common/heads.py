"""How a task's models are exported from Hugging Face checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from toolkit.bundle import TensorSpec, write_labels
from toolkit.bundle.generation import ModelKind


class Head(ABC):
    """The transformers head of a task. Tasks that share a Head object share their exports."""

    # The transformers class that loads the model, such as "AutoModelForQuestionAnswering".
    loader: ClassVar[str]
    # How the names of the architectures that are trained for the task end.
    architectures: ClassVar[tuple[str, ...]]
    # Architectures that are trained for another task, but can do this one too.
    other_architectures: ClassVar[tuple[str, ...]] = ()
    # Parts of the names of weights that a checkpoint may lack.
    optional_weights: ClassVar[tuple[str, ...]] = ()
    # Patterns for the files that are needed beside the model's and the processor's own.
    extra_files: ClassVar[tuple[str, ...]] = ()
    # Raise this when `describe` would say something new, so that stores export their models again.
    version: ClassVar[int] = 0

    def is_trained_for(self, architecture: str, config: Mapping[str, Any]) -> bool:
        return architecture.endswith(self.architectures)

    def fits(self, checkpoint: Path, architecture: str, config: Mapping[str, Any]) -> bool:
        """Whether a checkpoint is for this task. Override it if that takes more than the config."""
        return self.is_trained_for(architecture, config)

    def engine_kind(self, config: Mapping[str, Any]) -> ModelKind | None:
        """Return the kind of a model that runs on an engine, and so is not exported to ONNX."""
        return None

    def files_to_fetch(self, checkpoint: Path) -> tuple[str, ...]:
        """Return those of `extra_files` that a checkpoint from the Hub needs."""
        return self.extra_files

    @abstractmethod
    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        """Return `outputs` and any other BundleInfo fields. Write any labels into `folder`.

        An output that is given no shape gets the one that the model is seen to give.
        """

    def read_output(self, outputs: Any, name: str) -> Any:
        """Return one of the outputs that `describe` lists, from what transformers gives."""
        return outputs[name]


class EngineHead(Head):
    """The head of a task whose models all run on engines."""

    kind: ClassVar[ModelKind]

    def engine_kind(self, config: Mapping[str, Any]) -> ModelKind:
        return self.kind

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        raise ValueError("it runs on an engine, and is not exported to ONNX.")


def float_outputs(**shapes: tuple[int | str, ...]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name=name, dtype="float32", shape=own) for name, own in shapes.items())


def write_config_labels(folder: Path, config: Any) -> None:
    write_labels(folder, tuple(str(config.id2label[index]) for index in range(config.num_labels)))
