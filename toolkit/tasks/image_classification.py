"""Image classification."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.processors.image import ImageProcessor, Photo, first_sample, made_up_image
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

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        # Only the user's own processor knows what the outputs mean.
        self.compares_answers = self.infers_output_kinds = bool(bundle.info.processor)

    @cached_property
    def _reference_output(self) -> NDArray[Any]:
        case = read_cases(self.bundle.path)[0]
        if not self.info.processor:
            return case.outputs[self.info.main_output.name]
        image = made_up_image(0)
        return self._own_scores(Photo(image, image.size), first_sample(self.info, case.outputs))

    def _own_scores(self, photo: Photo, outputs: Tensors) -> NDArray[Any]:
        own = self.processor.own
        assert own
        results = own.results(outputs, photo.image)
        with own.expecting("a score for each class"):
            return np.array(results, float).reshape(1, -1)

    def decoded_outputs(self) -> dict[str, Kind]:
        if self.info.processor:
            return {spec.name: "values" for spec in self.info.outputs}
        return super().decoded_outputs()

    def why_no_stages(self, options: Mapping[str, Any]) -> str | None:
        return (
            "it has a processor of its own"
            if self.info.processor
            else super().why_no_stages(options)
        )

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options = RankOptions.of(examples.options)
        predictions: list[Prediction] = []
        batches = self.processor.run(runner, examples)
        if self.info.processor:
            options = options.model_copy(
                update={"function_to_apply": options.function_to_apply or "none"}
            )
            scores = self.processor.run_photos(runner, examples, self._own_scores)
            batches = ((own, [{}]) for own in scores)
        for output, others in batches:
            classes = self.classify(output, options)
            # An infinite logit gives a score of NaN.
            if any(math.isnan(own["score"]) for own in classes):
                raise self.processor.nan_error(examples.inputs[len(predictions)])
            predictions += [own | more for own, more in zip(classes, others, strict=False)]
        return predictions
