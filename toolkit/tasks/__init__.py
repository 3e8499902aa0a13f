"""One file for each task: how its data is read and prepared. Every command shares them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from toolkit.backends import Tensors
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples
from toolkit.errors import InputError, suggest
from toolkit.tasks.image_classification import ImageClassification
from toolkit.tasks.text_classification import TextClassification


class Task(Protocol):
    # Each metric's name, and how many of the best classes count as right. The first is the gate.
    metrics: ClassVar[dict[str, int]]

    # Whether any examples can share a batch of any size.
    can_batch: bool

    def __init__(self, bundle: Bundle) -> None: ...

    @staticmethod
    def read(path: Path, columns: Columns) -> Examples:
        """List a data set."""

    @staticmethod
    def from_arguments(arguments: Sequence[str], columns: Columns) -> Examples:
        """Understand the inputs of `toolkit run`."""

    def batches(self, examples: Examples, size: int) -> Iterator[tuple[Sequence[int], Tensors]]:
        """Model-ready batches, each with the positions of its rows among the examples."""

    def singly(self, examples: Examples) -> Iterator[Tensors]:
        """Each example as a batch of its own, in order."""

    def together(self, examples: Examples) -> Tensors:
        """All of them as one batch, in order."""

    def reference_inputs(self) -> list[Tensors]:
        """Made-up inputs of several shapes. The first is one row without padding."""


TASKS: dict[str, type[Task]] = {
    "image-classification": ImageClassification,
    "text-classification": TextClassification,
}
_ALIASES = {"sentiment-analysis": "text-classification"}


def task_name(name: str) -> str:
    name = _ALIASES.get(name, name)
    if name not in TASKS:
        raise InputError(f"There is no task named {name!r}.", suggest(name, [*TASKS, *_ALIASES]))
    return name


def task_of(bundle: Bundle) -> Task:
    if bundle.info.task is None:
        raise InputError(
            f"It is not known how to prepare data for {bundle.info.name}.",
            "Give --task and --preprocess (and --labels for the names of its classes).",
        )
    return TASKS[task_name(bundle.info.task)](bundle)
