"""A model with no known task. It takes and gives arrays, and is scored only by agreement."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends.batch_axes import batch_size, sample_of
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.data.unused_names import listed
from toolkit.processors.arrays import ArraysProcessor
from toolkit.processors.base import unknown_task
from toolkit.processors.raw_outputs import as_given, summary
from toolkit.processors.runner import Batch, BatchRunner
from toolkit.tasks.common.task import Answer, LabelMap, Prediction, SampleScores, Task

# A Result keeps this many of an output's positions, evenly spread.
_KEPT_POSITIONS = 256


class Values(TypedDict):
    """The main output. A model that has several also gives them all under `outputs`."""

    values: NDArray[Any]


class Arrays(Task):
    name = "arrays"
    processor_type = ArraysProcessor
    processor: ArraysProcessor
    output = Values
    metrics = ("agreement",)
    compares_answers = False

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        info, count, sizes = self.info, len(examples), {}
        self.processor.warn_of_unread(examples, runner.warn_once)

        def batches() -> Iterator[Batch]:
            for index, arrays in self.processor.load(examples):
                sizes[index] = batch_size(info, arrays)
                yield [index], self.processor.fit(arrays)

        predictions: list[Prediction] = [{}] * count
        for (index,), outputs in runner.run(batches(), count, count):
            # A sample that fills a whole batch by itself keeps all of each output.
            if sizes[index] == 1:
                size = info.fixed_batch or 1
                outputs = {k: sample_of(info, k, v, 0, size) for k, v in outputs.items()}
            predictions[index] = found = dict[str, Any](values=outputs[info.main_output.name])
            if len(info.outputs) > 1 or info.main_output.map_keys:
                found["outputs"] = {s.name: as_given(s, outputs[s.name]) for s in info.outputs}
        return predictions

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        if "outputs" not in prediction:
            yield summary(prediction["values"])

    def for_scoring(self, examples: Examples, label_map: LabelMap) -> Examples:
        self.processor.warn_of_unread(examples, progress.warn)
        return examples

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        raise unknown_task(self.info.name)

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        processor, count = self.processor, len(examples)
        batches = (([index], processor.fit(arrays)) for index, arrays in processor.load(examples))
        answers: list[Answer] = [None] * count
        for (index,), outputs in runner.run(batches, count, count):
            answers[index] = _short_answer(outputs[self.info.main_output.name])
        return answers

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        raise unknown_task()

    def decoded_outputs(self) -> dict[str, Kind]:
        return {}

    def check_request(self, unused_keys: Sequence[str], options: Collection[str]) -> list[str]:
        if options:
            return [f"The model has no task, so the option {listed(options)} is not used."]
        return []


def _short_answer(output: NDArray[Any]) -> Answer:
    """Return what a Result keeps of an output: the value or the argmax at some positions."""
    values = np.asarray(output[0] if output.ndim and len(output) else output)
    if values.dtype.kind == "U":
        values = np.array([zlib.crc32(text.encode()) for text in values.ravel()])
    if values.dtype.kind == "f" and values.ndim and values.shape[-1] > 1:
        values = np.where(np.isnan(values).any(-1), -1, values.argmax(-1))
    return values.ravel()[:: -(-values.size // _KEPT_POSITIONS) or 1].tolist()
