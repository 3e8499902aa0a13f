"""Cutting queries and their corpus down to what the time budget can score many times."""

import json
from dataclasses import replace
from functools import reduce
from itertools import chain, zip_longest
from operator import add
from statistics import fmean

from toolkit import progress
from toolkit.data import Examples
from toolkit.data.corpora import documents_in, keep_corpus
from toolkit.data.queries import best_by_bm25
from toolkit.tuning.split import Part, Parts

# The shares of the budget that float may take to rerank for both parts, and to index the corpus.
_RERANKING_SHARE, _INDEXING_SHARE = 0.18, 0.07
_MIN_QUERIES, _MIN_DOCUMENTS = 16, 300
# The documents that the queries need may take this share of a corpus that is cut down.
_NEEDED_SHARE = 0.6
_BM25_DEPTH = 100
# A reranker's first stage is cheap enough to be checked on so many times the queries.
_SPARE_PER_QUERY = 10


def with_fewer_queries(parts: Parts, pair_seconds: float, budget: float) -> Parts:
    """Cut both parts down for a reranker, whose work grows with the number of queries."""
    seconds = pair_seconds * fmean(map(len, parts.search.examples.candidates or ()))
    size = max(int(_RERANKING_SHARE * budget / (2 * seconds)), _MIN_QUERIES)
    left = [own[size:] for own in (parts.search, parts.confirm) if len(own) > size]
    spare = reduce(add, left)[: _SPARE_PER_QUERY * size] if left else None
    return replace(parts, search=parts.search[:size], confirm=parts.confirm[:size], spare=spare)


def with_smaller_corpus(parts: Parts, text_seconds: float, budget: float) -> Parts:
    """Cut an embedding model's corpus down to the relevant documents and their nearest rivals."""
    corpus, sides = parts.search.examples.corpus, (parts.search, parts.confirm)
    assert corpus
    limit = max(int(_INDEXING_SHARE * budget / text_seconds), _MIN_DOCUMENTS)
    ids = dict.fromkeys(name for name, _ in documents_in(corpus))
    if len(ids) <= limit:
        return parts
    has_candidates = parts.search.examples.candidates is not None
    kept, size = set[str](), 0
    for first, second in zip_longest(*(_needed(own.examples) for own in sides), fillvalue=()):
        if size >= _MIN_QUERIES and len(kept) >= limit * (1 if has_candidates else _NEEDED_SHARE):
            break
        kept, size = kept.union(ids.keys() & {*first, *second}), size + 1
    search, confirm = (own[:size] for own in sides)
    if not has_candidates:
        queries = [*search.examples.inputs, *confirm.examples.inputs]
        with progress.reporting_to(progress.WarningKeeper()):
            rivals = zip(*best_by_bm25(queries, corpus, _BM25_DEPTH), strict=True)
        for name in chain(*rivals, ids):
            if len(kept) >= limit:
                break
            kept.add(name)
    progress.note(f"To fit the budget, candidates index {len(kept):,} of {len(ids):,} documents.")
    smaller = keep_corpus(documents_in(corpus, kept))

    def searching_it(part: Part) -> Part:
        return replace(part, examples=replace(part.examples, corpus=smaller))

    return replace(parts, search=searching_it(search), confirm=searching_it(confirm))


def _needed(queries: Examples) -> list[tuple[str, ...]]:
    """Return each query's candidates, or else the documents that are relevant to it."""
    if queries.candidates:
        return list(queries.candidates)
    judgments = map(json.loads, queries.labels or ["{}"] * len(queries))
    return [tuple(name for name, grade in own.items() if grade > 0) for own in judgments]
