"""What classifiers share: scores from an output, the best classes, and their accuracy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, PositiveInt

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples, class_indices
from toolkit.errors import InputError
from toolkit.tasks.base import Answer, LabelMap, Marks, Options, Prediction, Task, softmax
from toolkit.tasks.engine import Engine

# transformers also takes its enumerations, whose values these are.
Lowered = BeforeValidator(lambda word: word and str(getattr(word, "value", word)).lower())


class RankOptions(Options):
    # None is all.
    top_k: PositiveInt | None = 5
    function_to_apply: Annotated[Literal["softmax", "sigmoid", "none"] | None, Lowered] = None


class Classifier(Task):
    # For each metric, how many of the best classes count as right.
    _counted: ClassVar[tuple[int, ...]] = (1,)
    compares_answers = False

    @cached_property
    def labels(self) -> tuple[str, ...] | None:
        names = self.bundle.labels()
        # TensorFlow's ImageNet models have one class more, before the others.
        if names and len(names) == 1000 and self._width == 1001:
            return "background", *names
        return names

    @cached_property
    def _width(self) -> int:
        return int(read_cases(self.bundle.path)[0].outputs[self.info.main_output.name].shape[-1])

    @cached_property
    def class_count(self) -> int:
        output = read_cases(self.bundle.path)[0].outputs[self.info.main_output.name]
        return len(self._scores(output)[0])

    def check(self) -> None:
        check_label_count(self.info.name, self.labels, self.class_count)

    @cached_property
    def _is_lone_score(self) -> bool:
        """Whether it gives one score, as a reranker does, and nothing says it is of two classes."""
        name = self.info.main_output.name
        output = read_cases(self.bundle.path)[0].outputs[name]
        given = [k.kind for k in self.info.output_kinds if k.is_given and k.output == name]
        is_single = output.size == (self.info.fixed_batch or 1)
        return is_single and len(self.labels or ()) != 2 and given != ["classes"]

    def decoded_outputs(self) -> dict[str, Kind]:
        name = self.info.main_output.name
        if self._is_lone_score:
            return {name: "values"}
        is_multi_label = self.info.activations.get(name) == "sigmoid" and self.class_count > 2
        return {name: "scores" if is_multi_label else "classes"}

    @property
    def takes_labels(self) -> bool:
        return self.class_count > 1

    @property
    def labels_judge_outputs(self) -> bool:
        return not self._is_lone_score

    def scale(self) -> object:
        return self.name, self.class_count

    def _scores(self, output: NDArray[Any], activation: str | None = None) -> NDArray[np.float64]:
        """One row for each input, and one column for each class."""
        info = self.info
        if output.ndim < 2:
            output = output.reshape((1, -1) if info.fixed_batch == 1 else (-1, 1))
        if output.dtype.kind != "f" or sum(size > 1 for size in output.shape[1:]) > 1:
            raise self._unfit(str(info.main_output), "one score for each class")
        values = output.reshape(len(output), -1).astype(np.float64)
        is_single = values.shape[1] == 1
        usual = "sigmoid" if is_single else "softmax"
        activation = activation or info.activations.get(info.main_output.name, usual)
        if activation == "sigmoid":
            with np.errstate(invalid="ignore"):
                values = np.exp(values - np.logaddexp(0, values))
        elif activation == "softmax":
            values = softmax(values)
        # Unless it has a label of its own, a lone score is the chance of the second of two classes.
        is_chance = is_single and len(self.labels or ()) != 1
        return np.hstack([1 - values, values]) if is_chance else values

    def _ranked(self, output: NDArray[Any], options: RankOptions) -> list[Prediction]:
        return ranked(self._scores(output, options.function_to_apply), self.labels, options.top_k)

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return class_indices(examples, self.labels, self.class_count, label_map)

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        asked = replace(examples, options={**examples.options, "top_k": max(self._counted)})
        return [[entry["index"] for entry in own["top"]] for own in self.predict(engine, asked)]

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        found = np.array(answers) == np.array(expected)[:, None]
        counted = zip(cls.metrics, cls._counted, strict=True)
        return {name: Marks(found[:, :count].any(axis=1)) for name, count in counted}

    @staticmethod
    def brief(answer: Answer) -> Answer:
        return answer[0]


def ranked(
    scores: NDArray[Any], names: Sequence[str] | None, top_k: int | None
) -> list[Prediction]:
    best = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
    found = []
    for classes, values in zip(
        best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True
    ):
        top = [
            {"index": index, "label": names[index] if names else str(index), "score": score}
            for index, score in zip(classes, values, strict=True)
        ]
        found.append({**top[0], "top": top})
    return found


def check_label_count(model: str, labels: Sequence[str] | None, classes: int) -> None:
    if labels and len(labels) != classes:
        raise InputError(
            f"There are {len(labels):,} labels, but {model} scores {classes:,} classes.",
            "Give --labels one name for each class, in the model's order.",
        )
