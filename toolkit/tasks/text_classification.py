"""Sentences, or pairs of them, in; classes out."""

from typing import ClassVar

from toolkit.data import Examples
from toolkit.tasks.base import Options, Prediction
from toolkit.tasks.classify import Classifier, RankOptions
from toolkit.tasks.engine import Engine
from toolkit.tasks.text import CutOptions, TextTask


class _Options(RankOptions, CutOptions):
    pass


class TextClassification(Classifier, TextTask):
    name = "text-classification"
    metrics = ("accuracy",)
    options: ClassVar[type[Options]] = _Options

    def _predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        options = _Options.of(examples.options)
        limit = self.encoder.limit(options.max_length)
        with engine.stage("preprocessing"):
            rows, cut = self.encoder.rows(
                examples.inputs, examples.pairs, limit, options.truncation
            )
        engine.note_cut(len(cut), limit)
        found: list[Prediction] = [{}] * len(rows)
        others: list[Prediction] = [{}] * len(rows)
        for places, (output,) in self._outputs(engine, rows, examples, others=others):
            for place, prediction in zip(places, self._ranked(output, options), strict=False):
                found[place] = prediction | others[place]
        return found
