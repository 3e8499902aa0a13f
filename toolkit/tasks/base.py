"""What every task provides. `run`, `eval`, `tune`, calibration and pipelines all go through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from toolkit.backends import Tensors
from toolkit.bundle import Bundle
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples, Feed
from toolkit.errors import InputError, suggest
from toolkit.files import value_digest
from toolkit.tasks.engine import Engine

# One example's result, as `run --json` shows it.
Prediction = dict[str, Any]
# As much of it as scoring needs, or what it should be. JSON can hold it.
Answer = Any
LabelMap = Mapping[str, str] | None


class Options(BaseModel):
    """What a task can be asked, under the names that transformers' pipelines use."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            near = get_close_matches(name, cls.model_fields, n=1, cutoff=0.75)
            raise InputError(
                f"This task has no option {name!r}.",
                suggest(name, near) if near else f"It has {', '.join(cls.model_fields) or 'none'}.",
            )
        raise InputError(
            f"{name} cannot be {str(given.get(name))[:80]!r}.",
            f"{problem['msg'].removeprefix('Value error, ').rstrip('.')}.",
        )


@dataclass(frozen=True)
class Marks:
    """How each example fared. `overall` turns any draw of the rows into a figure up to 1."""

    rows: NDArray[Any]
    overall: Callable[[NDArray[Any]], Any] = np.mean

    @property
    def points(self) -> float:
        if self.rows.dtype == bool:
            return 100 * int(self.rows.sum()) / len(self.rows)
        return 100 * float(self.overall(self.rows))


class Task(ABC):
    name: ClassVar[str]
    # The first is the gate.
    metrics: ClassVar[tuple[str, ...]]
    options: ClassVar[type[Options]]
    # What `run` asks for, where that is not a pipeline's default.
    run_options: ClassVar[Mapping[str, Any]] = {}
    # What `tune` asks for.
    tune_options: ClassVar[Mapping[str, Any]] = {}
    # Whether `agreement` judges the decoded outputs. If not, each is compared as its kind.
    compares_answers: ClassVar[bool] = True

    # Whether any examples can share a batch of any size.
    can_batch: bool

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.info = bundle, bundle.info

    @classmethod
    @abstractmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        """List a data set, with its labels if it has any."""

    @classmethod
    def read_for(cls, path: Path, columns: Columns, options: Mapping[str, Any] | None) -> Examples:
        """The same, to be asked about with these options."""
        asked = cls.options.of(options or {}).model_dump(exclude_unset=True)
        return replace(cls.read(path, columns), options=asked)

    @classmethod
    @abstractmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        """Understand the inputs of `toolkit run`."""

    @classmethod  # noqa: B027
    def check_asked(cls, examples: Examples) -> None:
        """Refuse examples and options that leave something out. It takes no model to tell."""

    @abstractmethod
    def check(self) -> None:
        """Refuse a model whose outputs or labels do not fit the task."""

    @abstractmethod
    def singly(self, examples: Examples) -> Iterator[Tensors]:
        """Each row that the model would see as a batch of its own, in order."""

    @abstractmethod
    def together(self, examples: Examples) -> Tensors:
        """One batch, with as many rows as there are examples."""

    @abstractmethod
    def reference_inputs(self) -> list[Tensors]:
        """Made-up inputs of several shapes. The first is one row without padding."""

    @abstractmethod
    def write_sample(
        self, folder: Path, count: int, length: int | None
    ) -> tuple[Path, dict[str, Any]]:
        """A data set of made-up inputs of about so many tokens, and the options that it needs."""

    @abstractmethod
    def predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        """In the examples' order."""

    def shown(self, examples: Examples) -> Sequence[Any]:
        """What stands for each example beside its prediction."""
        return examples.inputs

    def digests(self, examples: Examples) -> list[str]:
        """Equal for examples that are copies of each other."""
        return list(map(value_digest, examples.inputs))

    def moved(self, examples: Examples, move: Callable[[Path], Path]) -> Examples:
        """With each file that they name as `move` gives it."""
        return examples

    def posed(self, examples: Examples, label_map: LabelMap) -> Examples:
        """The examples with any options that follow from their labels."""
        return examples

    @abstractmethod
    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        """What the labels say, or an error that names one that cannot be used."""

    @abstractmethod
    def answers(self, engine: Engine, examples: Examples) -> list[Answer]: ...

    @classmethod
    @abstractmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        """For each of `metrics`."""

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> Marks:
        """The gate's metric, if another model's answers count as right."""
        return cls.marks(answers, list(map(cls.brief, others)))[cls.metrics[0]]

    @staticmethod
    def brief(answer: Answer) -> Answer:
        """An answer in the form of an expected one, which is what a Result keeps."""
        return answer

    def decoded_outputs(self) -> dict[str, Kind]:
        """The outputs that answers are made from, with their kinds."""
        return {self.info.main_output.name: "classes"}

    @property
    def takes_labels(self) -> bool:
        """Whether labels can score this model at all."""
        return True

    @property
    def labels_judge_outputs(self) -> bool:
        """Whether a labelled metric shows all that matters of the decoded outputs."""
        return True

    def scale(self) -> object:
        """Equal for two models whose answers can be compared."""
        return self.name

    def _nan(self, near: object) -> InputError:
        return InputError(
            f"{self.info.name} ({self.info.variant}) answered NaN on or near {str(near)[:200]!r}.",
            "Check the model's weights and its --preprocess.",
        )

    def _unfit(self, output: str, wanted: str) -> InputError:
        info = self.info
        return InputError(
            f"The output {output} of {info.name} is not {wanted}, as {self.name} needs.",
            f"Check --task, or name another with --output-name. It has "
            f"{', '.join(map(str, info.outputs))}.",
        )


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    """Along the last axis."""
    values = logits.astype(np.float64)
    with np.errstate(invalid="ignore"):
        powers: NDArray[np.float64] = np.exp(values - values.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return powers
