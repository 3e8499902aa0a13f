"""Scoring a model by the documents that it ranks first for each query."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PositiveInt

from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples, Feed
from toolkit.data.examples import concatenate
from toolkit.data.labels import given_labels
from toolkit.data.qrels import best_first
from toolkit.data.queries import QueryOptions, read_queries
from toolkit.data.search_folders import holds_queries
from toolkit.data.tables import LABEL_NAMES
from toolkit.errors import InputError, flag_for
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import TextProcessor
from toolkit.tasks.common.relevance import dcg, predicted_losses
from toolkit.tasks.common.task import (
    Answer,
    LabelMap,
    Options,
    Prediction,
    SampleScores,
    Task,
    stacked,
)
from toolkit.tasks.common.text_task import TextTask

# The names of the columns of a query and a document.
QUERY_PAIRS = tuple(
    ("query", name)
    for name in ("document", "doc", "passage", "text", "content", "answer", "response")
)
GRADE_NAMES = (("score", "relevance", "relevant", "grade", *LABEL_NAMES[0]),)
# A ranking keeps this many documents, and the first few of them count most.
KEPT, TOP = 100, 10
# Texts of this many characters make about four batches.
_CORE_CHARACTERS = 10_000
_STANDARD_ERRORS = 2
_NAMES = {own.name for own in fields(QueryOptions)}


class _QueryOptions(Options):
    split: str | None = None
    qrels: Path | None = None
    candidates: Path | None = None
    depth: PositiveInt | None = None


class Retrieval(Task):
    """How a task is scored on queries. An answer starts with the ranked ids and their scores.

    A worker answers single texts or pairs, and `answers_from` makes rankings of those answers.
    """

    name = "retrieval"
    processor_type = TextProcessor
    metrics = ("ndcg@10", "recall@100", "mrr@10")

    def __init__(self, task: "SearchTask") -> None:
        self.task, self.processor = task, task.processor
        self.bundle, self.info = task.bundle, task.info

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        return self.task.predict(runner, examples)

    def decoded_outputs(self) -> dict[str, Kind]:
        return self.task.decoded_outputs()

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        if label_map:
            raise InputError("--label-map is not for relevance grades.", "Leave it out.")
        return list(map(json.loads, given_labels(examples)))

    def check_expected(self, expected: Sequence[Answer]) -> None:
        if not any(grade > 0 for grades in expected for grade in grades.values()):
            raise InputError("No query has a relevant document.", "Give some a grade above 0.")

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        rows = stacked(map(_metrics, map(cls.as_expected, answers), expected))
        return dict(zip(cls.metrics, map(SampleScores, rows.T), strict=True))

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        rankings = (map(cls.as_expected, side) for side in (answers, others))
        return SampleScores(stacked(map(_overlap, *rankings)))

    @classmethod
    def predicted_loss(
        cls, answers: Sequence[Answer], floats: Sequence[Answer], expected: Sequence[Answer]
    ) -> float | None:
        scored = [dict(zip(own[0], own[1], strict=True)) for own in floats]
        losses = predicted_losses([own[0] for own in answers], scored, expected, TOP)
        # A few queries cause most of the loss, and the best of many candidates was lucky with them.
        return float(losses.mean() + _STANDARD_ERRORS * losses.std() / math.sqrt(len(losses)))

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        return answer[0]

    def model_inputs(self, examples: Examples) -> Examples:
        return self.task.typical_inputs(examples)


def ranked(scores: Mapping[str, float]) -> Answer:
    """Return the answer for a query whose documents have these scores."""
    names = best_first(scores)[:KEPT]
    return [names, [scores[name] for name in names]]


def _metrics(ranking: list[str], grades: dict[str, float]) -> tuple[float, float, float]:
    """Return trec_eval's ndcg_cut_10 and recall_100, and its recip_rank of the first ten."""
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    if not ideal:
        return 0.0, 0.0, 0.0
    gains = [max(grades.get(name, 0), 0) for name in ranking[:KEPT]]
    first = next((rank for rank, gain in enumerate(gains[:TOP], 1) if gain), math.inf)
    return dcg(gains[:TOP]) / dcg(ideal[:TOP]), sum(map(bool, gains)) / len(ideal), 1 / first


def _overlap(ours: list[str], theirs: list[str]) -> float:
    # Of ten candidates or fewer, any order has the same top ten, so the better half is compared.
    count = TOP if len(theirs) > TOP else max(len(theirs) // 2, 1)
    return len({*ours[:count]} & {*theirs[:count]}) / count


class SearchTask(TextTask):
    """A text task that also reads queries with their documents, and is then scored by retrieval."""

    retrieval_type: ClassVar[type[Retrieval]]
    # Whether it is too slow to compare each query with every document.
    reranks: ClassVar[bool] = False
    student_ratio = 0.5

    def for_data(self, examples: Examples) -> Task:
        return self.retrieval_type(self) if examples.corpus else self

    def keeps_cores_busy(self, examples: Examples, cores: int) -> bool:
        texts = (*examples.inputs, *(examples.pairs or ()))
        return len(examples) >= 4 * cores and sum(map(len, texts)) >= _CORE_CHARACTERS * cores

    @classmethod
    def read(
        cls, path: Path, columns: Columns, options: Mapping[str, Any] | None = None
    ) -> Examples:
        """Read data to calibrate or time on, which by default is not the test split."""
        found = cls._queries(path, columns, options or {}, "train")
        return cls.typical_inputs(found) if found else super().read(path, columns, options)

    @classmethod
    def read_for_tuning(cls, path: Path, columns: Columns, options: Mapping[str, Any]) -> Examples:
        found = cls._queries(path, columns, options, "train")
        found = found or concatenate(cls.table_chunks(path, columns))
        return replace(found, options=cls._own_options(options))

    @classmethod
    def read_chunks(
        cls, path: Path, columns: Columns, options: Mapping[str, Any]
    ) -> Iterator[Examples]:
        found, own = cls._queries(path, columns, options, "test"), cls._own_options(options)
        chunks = Feed.of(found).chunks if found else cls.table_chunks(path, columns)
        return (replace(chunk, options=own) for chunk in chunks)

    @classmethod
    @abstractmethod
    def typical_inputs(cls, queries: Examples) -> Examples:
        """Return unlabelled texts or pairs like those that the model sees in these searches."""

    @classmethod
    @abstractmethod
    def table_chunks(cls, path: Path, columns: Columns) -> Iterable[Examples]:
        """Read a table to score on. Pairs of a query and a document are grouped by their query."""

    @classmethod
    def _queries(
        cls, path: Path, columns: Columns, options: Mapping[str, Any], usual_split: str
    ) -> Examples | None:
        """Return the queries in `path`, or None if it is not a folder of queries."""
        given, own = {k: v for k, v in options.items() if k in _NAMES}, cls._own_options(options)
        if holds_queries(path):
            if columns != Columns():
                raise InputError(
                    f"{path} is a folder of queries and documents, which is read as it is.",
                    "Leave out the options for columns, sheets, headers and bad rows.",
                )
            chosen = QueryOptions(**_QueryOptions.validated(given))
            return replace(read_queries(path, chosen, usual_split, cls.reranks), options=own)
        if given:
            raise InputError(
                f"{flag_for(min(given))} is for a folder of queries and documents, and {path} is "
                "not one.",
                "Give --data a folder that has corpus.jsonl and queries.jsonl.",
            )
        return None

    @classmethod
    def _own_options(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return cls.options.validated({k: v for k, v in options.items() if k not in _NAMES})
