"""Image feature extraction, which gives one embedding for each photo."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.data.labels import given_labels
from toolkit.errors import InputError, plural
from toolkit.processors.image import ImageProcessor, Photo
from toolkit.processors.raw_outputs import summary, undecoded
from toolkit.processors.runner import BatchRunner, index_ranges
from toolkit.tasks.common.call_forms import Keywords
from toolkit.tasks.common.embeddings import embedding_agreement, pack, unit_rows, unpack
from toolkit.tasks.common.heads import Head, float_outputs
from toolkit.tasks.common.task import Answer, LabelMap, Options, Prediction, SampleScores, Task
from toolkit.tasks.vision.photo_task import PhotoCalls, whole_photos

STATES, POOLED = "last_hidden_state", "pooler_output"

_EMBEDDING_NAMES = re.compile(rf"{POOLED}|(image_?)?embed(ding)?s?|features?", re.IGNORECASE)
_BLOCK = 1024
# `tune` keeps so many photos of a class together, so that each has a neighbour in its own part.
_GROUP = 4


class _Options(Options):
    # Whether the embedding is enough. Otherwise the states of all positions come with it.
    pool: bool = False


class ImageFeatures(TypedDict):
    embedding: NDArray[np.float32]
    states: NotRequired[NDArray[np.float32]]


class _Head(Head):
    loader = "AutoModel"
    architectures = ("Model", "ForMaskedImageModeling")
    other_architectures = ("ForImageClassification",)
    optional_weights = ("pooler.",)

    def is_trained_for(self, architecture: str, config: Mapping[str, Any]) -> bool:
        sees = config.keys() & {"image_size", "num_channels", "pretrained_cfg"}
        does_more = config.keys() & {"vocab_size", "text_config", "num_queries"}
        return bool(sees and not does_more) and super().is_trained_for(architecture, config)

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        return {"outputs": float_outputs(**dict.fromkeys((POOLED, STATES), ()))}

    def read_output(self, outputs: Any, name: str) -> Any:
        if name == POOLED and outputs.get(POOLED) is None:
            states = outputs[STATES]
            return states[:, 0] if states.ndim == 3 else states.mean((2, 3))
        return outputs[name]


class _CallForms(PhotoCalls):
    default_model = "dinov2-small"
    own_options = ("timeout", "return_tensors")

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        values = prediction["states" if "states" in prediction else "embedding"][None]
        return values if options.get("return_tensors") else values.tolist()


class ImageFeatureExtraction(Task):
    name = "image-feature-extraction"
    processor_type = ImageProcessor
    processor: ImageProcessor
    output, output_name = ImageFeatures, "embedding"
    head = _Head()
    call_forms = _CallForms()
    options = _Options
    run_options: ClassVar[Mapping[str, Any]] = {"pool": True}
    metrics = ("top1",)
    tunes_input_size = True

    @cached_property
    def embedding_output(self) -> str:
        names = (spec.name for spec in self.info.outputs if not self.info.output_name)
        return next(filter(_EMBEDDING_NAMES.fullmatch, names), self.info.main_output.name)

    def check(self) -> None:
        output = read_cases(self.bundle.path)[0].outputs[self.embedding_output]
        if not self.info.processor and (output.dtype.kind != "f" or output.ndim not in (2, 3, 4)):
            raise self.wrong_output(self.embedding_output, "an embedding or a map of features")

    def decoded_outputs(self) -> dict[str, Kind]:
        names = [spec.name for spec in self.info.outputs]
        own = names if self.info.processor else {self.embedding_output, STATES}
        return {name: "embedding" for name in names if name in own}

    def outputs_to_tune(self) -> list[str] | None:
        has_states = STATES in self.decoded_outputs() and self.embedding_output != STATES
        return [self.embedding_output] if has_states and not self.info.processor else None

    def _embedding(self, photo: Photo, outputs: Tensors) -> NDArray[np.float32]:
        if own := self.processor.own:
            results = own.results(outputs, photo.image)
            with own.expecting("a vector of numbers"):
                return np.array(results, np.float32).ravel()
        values = outputs[self.embedding_output][0].astype(np.float32)
        if values.ndim == 3:
            return np.asarray(values.mean((1, 2) if self.processor.channels_first else (0, 1)))
        # Of a transformer's tokens, the first is the class token.
        return np.ravel(values[0] if values.ndim == 2 and values.shape[1] > 1 else values)

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        decoded = self.decoded_outputs()
        has_states = STATES in decoded and not _Options.of(examples.options).pool

        def decode(photo: Photo, outputs: Tensors) -> Prediction:
            found: Prediction = {"embedding": self._embedding(photo, outputs)}
            if has_states:
                found["states"] = outputs[STATES][0]
            if runner.keeps_outputs and outputs.keys() - decoded.keys():
                found["outputs"] = undecoded(self.info, outputs, decoded, 0, 1)
            return found

        return list(self.processor.run_photos(runner, examples, decode))

    def keeps_cores_busy(self, examples: Examples, cores: int) -> bool:
        return len(examples) >= 4 * cores

    def timed_calls(self, examples: Examples) -> list[Examples]:
        return whole_photos(replace(examples, options=self.run_options))

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        yield summary(prediction["embedding"])

    def example_request(self) -> dict[str, Any] | None:
        return {"instances": [self.processor.example_instance()], "parameters": {"pool": True}}

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return [(label_map or {}).get(label, label) for label in given_labels(examples)]

    def check_expected(self, expected: Sequence[Answer]) -> None:
        counts = Counter(expected)
        if (lone := sum(count == 1 for count in counts.values())) == len(counts) or len(counts) < 2:
            raise InputError(
                "Nearest neighbours need several classes, and several photos in a class.",
                "Give more photos, or give them with no class folders to compare with float.",
            )
        if lone:
            progress.warn(
                f"No neighbour can be right for {plural(lone, 'photo')} alone in a class."
            )

    def groups_to_keep(self, examples: Examples) -> Sequence[Hashable] | None:
        seen, groups = Counter[str](), list[Hashable]()
        for label in examples.labels or ():
            groups.append((label, seen[label] // _GROUP))
            seen[label] += 1
        return groups or None

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        return list(map(pack, self.processor.run_photos(runner, examples, self._embedding)))

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        """Count a photo as right if the nearest other one, by cosine, is of its class."""
        vectors, labels = unit_rows(np.array(list(map(unpack, answers)))), np.array([*expected])
        nearest = np.empty(len(labels), int)
        for rows in index_ranges(len(labels), _BLOCK):
            cosines = vectors[rows] @ vectors.T
            cosines[np.arange(len(rows)), rows] = -np.inf
            nearest[rows] = cosines.argmax(axis=1)
        return {"top1": SampleScores(labels[nearest] == labels)}

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        return embedding_agreement(
            zip(map(unpack, answers), map(unpack, others), strict=True), len(others)
        )

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        """An embedding has no meaning alone, so a Result keeps nothing of it."""
        return None
