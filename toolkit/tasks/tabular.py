"""Classification and regression on the rows of a table."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples, class_indices, rows
from toolkit.data.labels import given_labels
from toolkit.errors import InputError
from toolkit.processors.raw_outputs import summary
from toolkit.processors.runner import BatchRunner
from toolkit.processors.table import TableProcessor
from toolkit.tasks.common.call_forms import CallForms, Keywords
from toolkit.tasks.common.classifier import (
    Classification,
    Classifier,
    RankOptions,
    check_label_count,
    labels_and_scores,
    top_classes,
)
from toolkit.tasks.common.task import Answer, LabelMap, Prediction, SampleScores, Task, stacked

# Values agree within this share of their size and of their spread. float32 has seven digits.
_TOLERANCE = 1e-5


class Regression(TypedDict, total=False):
    """An estimator gives either one value for each row, or several."""

    value: float
    values: NDArray[Any]


class _ClassificationForms(CallForms):
    default_model = "random-forest"
    input_names = ("inputs", "X")

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        if "top_k" in options and "top" in prediction:
            return labels_and_scores(prediction["top"])
        return {key: prediction[key] for key in ("label", "score") if key in prediction}


class _RegressionForms(CallForms):
    default_model = "linear-regression"
    input_names = ("inputs", "X")

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        return prediction["value"] if "value" in prediction else prediction["values"].tolist()


class _Tabular(Task):
    processor_type = TableProcessor
    processor: TableProcessor
    has_variants = False

    def for_scoring(self, examples: Examples, label_map: LabelMap) -> Examples:
        return next(self.chunks_for_scoring([examples], label_map))

    def chunks_for_scoring(
        self, chunks: Iterable[Examples], label_map: LabelMap
    ) -> Iterator[Examples]:
        return self.processor.with_usual_labels(chunks)

    def decoded_outputs(self) -> dict[str, Kind]:
        return {s.name: "values" if s.name == "values" else "classes" for s in self.info.outputs}


class TabularClassification(_Tabular):
    name = "tabular-classification"
    output = Classification
    call_forms = _ClassificationForms()
    options = RankOptions
    metrics = ("accuracy",)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return self.bundle.labels() or tuple(map(str, self.processor.table.classes))

    def check(self) -> None:
        check_label_count(self.info.name, self.labels, len(self.processor.table.classes))

    def _class_indices(self, outputs: Tensors) -> list[int]:
        classes = self.processor.table.classes
        indices: dict[object, int] = {label: index for index, label in enumerate(classes)}
        return [indices[label] for label in outputs["label"].ravel().tolist()]

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        outputs = self.processor.run(runner, examples)
        best = [{"index": i, "label": self.labels[i]} for i in self._class_indices(outputs)]
        if (probabilities := outputs.get("probabilities")) is None:
            return list(best)
        tops = top_classes(probabilities, self.labels, RankOptions.of(examples.options).top_k)
        return [
            {**own, "score": float(row[own["index"]]), "top": top["top"]}
            for own, row, top in zip(best, probabilities, tops, strict=True)
        ]

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        yield from Classifier.describe(prediction) if "top" in prediction else [prediction["label"]]

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return class_indices(examples, self.labels, len(self.labels), label_map)

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        return self._class_indices(self.processor.run(runner, examples))

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        return {"accuracy": SampleScores(stacked(answers) == stacked(expected))}

    def display_answer(self, answer: Answer) -> Answer:
        return self.labels[answer]

    def answer_space(self) -> object:
        return self.name, self.processor.table.classes


class TabularRegression(_Tabular):
    """This is also the task of an estimator that only transforms."""

    name = "tabular-regression"
    output = Regression
    call_forms = _RegressionForms()
    metrics = ("r2",)

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        values = self.processor.run(runner, examples)["values"]
        return [{"value": float(row[0])} if len(row) == 1 else {"values": row} for row in values]

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        is_single = "value" in prediction
        yield f"{prediction['value']:.6g}" if is_single else summary(prediction["values"])

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        if self.info.main_output.fixed(1) != 1:
            raise InputError(
                f"{self.info.name} gives several values a row, and one column cannot score them.",
                "Remove the column of labels, to compare with its own library alone.",
            )
        cells = tuple((label,) for label in given_labels(examples))
        column = Examples(examples.source, cells, names=("label",), lines=examples.lines)
        return list(rows.numbers_in(column, [0])[:, 0].tolist())

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        values = self.processor.run(runner, examples)["values"]
        return list((values[:, 0] if values.shape[1] == 1 else values).tolist())

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        return {"r2": SampleScores(stacked(zip(answers, expected, strict=True)), _r_squared)}

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        return SampleScores(rows_match(stacked(answers), stacked(others)))


def rows_match(
    ours: NDArray[Any], theirs: NDArray[Any], tolerance: float = _TOLERANCE
) -> NDArray[np.bool_]:
    """Return for each row whether it is the same except for rounding."""
    ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
    if ours.shape != theirs.shape:
        return np.zeros(len(theirs), bool)
    if theirs.dtype.kind != "f":
        return np.asarray((ours == theirs).all(1))
    absolute = tolerance * np.where(np.isfinite(theirs), theirs, 0).std(0) + 1e-12
    return np.asarray(np.isclose(ours, theirs, tolerance, absolute, equal_nan=True).all(1))


def _r_squared(pairs: NDArray[Any]) -> float:
    found, wanted = pairs.T
    return float(1 - np.mean((found - wanted) ** 2) / (wanted.var() or 1))
