"""Shortening a query's documents to the parts that a reranker's score depends on most."""

from collections.abc import Sequence

import numpy as np

from toolkit.processors.tokenization import Row

# This share of an excerpt is the document's start, which often is its title.
_START_SHARE = 0.3
# How much a token counts for itself, and for the two on each side of it.
_WINDOW = np.array([1, 2, 3, 2, 1])


def excerpts(rows: Sequence[Row], start: int, closing: int, tokens: int) -> list[Row]:
    """Keep each document's start, and the surroundings of the tokens that the query has too.

    The rows have the same first `start` tokens, then a document, then `closing` special tokens. A
    token of the query counts for more if few documents have it, and for less each time it recurs.
    A row whose document has no more than `tokens` is returned as it is.
    """
    query = np.unique(rows[0].ids[:start])
    matches = [np.array(row.ids[start : len(row.ids) - closing])[:, None] == query for row in rows]
    rarity = np.log((len(rows) + 1) / (sum(own.any(axis=0) for own in matches) + 0.5))
    found = list(rows)
    for index, (row, own) in enumerate(zip(rows, matches, strict=True)):
        if len(own) > tokens:
            weights = np.convolve(own / own.cumsum(axis=0).clip(1) @ rarity, _WINDOW)[2:-2]
            weights[: round(_START_SHARE * tokens)] = np.inf
            best = start + np.sort(np.argsort(-weights, kind="stable")[:tokens])
            kept = [*range(start), *best.tolist(), *range(start + len(own), len(row.ids))]
            types = row.types and [row.types[at] for at in kept]
            found[index] = Row([row.ids[at] for at in kept], types)
    return found
