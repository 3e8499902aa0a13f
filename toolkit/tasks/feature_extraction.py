"""Texts in; their tokens' states, or one embedding for each, out."""

import base64
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import BundleInfo, Pooling
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.data.columns import SCORE_NAMES
from toolkit.data.labels import given_labels
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError
from toolkit.tasks.base import Answer, LabelMap, Marks, Options, Prediction
from toolkit.tasks.embeddings import embedding_marks
from toolkit.tasks.encoding import Row
from toolkit.tasks.engine import Engine
from toolkit.tasks.raw_outputs import of_several_rows
from toolkit.tasks.text import CutOptions, TextTask

_POOLS: dict[str, Any] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}
# What exporters call an embedding that the graph makes itself. BERT's `pooler_output` is not one.
_EMBEDDING_NAMES = re.compile(
    r"(sentence|text|pooled)[_ ]?embed(ding)?s?|embeddings?|dense_vecs", re.IGNORECASE
)


class _Options(CutOptions):
    pooling: bool = False


class FeatureExtraction(TextTask):
    """The two texts of a pair are embedded apart, and compared by their cosine."""

    name = "feature-extraction"
    metrics = ("spearman",)
    options: ClassVar[type[Options]] = _Options
    run_options: ClassVar[dict[str, Any]] = {"pooling": True}
    label_names = SCORE_NAMES

    def check(self) -> None:
        name = self.info.main_output.name
        output = read_cases(self.bundle.path)[0].outputs[name]
        if output.ndim not in (2, 3) or output.dtype.kind != "f" or self.bundle.labels():
            raise self._unfit(name, "a state for each token, or an embedding")

    def _rows(self, examples: Examples) -> list[Row]:
        limit = self.info.pooling.max_length if self.info.pooling else None
        return self.encoder.rows([*examples.inputs, *(examples.pairs or ())], None, limit)[0]

    def _predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        options, texts = _Options.of(examples.options), [*examples.inputs, *(examples.pairs or ())]
        pooling = (self.info.pooling or Pooling()) if options.pooling else None
        if pooling and pooling.unsupported:
            raise InputError(
                f"The sentence embedding of {self.info.name} needs {pooling.unsupported}, which "
                "toolkit does not have.",
                "Use its token states, or export the whole model to ONNX.",
            )
        limit = self.encoder.limit(options.max_length or (pooling.max_length if pooling else None))
        with engine.stage("preprocessing"):
            if pooling:
                texts = [(text.lower() if pooling.lower_case else text).strip() for text in texts]
            rows, cut = self.encoder.rows(texts, None, limit)
        engine.note_cut(len({place % len(examples) for place in cut}), limit)
        values: list[Any] = [None] * len(rows)
        name = (own_embedding(self.info) if pooling else None) or self.info.main_output.name
        others: list[Prediction] = [{}] * len(rows)
        for places, (output,) in self._outputs(engine, rows, examples, name, others=others):
            for place, own in zip(places, output, strict=False):
                # A graph that pools by itself has no token states.
                states = own[: len(rows[place].ids)] if own.ndim == 2 else own[None]
                values[place] = _pooled(states, pooling) if pooling else states
        key = "embedding" if pooling else "states"
        found = [{key: value} for value in values[: len(examples)]]
        for own, second in zip(found, values[len(examples) :], strict=False):
            own[f"pair_{key}"] = second
            if pooling:
                own["similarity"] = _cosine(own[key], second)
        if examples.pairs:
            others = [of_several_rows(others[at :: len(found)]) for at in range(len(found))]
        return [own | more for own, more in zip(found, others, strict=True)]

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
                    "Give each pair a number that rises with its likeness, or use --label-map.",
                )
        if len(set(scores)) < 2:
            raise InputError(
                "All the pairs have one score, so they cannot be ranked.", "Give more."
            )
        return scores

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        """A pair's similarity, and the first text's embedding in few bytes."""
        return [
            [own.get("similarity"), _packed(own["embedding"])]
            for own in self.predict(engine, replace(examples, options={"pooling": True}))
        ]

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        rows = np.array([list(map(cls.brief, answers)), expected]).T
        return {"spearman": Marks(rows, _spearman)}

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> Marks:
        ours, theirs = (np.array([_unpacked(own[1]) for own in side]) for side in (answers, others))
        return embedding_marks(ours, theirs)

    def decoded_outputs(self) -> dict[str, Kind]:
        return {own_embedding(self.info) or self.info.main_output.name: "embedding"}

    @staticmethod
    def brief(answer: Answer) -> Answer:
        return answer[0]


def own_embedding(info: BundleInfo) -> str | None:
    """The output in which the graph gives its own embedding, unless the user named another."""
    outputs = () if info.output_name else info.outputs
    vectors = (spec.name for spec in outputs if len(spec.shape) == 2)
    return next(filter(_EMBEDDING_NAMES.fullmatch, vectors), None)


def _pooled(states: NDArray[Any], pooling: Pooling) -> NDArray[np.float32]:
    joined = np.concatenate([_POOLS[mode](states) for mode in pooling.modes]).astype(np.float32)
    return _unit(joined) if pooling.normalize else joined


def _unit(vector: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))


def _cosine(first: NDArray[Any], second: NDArray[Any]) -> float:
    if first.shape != second.shape:
        return 0.0
    return 1.0 if np.array_equal(first, second) else min(float(_unit(first) @ _unit(second)), 1.0)


def _packed(embedding: NDArray[Any]) -> str:
    return base64.b64encode(_unit(embedding).astype("<f2").tobytes()).decode()


def _unpacked(packed: str) -> NDArray[np.float64]:
    return np.frombuffer(base64.b64decode(packed), "<f2").astype(np.float64)


def _spearman(rows: NDArray[Any]) -> float:
    first, second = (_unit(ranks - ranks.mean()) for ranks in map(_ranks, rows.T))
    return float(first @ second)


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Equal values share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[Any] = (np.cumsum(counts) - (counts - 1) / 2)[groups]
    return ranks
