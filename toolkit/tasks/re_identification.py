"""Person re-identification, which is scored by finding each query's person in a gallery."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples
from toolkit.data.images.re_identification import person_and_camera, read_market1501
from toolkit.data.labels import given_labels
from toolkit.processors.image import ImageProcessor
from toolkit.processors.raw_outputs import summary
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.call_forms import CallForms, Keywords
from toolkit.tasks.common.task import Answer, LabelMap, Options, Prediction, SampleScores, Task


class _Options(Options):
    # Otherwise the gallery has only the people in the queries, which is far quicker for a few.
    whole_gallery: bool = True


class Embedding(TypedDict):
    embedding: NDArray[np.float32]


class _Processor(ImageProcessor):
    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return cls.without_unreadable(read_market1501(path, columns), columns)


class _CallForms(CallForms):
    default_model = "personreid-resnet50"
    input_names = ("inputs", "images")
    own_options = ("timeout",)

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        return prediction["embedding"].tolist()


class ReIdentification(Task):
    name = "re-identification"
    processor_type = _Processor
    processor: _Processor
    output, output_name = Embedding, "embedding"
    call_forms = _CallForms()
    options = _Options
    tune_options: ClassVar[Mapping[str, Any]] = {"whole_gallery": False}
    metrics = ("rank1", "mAP")
    compares_answers = False

    def check(self) -> None:
        name = self.info.main_output.name
        output = read_cases(self.bundle.path)[0].outputs[name]
        if output.dtype.kind != "f" or sum(size > 1 for size in output.shape[1:]) != 1:
            raise self.wrong_output(name, "one embedding for each image")

    def _embed(self, runner: BatchRunner, images: Examples, counts_as: int) -> list[Prediction]:
        return [
            {"embedding": embedding.ravel(), **more}
            for output, others in self.processor.run(runner, images, counts_as)
            for embedding, more in zip(output, others, strict=False)
        ]

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        return self._embed(runner, examples, len(examples))

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        yield summary(prediction["embedding"])

    def decoded_outputs(self) -> dict[str, Kind]:
        return {self.info.main_output.name: "embedding"}

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return list(map(int, given_labels(examples)))

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        """Return for each query the person in the nearest image, and the average precision."""
        if not examples.labels:
            return [[None, None] for _ in self.predict(runner, examples)]
        asked = list(map(person_and_camera, examples.inputs))
        gallery, wanted = examples.gallery, {person for person, _ in asked}
        if not _Options.of(examples.options).whole_gallery:
            gallery = tuple(image for image in gallery if person_and_camera(image)[0] in wanted)
        images = replace(examples, inputs=(*examples.inputs, *gallery))
        embedded = self._embed(runner, images, len(examples))
        embeddings = np.array([own["embedding"] for own in embedded], np.float64)
        queries, known = embeddings[: len(examples)], embeddings[len(examples) :]
        people, cameras = np.array(list(map(person_and_camera, gallery))).T
        squared_norms, answers = np.einsum("ij,ij->i", known, known), []
        for query, (person, camera) in zip(queries, asked, strict=True):
            order = np.argsort(squared_norms - 2 * (known @ query), kind="stable")
            # Images of that person from the same camera would be too easy, so they do not count.
            ranked = people[order[(people[order] != person) | (cameras[order] != camera)]]
            ranks = np.flatnonzero(ranked == person) + 1
            answers.append([int(ranked[0]), float(np.mean(np.arange(1, len(ranks) + 1) / ranks))])
        return answers

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        nearest, precisions = np.array(answers).T
        is_right = nearest == np.array(expected)
        return {"rank1": SampleScores(is_right), "mAP": SampleScores(precisions)}

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        return answer[0]
