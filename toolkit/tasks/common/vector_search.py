"""Retrieval with an embedding model: indexing a corpus, and exact search in that index."""

import base64
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.bundle import Pooling
from toolkit.data import Examples
from toolkit.data.corpora import documents_in
from toolkit.data.tables import in_chunks
from toolkit.files import locked, staged, value_digest
from toolkit.processors.runner import BatchRunner, index_ranges
from toolkit.tasks.common.embeddings import unit_rows
from toolkit.tasks.common.pooling import EmbeddingOptions
from toolkit.tasks.common.retrieval import KEPT, Retrieval, ranked
from toolkit.tasks.common.task import Answer, RunningModel

Vectors = NDArray[Any]

# Raise this when the same model and corpus would give other vectors.
_INDEX_VERSION = 1
_BLOCK_ROWS, _TIMED_TEXTS = 1024, 500
# Each orders the documents for every query as its similarity does.
_SIMILARITIES: dict[str, Callable[[Vectors, Vectors], Any]] = {
    "cosine": lambda queries, documents: unit_rows(queries) @ unit_rows(documents).T,
    "dot": lambda queries, documents: queries @ documents.T,
    "euclidean": lambda queries, documents: 2 * queries @ documents.T - (documents**2).sum(axis=1),
    "manhattan": lambda queries, documents: [-abs(documents - q).sum(axis=1) for q in queries],
}


class VectorSearch(Retrieval):
    """An answer also has the query's vector, and the index that it was searched in."""

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        vectors = (own["embedding"] for own in self.predict(runner, examples))
        return [base64.b64encode(own.astype("<f4").tobytes()).decode() for own in vectors]

    def answers_from(self, model: RunningModel, examples: Examples) -> list[Answer]:
        prompts = self._pooling(examples).named_prompts
        queries = self._to_embed(examples, examples.inputs, prompts["query"])
        vectors = model.answers(queries)
        index = self._index(model, examples, prompts["document"])
        rankings = self._search(vectors, index, examples)
        return [[*own, vector, str(index)] for own, vector in zip(rankings, vectors, strict=True)]

    def on_baseline_index(
        self, answers: Sequence[Answer], baseline: Sequence[Answer], chunks: Iterator[Examples]
    ) -> list[Answer] | None:
        *_, vector, index = baseline[0]
        if len(vector) != len(answers[0][2]):
            return None
        vectors = (answer[2] for answer in answers)
        return [
            ranking
            for chunk in chunks
            for ranking in self._search(list(islice(vectors, len(chunk))), Path(index), chunk)
        ]

    def timed_calls(self, examples: Examples) -> list[Examples]:
        texts = self.model_inputs(examples).sample(_TIMED_TEXTS).inputs
        prompt = self._pooling(examples).named_prompts["document"]
        return [self._to_embed(examples, [text], prompt) for text in texts]

    def _pooling(self, examples: Examples) -> Pooling:
        options = self.task.options.of(examples.options)
        assert isinstance(options, EmbeddingOptions)
        return options.applied_to(self.info.pooling or Pooling())

    @staticmethod
    def _to_embed(examples: Examples, texts: Sequence[str], prompt: str) -> Examples:
        options = {"pooling": True, **examples.options, "prompt": prompt}
        return Examples(examples.source, tuple(texts), corpus=examples.corpus, options=options)

    def _index(self, model: RunningModel, examples: Examples, prompt: str) -> Path:
        """Return a file of the corpus's vectors, which is made once for each model and runtime."""
        corpus = examples.corpus
        assert corpus
        key = value_digest([_INDEX_VERSION, model.key, dict(examples.options)])[:16]
        index = corpus.with_suffix(f".{key}.vectors")
        with locked(index.name, "indexing the same corpus"):
            if index.exists():
                return index
            title = f"Indexing the corpus with {self.info.name} ({self.info.variant})"
            with (
                progress.step(title, sum(1 for _ in documents_in(corpus))) as advance,
                staged(index) as temporary,
                temporary.open("wb") as stream,
            ):
                for block in in_chunks((text for _, text in documents_in(corpus)), _BLOCK_ROWS):
                    found = model.answers(self._to_embed(examples, block, prompt), advance, False)
                    stream.writelines(map(base64.b64decode, found))
        return index

    def _search(self, packed: Sequence[str], index: Path, examples: Examples) -> list[Answer]:
        assert examples.corpus
        queries = np.array([np.frombuffer(base64.b64decode(own), "<f4") for own in packed], float)
        ids = [name for name, _ in documents_in(examples.corpus)]
        documents = np.memmap(index, "<f4", "r", shape=(len(ids), queries.shape[1]))
        similarity = _SIMILARITIES[self._pooling(examples).similarity]

        def scores(some: Vectors, rows: Sequence[int]) -> Vectors:
            # Rounding gives copies of a document equal scores, wherever they stand in the corpus.
            return np.asarray(similarity(some, documents[list(rows)].astype(float)), np.float32)

        if examples.candidates is None:
            return _best_of_all(lambda rows: scores(queries, rows), ids)
        row_of, rankings = {name: row for row, name in enumerate(ids)}, []
        for query, names in zip(queries, examples.candidates, strict=True):
            found = scores(query[None], [row_of[name] for name in names])[0]
            rankings.append(ranked(dict(zip(names, found.tolist(), strict=True))))
        return rankings


def _best_of_all(scores: Callable[[Sequence[int]], Vectors], ids: list[str]) -> list[Answer]:
    """Rank every document as `best_first` would, holding the scores of only one block at a time."""
    order = np.array(sorted(range(len(ids)), key=ids.__getitem__, reverse=True))
    best = scores([])
    rows = np.empty(best.shape, int)
    for block in index_ranges(len(ids), _BLOCK_ROWS):
        found = scores(order[block].tolist())
        best = np.hstack([best, found])
        rows = np.hstack([rows, np.broadcast_to(order[block], found.shape)])
        kept = np.argsort(-best, axis=1, kind="stable")[:, :KEPT]
        best, rows = (np.take_along_axis(own, kept, axis=1) for own in (best, rows))
    return [[[ids[at] for at in own], s] for own, s in zip(rows, best.tolist(), strict=True)]
