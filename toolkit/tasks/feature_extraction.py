"""Feature extraction, which gives each token's state or one embedding for each text."""

import base64
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Pooling
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.data.columns import SCORE_NAMES
from toolkit.data.labels import given_labels
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError
from toolkit.processors.raw_outputs import of_several_rows, summary
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import OtherOutputs, TextProcessor
from toolkit.processors.tokenization import Row
from toolkit.tasks.common.call_forms import CallForms, Keywords
from toolkit.tasks.common.embeddings import embedding_agreement
from toolkit.tasks.common.heads import Head, float_outputs
from toolkit.tasks.common.pooling import POOLING_PATTERN, normalize, pool, read_pooling
from toolkit.tasks.common.task import Answer, LabelMap, Prediction, SampleScores, stacked
from toolkit.tasks.common.text_task import TextTask, TruncationOptions

# What exporters call an embedding that the graph makes itself. BERT's `pooler_output` is not one.
_EMBEDDING_NAMES = re.compile(
    r"(sentence|text|pooled)[_ ]?embed(ding)?s?|embeddings?|dense_vecs", re.IGNORECASE
)


class _Options(TruncationOptions):
    pooling: bool = False


class Features(TypedDict, total=False):
    """An embedding with pooling, and the tokens' states without. A pair has them for both texts."""

    embedding: NDArray[np.float32]
    states: NDArray[np.float32]
    pair_embedding: NDArray[np.float32]
    pair_states: NDArray[np.float32]
    similarity: float


class _Head(Head):
    loader = "AutoModel"
    architectures = ("ForMaskedLM", "ForPreTraining", "Model")
    other_architectures = (
        "ForSequenceClassification",
        "ForQuestionAnswering",
        "ForTokenClassification",
    )
    optional_weights = ("pooler.",)
    extra_files = (POOLING_PATTERN,)

    def is_trained_for(self, architecture: str, config: Mapping[str, Any]) -> bool:
        is_text_encoder = "vocab_size" in config and "LMHead" not in architecture
        return is_text_encoder and super().is_trained_for(architecture, config)

    def files_to_fetch(self, checkpoint: Path) -> tuple[str, ...]:
        return self.extra_files if (checkpoint / "modules.json").exists() else ()

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        outputs = float_outputs(last_hidden_state=("batch", "length", config.hidden_size))
        return {"outputs": outputs, "pooling": read_pooling(checkpoint)}


class _Processor(TextProcessor):
    label_names = SCORE_NAMES

    def rows(self, examples: Examples) -> list[Row]:
        limit = self.info.pooling.max_length if self.info.pooling else None
        return self.encoder.rows([*examples.inputs, *(examples.pairs or ())], None, limit)[0]


class _CallForms(CallForms):
    default_model = "minilm"
    own_options = ("return_tensors", "tokenize_kwargs")

    def task_options(self, options: Keywords) -> Keywords:
        return {**(options.get("tokenize_kwargs") or {}), **super().task_options(options)}

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        if "pair_states" in prediction or "pair_embedding" in prediction:
            raise InputError("Features are of single texts, not pairs.", "Give one column alone.")
        is_pooled = "embedding" in prediction
        values = prediction["embedding"] if is_pooled else prediction["states"][None]
        return values if options.get("return_tensors") else values.tolist()


