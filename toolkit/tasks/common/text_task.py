"""What the tasks that read text share."""

from abc import abstractmethod
from typing import ClassVar, Literal

from pydantic import Field

from toolkit.data import Examples
from toolkit.processors.base import Processor
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import TextProcessor
from toolkit.tasks.common.task import Options, Prediction, Task


class TruncationOptions(Options):
    """A text is always truncated to what the model takes, and padding changes no answer."""

    max_length: int | None = Field(None, ge=4)
    truncation: (
        bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None
    ) = None
    padding: bool | str | None = None


class TextTask(Task):
    processor_type: ClassVar[type[Processor]] = TextProcessor
    processor: TextProcessor

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        return [found for part in examples.pieces() for found in self.predict_part(runner, part)]

    @abstractmethod
    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        """Predict for examples that are few enough to tokenize at once."""

    def warn_of_pairs(self, runner: BatchRunner, examples: Examples) -> None:
        """Warn if the examples are pairs, for a task that has no use for a second text."""
        if examples.pairs:
            runner.warn_once(f"{self.name} reads only the first text of each pair.")
