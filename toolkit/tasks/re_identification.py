"""Photos of people in, embeddings out; scored by finding each query's person in a gallery."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples
from toolkit.data.images.re_identification import person_and_camera, read_market1501
from toolkit.data.labels import given_labels
from toolkit.tasks.base import Answer, LabelMap, Marks, Options, Prediction
from toolkit.tasks.engine import Engine
from toolkit.tasks.photos import PhotoTask


class GalleryOptions(Options):
    # Otherwise it has only the queries' own people, which is far quicker for a few queries.
    whole_gallery: bool = True


class ReIdentification(PhotoTask):
    name = "re-identification"
    metrics = ("rank1", "mAP")
    options: ClassVar[type[Options]] = GalleryOptions
    tune_options: ClassVar[Mapping[str, Any]] = {"whole_gallery": False}
    compares_answers = False

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return read_market1501(path)

    def check(self) -> None:
        name = self.info.main_output.name
        output = read_cases(self.bundle.path)[0].outputs[name]
        if output.dtype.kind != "f" or sum(size > 1 for size in output.shape[1:]) != 1:
            raise self._unfit(name, "one embedding for each photo")

    def _embedded(self, engine: Engine, photos: Examples, share: int) -> list[Prediction]:
        """`share` is how many examples they count for in the progress."""
        found = []
        for rows, outputs in engine.outputs(self._batches(engine, photos), len(photos), share):
            output = outputs[self.info.main_output.name][: len(rows)]
            if np.isnan(output).any():
                raise self._nan(photos.inputs[rows[0]])
            pairs = zip(output, self._undecoded(engine, outputs, len(rows)), strict=True)
            found += [{"embedding": own.ravel(), **others} for own, others in pairs]
        return found

    def predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        return self._embedded(engine, examples, len(examples))

    def decoded_outputs(self) -> dict[str, Kind]:
        return {self.info.main_output.name: "embedding"}

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return list(map(int, given_labels(examples)))

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        """For each query, the nearest photo's person, and the average precision of the ranking."""
        if not examples.labels:
            return [[None, None] for _ in self.predict(engine, examples)]
        asked = list(map(person_and_camera, examples.inputs))
        gallery, wanted = examples.gallery, {person for person, _ in asked}
        if not GalleryOptions.of(examples.options).whole_gallery:
            gallery = tuple(photo for photo in gallery if person_and_camera(photo)[0] in wanted)
        photos = replace(examples, inputs=(*examples.inputs, *gallery))
        embedded = self._embedded(engine, photos, len(examples))
        found = np.array([own["embedding"] for own in embedded], np.float64)
        queries, known = found[: len(examples)], found[len(examples) :]
        people, cameras = np.array(list(map(person_and_camera, gallery))).T
        sizes, answers = np.einsum("ij,ij->i", known, known), []
        for query, (person, camera) in zip(queries, asked, strict=True):
            order = np.argsort(sizes - 2 * (known @ query), kind="stable")
            # The same camera's photos of that person would be too easy, and count neither way.
            ranked = people[order[(people[order] != person) | (cameras[order] != camera)]]
            places = np.flatnonzero(ranked == person) + 1
            answers.append([int(ranked[0]), float(np.mean(np.arange(1, len(places) + 1) / places))])
        return answers

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        nearest, precisions = np.array(answers).T
        return {"rank1": Marks(nearest == np.array(expected)), "mAP": Marks(precisions)}

    @staticmethod
    def brief(answer: Answer) -> Answer:
        return answer[0]
