"""Image classification."""

import math
from typing import Any

from toolkit.data import Examples
from toolkit.processors.image import ImageProcessor
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.call_forms import CallForms, Keywords
from toolkit.tasks.common.classifier import (
    Classifier,
    ClassifierHead,
    RankOptions,
    labels_and_scores,
)
from toolkit.tasks.common.task import Prediction


class _Head(ClassifierHead):
    loader = "AutoModelForImageClassification"
    architectures = ("ForImageClassification",)


class _CallForms(CallForms):
    default_model = "resnet50"
    input_names = ("inputs", "images")
    own_options = ("timeout",)

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        return labels_and_scores(prediction["top"])


class ImageClassification(Classifier):
    name = "image-classification"
    processor_type = ImageProcessor
    processor: ImageProcessor
    head = _Head()
    call_forms = _CallForms()
    metrics, top_counts = ("top1", "top5"), (1, 5)

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options = RankOptions.of(examples.options)
        predictions: list[Prediction] = []
        for output, others in self.processor.run(runner, examples):
            classes = self.classify(output, options)
            # An infinite logit gives a score of NaN.
            if any(math.isnan(own["score"]) for own in classes):
                raise self.processor.nan_error(examples.inputs[len(predictions)])
            predictions += [own | more for own, more in zip(classes, others, strict=False)]
        return predictions
