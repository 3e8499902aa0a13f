"""The Task interface. `run`, `eval`, `tune`, `serve` and pipelines know a model only by it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.bundle import Bundle
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples
from toolkit.data.spool import Spool
from toolkit.data.tables import in_chunks
from toolkit.errors import InputError, suggest
from toolkit.processors.base import Processor
from toolkit.processors.raw_outputs import summary
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.call_forms import CallForms
from toolkit.tasks.common.heads import Head

# One example's result, as `run --json` shows it. `Task.output` gives the types of its keys.
Prediction = dict[str, Any]
# The part of a prediction that is scored, or the right value for it. JSON can hold it.
Answer = Any
LabelMap = Mapping[str, str] | None


class Options(BaseModel):
    """The options of a task, under the names that transformers' pipelines use."""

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

    @classmethod
    def validated(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the given options as plain values of their declared types."""
        return cls.of(given).model_dump(exclude_unset=True)


@dataclass(frozen=True)
class SampleScores:
    """A metric's raw values, with a row for each example.

    `overall` turns any resampling of the rows into one figure up to 1, which gives the intervals.
    """

    rows: NDArray[Any]
    overall: Callable[[NDArray[Any]], Any] = np.mean
    # Which way is worse. With "percent higher", a drop is the rise in percent, not in points.
    worse: Literal["lower", "higher", "percent higher"] = "lower"

    @property
    def points(self) -> float:
        if self.rows.dtype == bool:
            return 100 * int(self.rows.sum()) / len(self.rows)
        return 100 * float(self.overall(self.rows))


class RunningModel(Protocol):
    """A model in a worker, as `Task.answers_from` sees it."""

    # A value that is equal for two running models that give the same answers.
    key: object

    def answers(
        self, examples: Examples, advance: progress.Advance | None = None, is_compared: bool = True
    ) -> list[Answer]:
        """Call `Task.answers`. Unless `is_compared`, the outputs are not kept for a comparison."""

    def advancing(self, share: float) -> progress.Advance:
        """Return an `advance` for inputs that are each this share of one of the data's examples."""


class Task(ABC):
    """One kind of model: how to feed it, export it, decode its outputs and score them."""

    name: ClassVar[str]
    processor_type: ClassVar[type[Processor]]
    # A TypedDict with the keys that a prediction can have. It types the columns of a Parquet file.
    output: ClassVar[type]
    # The names of the metrics. `--max-drop` applies to the first.
    metrics: ClassVar[tuple[str, ...]]
    options: ClassVar[type[Options]] = Options
    call_forms: ClassVar[CallForms] = CallForms()
    # How to export a Hugging Face checkpoint, or None if the task has no such checkpoints.
    head: ClassVar[Head | None] = None
    # The name that the main output gets in an export of one of the zoo's own networks.
    output_name: ClassVar[str] = "logits"

    # The options that `run`, `tune` and made-up inputs use, where these are not the defaults.
    run_options: ClassVar[Mapping[str, Any]] = {}
    tune_options: ClassVar[Mapping[str, Any]] = {}
    sample_options: ClassVar[Mapping[str, Any]] = {}
    # Whether `agreement` compares two models. If not, each output is compared as its kind.
    compares_answers: bool = True
    # Whether int8's self-check works out the kinds of decoded outputs too, which may be mixed.
    infers_output_kinds: bool = False
    # Whether int8 and pruned variants are made. If not, the model is kept exact: `tune` only
    # compares runtimes, for which made-up inputs will do, and `eval` lists each row that differs.
    has_variants: ClassVar[bool] = True
    # Whether `tune` tries cascades, unless `why_no_stages` finds a reason in the model.
    has_cascades: ClassVar[bool] = False
    # Whether `tune` tries smaller photos and quicker decoding first, and trains no students.
    tunes_input_size: ClassVar[bool] = False
    # If the `distilled` variant is the model itself, pruned and trained again: the share removed.
    student_ratio: ClassVar[float | None] = None
    # Whether a prediction's `top` can be shorter for one example than for another.
    has_ragged_top: ClassVar[bool] = False
    # Whether the options of an embedding, such as --prompt, apply to it.
    has_pooling: ClassVar[bool] = False
    # The key of a prediction's text, if the task writes one, and the files that can hold it.
    text_key: ClassVar[str | None] = None
    text_suffixes: ClassVar[tuple[str, ...]] = ()
    # How many inputs share one of an engine's batches, unless a tuned Bundle or a caller says.
    batch_size: ClassVar[int] = 1
    # The pip requirements that its inputs and metrics need, beside those that every image has.
    packages: ClassVar[tuple[str, ...]] = ()

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.info = bundle, bundle.info
        self.processor = self.processor_type(bundle)

    def check(self) -> None:  # noqa: B027
        """Refuse a model whose outputs or labels do not fit the task."""

    def wrong_output(self, output: str, wanted: str) -> InputError:
        """Return the error for an output that is not what the task needs."""
        return InputError(
            f"The output {output} of {self.info.name} is not {wanted}, as {self.name} needs.",
            f"Check --task, or name another with --output-name. It has "
            f"{', '.join(map(str, self.info.outputs))}.",
        )

    # Predicting.

    @classmethod
    def columns_for(cls, columns: Columns, options: Mapping[str, Any]) -> Columns:
        """Add the usual names of a table's columns that only this task knows."""
        return columns

    @classmethod
    def read(
        cls, path: Path, columns: Columns, options: Mapping[str, Any] | None = None
    ) -> Examples:
        """Read a data set, whose examples are to be run with these options."""
        validated = cls.options.validated(options or {})
        examples = cls.processor_type.read(path, cls.columns_for(columns, validated))
        return replace(examples, options=validated)

    @classmethod
    def read_for_tuning(cls, path: Path, columns: Columns, options: Mapping[str, Any]) -> Examples:
        """Read the data that `tune` divides into its parts."""
        return cls.read(path, columns, options)

    @classmethod
    def read_chunks(
        cls, path: Path, columns: Columns, options: Mapping[str, Any]
    ) -> Iterator[Examples]:
        """Read the same as `read`, a chunk at a time."""
        validated = cls.options.validated(options)
        chunks = cls.processor_type.read_chunks(path, cls.columns_for(columns, validated))
        return (replace(chunk, options=validated) for chunk in chunks)

    @classmethod  # noqa: B027
    def check_examples(cls, examples: Examples) -> None:
        """Refuse examples or options that lack something, before any model is loaded."""

    @abstractmethod
    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        """Return a prediction for each example, in order."""

    def keeps_cores_busy(self, examples: Examples, cores: int) -> bool:
        """Whether a pipeline does better to give each of the cores its own batches of these."""
        return False

    @classmethod
    def finish_run(
        cls, chunks: Iterable[list[Prediction]], options: Mapping[str, Any]
    ) -> Iterator[list[Prediction]]:
        """Return what `run` gives of all the predictions. By default that is each, in order."""
        return iter(chunks)

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        """Yield the lines that `run` prints for a prediction."""
        for key, value in prediction.items():
            if key not in ("input", "pair", "outputs"):
                yield f"{key}: {summary(value) if isinstance(value, np.ndarray) else value}"

    # Scoring.

    def for_data(self, examples: Examples) -> "Task":
        """Return the task whose answers and metrics suit this kind of data."""
        return self

    def model_inputs(self, examples: Examples) -> Examples:
        """Return inputs like those that the model sees for these examples, to calibrate on."""
        return examples

    def timed_calls(self, examples: Examples) -> list[Examples]:
        """Return what to give `predict` in each call that `tune` times, if not the bare model."""
        return []

    def for_scoring(self, examples: Examples, label_map: LabelMap) -> Examples:
        """Check examples that are to be scored, and add any options that their labels imply."""
        return examples

    def chunks_for_scoring(
        self, chunks: Iterable[Examples], label_map: LabelMap
    ) -> Iterator[Examples]:
        return (self.for_scoring(chunk, label_map) for chunk in chunks)

    @abstractmethod
    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        """Return the right answers that the labels give, or name a label that cannot be used."""

    def check_expected(self, expected: Sequence[Answer]) -> None:  # noqa: B027
        """Refuse right answers that give no score, taken all together."""

    def check_baseline(self, answers: Sequence[Answer]) -> None:  # noqa: B027
        """Refuse a baseline's answers that any model would agree with."""

    def groups_to_keep(self, examples: Examples) -> Sequence[Hashable] | None:
        """Return a key for each example, if `tune` must keep those with equal keys in one part."""
        return None

    def outputs_to_tune(self) -> list[str] | None:
        """Return the outputs that a tuned model keeps, if that is not all of them."""
        return None

    @abstractmethod
    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        """Return the model's answer for each example."""

    def answers_from(self, model: RunningModel, examples: Examples) -> list[Answer]:
        """Get the answers from a worker. A task can make each of several of the worker's."""
        return model.answers(examples)

    def given_baseline(self, examples: Examples, answers: Iterator[Answer]) -> Examples:
        """Add what a model needs of the baseline's answers. Take one for each example, or none."""
        return examples

    @classmethod
    def divergences(
        cls, answers: Sequence[Answer], baseline: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        """Return further metrics, which compare a model's answers with the baseline's."""
        return {}

    def on_baseline_index(
        self, answers: Sequence[Answer], baseline: Sequence[Answer], chunks: Iterator[Examples]
    ) -> list[Answer] | None:
        """Return the answers that a model gives in an index of the baseline's, if there is one."""
        return None

    @classmethod
    @abstractmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        """Return each of `metrics` for these answers, which may be on disk: iterate over them."""

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        """Score without labels: by default the first metric, if `others` count as right."""
        return cls.score(answers, Spool(map(cls.as_expected, others)))[cls.metrics[0]]

    @classmethod
    def predicted_loss(
        cls, answers: Sequence[Answer], floats: Sequence[Answer], expected: Sequence[Answer]
    ) -> float | None:
        """Predict the share of float's first metric that is lost, if the task has its own way."""
        return None

    @classmethod
    def changed_and_wrong(
        cls, answers: Sequence[Answer], floats: Sequence[Answer], expected: Sequence[Answer]
    ) -> tuple[float, float] | None:
        """For answers of many parts: the percentages that differ from float's, and that it errs in.

        `tune` then expects no less than the usual drop for that much change, on few samples.
        """
        return None

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        """Reduce an answer to the form of an expected one, which is what a Result keeps."""
        return answer

    def display_answer(self, answer: Answer) -> Answer:
        """Return an answer as a user would write it, such as a class by its name."""
        return answer

    def self_check_drops(self) -> dict[Kind, float]:
        """Return the points that a kind of output may lose in int8, where the default is unfit."""
        return {}

    def decoded_outputs(self) -> dict[str, Kind]:
        """Return the outputs that answers are made from, with their kinds."""
        return {self.info.main_output.name: "classes"}

    @property
    def takes_labels(self) -> bool:
        """Whether labels can score this model at all."""
        return True

    @property
    def labels_judge_outputs(self) -> bool:
        """Whether a labelled metric shows all that matters about the decoded outputs."""
        return True

    def answer_space(self) -> object:
        """Return a value that is equal for two models whose answers can be compared."""
        return self.name

    def made_up_call(self, batch: int, length: int | None, new_tokens: int | None) -> Examples:
        """Return the examples that `bench` times `predict` on, for a task that has a `text_key`."""
        raise NotImplementedError

    # Distillation and cascades.

    def why_no_stages(self, options: Mapping[str, Any]) -> str | None:
        """Say why no student or early stage can answer for this model, or return None if it can."""
        return f"{self.name} does not choose one class for each input"

    def cascade_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that an early stage is made for, if it answers a whole example.

        With none, an early stage answers one of the model's own rows, inside `infer`.
        """
        return {}

    def stage_rows(self, examples: Examples) -> Iterator[Tensors]:
        """Yield what a student or an early stage sees of each example, as a batch of its own."""
        return self.processor.single_rows(examples)

    def example_logits(self, runner: BatchRunner, examples: Examples) -> NDArray[Any] | None:
        """Return each example's logits for a stage to learn, where it has `cascade_options`."""
        return None

    # Serving.

    def can_do(self, task: str) -> bool:
        """Whether the model can answer on the routes of that task."""
        return task == self.name

    def example_request(self) -> dict[str, Any] | None:
        """Return a short `:predict` body that works for this model, if there is one."""
        instance = self.processor.example_instance()
        return None if instance is None else {"instances": [instance]}

    def check_request(self, unused_keys: Sequence[str], options: Collection[str]) -> list[str]:
        """Return warnings about a request's options. Raise if one of its unused keys is needed."""
        return []


def stacked(rows: Iterable[Any]) -> NDArray[Any]:
    """Return the rows as one array, without holding them all as Python objects."""
    return np.concatenate([np.array(chunk) for chunk in in_chunks(rows)] or [np.array([])])


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    """Return the softmax along the last axis."""
    values = logits.astype(np.float64)
    with np.errstate(invalid="ignore"):
        powers: NDArray[np.float64] = np.exp(values - values.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return powers


def score_lines(entries: Sequence[tuple[float, str]]) -> Iterator[str]:
    """Yield a line for each score and its text. If all are probabilities, they are percentages."""
    style = "6.1%" if all(0 <= score <= 1.01 for score, _ in entries) else "6.2f"
    return (f"{score:{style}}  {text}" for score, text in entries)
