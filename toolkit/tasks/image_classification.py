"""Photos in, classes out."""

import math
from pathlib import Path
from typing import ClassVar

from toolkit.data import Columns, Examples, read_images
from toolkit.tasks.base import Options, Prediction
from toolkit.tasks.classify import Classifier, RankOptions
from toolkit.tasks.engine import Engine
from toolkit.tasks.photos import PhotoTask


class ImageClassification(PhotoTask, Classifier):
    name = "image-classification"
    metrics, _counted = ("top1", "top5"), (1, 5)
    options: ClassVar[type[Options]] = RankOptions

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return read_images(path)

    def predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        options, count = RankOptions.of(examples.options), len(examples)
        found: list[Prediction] = []
        for rows, outputs in engine.outputs(self._batches(engine, examples), count, count):
            best = self._ranked(outputs[self.info.main_output.name], options)
            others = self._undecoded(engine, outputs, len(rows))
            found += [own | more for own, more in zip(best, others, strict=False)]
            if any(math.isnan(own["score"]) for own in found[rows[0] :]):
                raise self._nan(examples.inputs[rows[0]])
        return found