class FeatureExtraction(TextTask):
    """The two texts of a pair are embedded separately, and compared by their cosine."""

    name = "feature-extraction"
    processor_type = _Processor
    output = Features
    head = _Head()
    call_forms = _CallForms()
    options = _Options
    run_options: ClassVar[Mapping[str, Any]] = {"pooling": True}
    metrics = ("spearman",)

    def check(self) -> None:
        name = self.info.main_output.name
        output = read_cases(self.bundle.path)[0].outputs[name]
        if output.ndim not in (2, 3) or output.dtype.kind != "f" or self.bundle.labels():
            raise self.wrong_output(name, "a state for each token, or an embedding")

    def _embedding_output(self) -> str:
        """Return the output to pool: the graph's own embedding, unless the user named another."""
        outputs = () if self.info.output_name else self.info.outputs
        vectors = (spec.name for spec in outputs if len(spec.shape) == 2)
        return next(filter(_EMBEDDING_NAMES.fullmatch, vectors), self.info.main_output.name)

    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options, count = _Options.of(examples.options), len(examples)
        pooling = (self.info.pooling or Pooling()) if options.pooling else None
        if pooling and pooling.unsupported:
            raise InputError(
                f"The sentence embedding of {self.info.name} needs {pooling.unsupported}, which "
                "toolkit does not have.",
                "Use its token states, or export the whole model to ONNX.",
            )
        encoder, texts = self.processor.encoder, [*examples.inputs, *(examples.pairs or ())]
        limit = encoder.limit(options.max_length or (pooling.max_length if pooling else None))
        with runner.stage("preprocessing"):
            if pooling:
                texts = [(text.lower() if pooling.lower_case else text).strip() for text in texts]
            rows, cut = encoder.rows(texts, None, limit)
        runner.note_truncated(len({index % count for index in cut}), limit)
        values: list[Any] = [None] * len(rows)
        others: OtherOutputs = [{}] * len(rows)
        name = self._embedding_output() if pooling else self.info.main_output.name
        for indices, (output,), batch_others in self.processor.run(runner, rows, count, name):
            for index, row, more in zip(indices, output, batch_others, strict=False):
                # A graph that pools by itself has no token states.
                states = row[: len(rows[index].ids)] if row.ndim == 2 else row[None]
                values[index], others[index] = pool(states, pooling) if pooling else states, more
        key = "embedding" if pooling else "states"
        predictions = [{key: value} for value in values[:count]]
        for prediction, second in zip(predictions, values[count:], strict=False):
            prediction[f"pair_{key}"] = second
            if pooling:
                prediction["similarity"] = _cosine(prediction[key], second)
        if examples.pairs:
            others = [of_several_rows(others[index::count]) for index in range(count)]
        return [own | more for own, more in zip(predictions, others, strict=True)]

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        if "similarity" in prediction:
            yield f"similarity {prediction['similarity']:.3f}"
        else:
            yield summary(prediction.get("embedding", prediction.get("states")))

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        if not examples.pairs:
            raise InputError(
                f"Embeddings are scored on pairs of texts, and {examples.source} has single ones.",
                "Give a table with the columns `sentence1`, `sentence2` and `score`.",
            )
        scores = []
        for label in given_labels(examples):
            try:
                scores.append(float((label_map or {}).get(label, label).replace(",", ".")))
            except ValueError:
                scores.append(math.nan)
            if not math.isfinite(scores[-1]):
                raise InputError(
                    f"The score {excerpt(label)} ({examples.label_places[label]}) is not a number.",
                    "Give each pair a number that rises with its similarity, or use --label-map.",
                )
        return scores

    def check_expected(self, expected: Sequence[Answer]) -> None:
        if min(expected) == max(expected):
            raise InputError(
                "All the pairs have one score, so they cannot be ranked.", "Give more."
            )

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        """An answer is a pair's similarity, and the first text's embedding in float16."""
        return [
            [prediction.get("similarity"), _pack(prediction["embedding"])]
            for prediction in self.predict(runner, replace(examples, options={"pooling": True}))
        ]

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        rows = stacked(zip(map(cls.as_expected, answers), expected, strict=True))
        return {"spearman": SampleScores(rows, _spearman)}

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        pairs = zip(answers, others, strict=True)
        return embedding_agreement(((_unpack(a[1]), _unpack(b[1])) for a, b in pairs), len(others))

    def decoded_outputs(self) -> dict[str, Kind]:
        return {self._embedding_output(): "embedding"}

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        return answer[0]

    def check_request(self, unused_keys: Sequence[str], options: Collection[str]) -> list[str]:
        embedding = self._embedding_output()
        if "pooling" in options or embedding == self.info.main_output.name:
            return []
        return [
            f"These are the tokens' states. For the model's own {embedding!r}, send "
            '"parameters": {"pooling": true}.'
        ]


def _cosine(first: NDArray[Any], second: NDArray[Any]) -> float:
    if first.shape != second.shape:
        return 0.0
    if np.array_equal(first, second):
        return 1.0
    return min(float(normalize(first) @ normalize(second)), 1.0)


def _pack(embedding: NDArray[Any]) -> str:
    return base64.b64encode(normalize(embedding).astype("<f2").tobytes()).decode()


def _unpack(packed: str) -> NDArray[np.float64]:
    return np.frombuffer(base64.b64decode(packed), "<f2").astype(np.float64)


def _spearman(rows: NDArray[Any]) -> float:
    first, second = (normalize(ranks - ranks.mean()) for ranks in map(_ranks, rows.T))
    return float(first @ second)


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Rank the values. Equal values share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[Any] = (np.cumsum(counts) - (counts - 1) / 2)[groups]
    return ranks
