"""SciFact's test queries, and scoring a side's vectors or scores on them with pytrec_eval."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pytrec_eval
from common.search_sides import Call, Running

from toolkit.bundle import Bundle, Pooling
from toolkit.data.corpora import documents_in
from toolkit.data.queries import QueryOptions, read_queries

DEPTH = 50
_CALL_TEXTS = 512


@dataclass
class SearchCase:
    # The float model, whose prompts every side is given.
    source: Bundle
    folder: Path

    def __post_init__(self) -> None:
        self.reranks = self.source.info.task == "reranking"
        options = QueryOptions("test", depth=DEPTH if self.reranks else None)
        self._queries = read_queries(self.folder, options, "test", self.reranks)
        prompts = (self.source.info.pooling or Pooling()).named_prompts
        self.queries = [prompts["query"] + text for text in self._queries.inputs]
        found = documents_in(self._queries.corpus)
        self.documents = {name: prompts["document"] + text for name, text in found}

    @cached_property
    def reranking_calls(self) -> list[Call]:
        pairs = zip(self.queries, self._queries.candidates, strict=True)
        return [[query, *map(self.documents.get, names)] for query, names in pairs]

    def ndcg(self, side: Running, batch: int, kept: Path) -> np.ndarray:
        """Return each query's nDCG@10 in points. It is worked out once, and `kept` in a file."""
        if not kept.exists():
            runs = {str(at): own for at, own in enumerate(self._runs(side, batch))}
            qrels = {
                str(at): {name: int(grade) for name, grade in json.loads(own).items()}
                for at, own in enumerate(self._queries.labels)
            }
            found = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10"}).evaluate(runs)
            np.save(kept, [100 * found[at]["ndcg_cut_10"] for at in qrels])
        return np.load(kept)

    def _runs(self, side: Running, batch: int) -> list[dict[str, float]]:
        if self.reranks:
            names = self._queries.candidates
            scores = side.results(self.reranking_calls, batch).reshape(len(names), DEPTH)
        else:
            names, texts = [[*self.documents]] * len(self.queries), [*self.documents.values()]
            calls = [texts[at : at + _CALL_TEXTS] for at in range(0, len(texts), _CALL_TEXTS)]
            scores = side.results([self.queries], batch) @ side.results(calls, batch).T
        return [dict(zip(*own, strict=True)) for own in zip(names, scores.tolist(), strict=True)]
