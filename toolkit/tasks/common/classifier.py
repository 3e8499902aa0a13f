"""What classifiers share: the scores in an output, the best classes, and their accuracy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, PositiveInt

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples, class_indices
from toolkit.errors import InputError
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.heads import Head, float_outputs, write_config_labels
from toolkit.tasks.common.task import (
    Answer,
    LabelMap,
    Options,
    Prediction,
    SampleScores,
    Task,
    score_lines,
    softmax,
    stacked,
)

# transformers also takes its enumerations, whose values are these words.
Lowered = BeforeValidator(lambda word: word and str(getattr(word, "value", word)).lower())


class RankOptions(Options):
    # None asks for all the classes.
    top_k: PositiveInt | None = 5
    function_to_apply: Annotated[Literal["softmax", "sigmoid", "none"] | None, Lowered] = None


class ScoredClass(TypedDict):
    index: int
    label: str
    score: float


class Classification(ScoredClass):
    """The best class, and under `top` the best few."""

    top: list[ScoredClass]
    # The stage of a cascade that gave the answer.
    stage: NotRequired[str]


class ClassifierHead(Head):
    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        write_config_labels(folder, config)
        activations = {}
        if config.problem_type == "regression":
            activations["logits"] = "none"
        elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
            activations["logits"] = "sigmoid"
        outputs = float_outputs(logits=("batch", config.num_labels))
        return {"outputs": outputs, "activations": activations}


class Classifier(Task):
    output = Classification
    options: ClassVar[type[Options]] = RankOptions
    compares_answers, has_cascades = False, True
    # For each metric, how many of the best classes count as right.
    top_counts: ClassVar[tuple[int, ...]] = (1,)

    @cached_property
    def _reference_output(self) -> NDArray[Any]:
        return read_cases(self.bundle.path)[0].outputs[self.info.main_output.name]

    @cached_property
    def labels(self) -> tuple[str, ...] | None:
        names = self.bundle.labels()
        # TensorFlow's ImageNet models have one more class, before the others.
        if names and len(names) == 1000 and self._reference_output.shape[-1] == 1001:
            return "background", *names
        return names

    @cached_property
    def class_count(self) -> int:
        return len(self.class_scores(self._reference_output)[0])

    def check(self) -> None:
        check_label_count(self.info.name, self.labels, self.class_count)

    @cached_property
    def _is_single_score(self) -> bool:
        """Whether it gives one score, as a reranker does, and nothing says it has two classes."""
        name = self.info.main_output.name
        given = [k.kind for k in self.info.output_kinds if k.is_given and k.output == name]
        is_single = self._reference_output.size == (self.info.fixed_batch or 1)
        return is_single and len(self.labels or ()) != 2 and given != ["classes"]

    def decoded_outputs(self) -> dict[str, Kind]:
        name = self.info.main_output.name
        if self._is_single_score:
            return {name: "values"}
        is_multi_label = self.info.activations.get(name) == "sigmoid" and self.class_count > 2
        return {name: "scores" if is_multi_label else "classes"}

    @property
    def takes_labels(self) -> bool:
        return self.class_count > 1

    @property
    def labels_judge_outputs(self) -> bool:
        return not self._is_single_score

    def answer_space(self) -> object:
        return self.name, self.class_count

    def class_scores(
        self, output: NDArray[Any], activation: str | None = None
    ) -> NDArray[np.float64]:
        """Turn the main output into a row for each input and a column for each class."""
        info = self.info
        if output.ndim < 2:
            output = output.reshape((1, -1) if info.fixed_batch == 1 else (-1, 1))
        if output.dtype.kind != "f" or sum(size > 1 for size in output.shape[1:]) > 1:
            raise self.wrong_output(str(info.main_output), "one score for each class")
        values = output.reshape(len(output), -1).astype(np.float64)
        is_single = values.shape[1] == 1
        usual = "sigmoid" if is_single else "softmax"
        activation = activation or info.activations.get(info.main_output.name, usual)
        if activation == "sigmoid":
            with np.errstate(invalid="ignore"):
                values = np.exp(values - np.logaddexp(0, values))
        elif activation == "softmax":
            values = softmax(values)
        # A single score with no label of its own is the probability of the second of two classes.
        is_binary = is_single and len(self.labels or ()) != 1
        return np.hstack([1 - values, values]) if is_binary else values

    def classify(self, output: NDArray[Any], options: RankOptions) -> list[Prediction]:
        scores = self.class_scores(output, options.function_to_apply)
        return top_classes(scores, self.labels, options.top_k)

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        yield from score_lines([(entry["score"], entry["label"]) for entry in prediction["top"]])
        if "stage" in prediction:
            yield f"stage: {prediction['stage']}"

    def why_no_stages(self, options: Mapping[str, Any]) -> str | None:
        info, output = self.info, self._reference_output
        activation = info.activations.get(info.main_output.name)
        rows = output.reshape(len(output), -1) if output.ndim else output.reshape(1, 1)
        is_distribution = rows.min() >= 0 and np.allclose(rows.sum(1).clip(rows.size == 1), 1, 0.01)
        if self._is_single_score or (activation == "none" and not is_distribution):
            return "it gives scores, and not one class"
        if activation == "sigmoid" and rows.shape[1] > 1:
            return "it can give several labels at once"
        if len(info.outputs) > 1:
            return "it has other outputs beside its classes"
        if (info.fixed_batch or 1) > 1 or not info.is_batch_first or output.ndim < 2:
            return "the rows of its batches cannot be regrouped"
        return None

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return class_indices(examples, self.labels, self.class_count, label_map)

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        examples = replace(examples, options={**examples.options, "top_k": max(self.top_counts)})
        runner.note_classes(predictions := self.predict(runner, examples))
        return [[entry["index"] for entry in own["top"]] for own in predictions]

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        is_right = stacked(answers) == stacked(expected)[:, None]
        counts = zip(cls.metrics, cls.top_counts, strict=True)
        return {name: SampleScores(is_right[:, :count].any(axis=1)) for name, count in counts}

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        return answer[0]


def top_classes(
    scores: NDArray[Any], names: Sequence[str] | None, top_k: int | None
) -> list[Prediction]:
    """Return a Classification for each row of scores."""
    best = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
    predictions = []
    for classes, values in zip(
        best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True
    ):
        top = [
            {"index": index, "label": names[index] if names else str(index), "score": score}
            for index, score in zip(classes, values, strict=True)
        ]
        predictions.append({**top[0], "top": top})
    return predictions


def labels_and_scores(top: Sequence[Prediction]) -> list[dict[str, Any]]:
    """Return classes as transformers' pipelines do."""
    return [{"label": entry["label"], "score": entry["score"]} for entry in top]


def check_label_count(model: str, labels: Sequence[str] | None, classes: int) -> None:
    if labels and len(labels) != classes:
        raise InputError(
            f"There are {len(labels):,} labels, but {model} scores {classes:,} classes.",
            "Give --labels one name for each class, in the model's order.",
        )
