"""The agreement of two models' embeddings."""

import base64
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.tasks.common.task import SampleScores

# Neighbours are looked for among this many vectors at a time.
_BLOCK = 1000
_MIN_FOR_NEIGHBOURS, _MAX_NEIGHBOURS = 16, 10


def unit_rows(vectors: NDArray[Any]) -> NDArray[np.float64]:
    """Scale each row to length 1. A row that is zero or not finite becomes zero."""
    rows = np.where(np.isfinite(vectors).all(axis=-1, keepdims=True), vectors, 0).astype(np.float64)
    units: NDArray[np.float64] = rows / np.maximum(np.linalg.norm(rows, axis=-1)[..., None], 1e-30)
    return units


def pack(embedding: NDArray[Any]) -> str:
    """Return an embedding's direction in float16, as text."""
    return base64.b64encode(unit_rows(embedding).astype("<f2").tobytes()).decode()


def unpack(packed: str) -> NDArray[np.float64]:
    return np.frombuffer(base64.b64decode(packed), "<f2").astype(np.float64)


def cosines(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.float64]:
    """Return the cosine of each pair of rows, from 0 to 1."""
    found = (unit_rows(ours) * unit_rows(theirs)).sum(axis=-1).clip(0, 1)
    return np.where((ours == theirs).all(axis=-1), 1.0, found)


def embedding_agreement(samples: Iterator[tuple[Any, ...]], count: int) -> SampleScores:
    """Score by the lower of the mean cosine and the share of unchanged nearest neighbours.

    The cosine alone stays high when all vectors share a large offset, however they are mixed up.
    A sample is our vector and theirs, and then their cosine if each is the mean of several.
    """
    rows = np.empty((count, 2))
    for block in np.array_split(rows, -(-count // _BLOCK)):
        ours, theirs, *similarity = map(np.array, zip(*islice(samples, len(block)), strict=True))
        if ours.shape != theirs.shape:
            return SampleScores(np.zeros(count))
        block[:, 0] = similarity[0] if similarity else cosines(ours, theirs)
        block[:, 1] = _keeps_neighbour(ours, theirs)
    return SampleScores(rows, lambda drawn: drawn.mean(axis=0).min())


def _keeps_neighbour(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether our nearest neighbour is among their nearest few, since near ties may swap."""
    count = len(ours)
    if count < _MIN_FOR_NEIGHBOURS:
        return np.ones(count, bool)
    mine, reference = (unit @ unit.T - 3 * np.eye(count) for unit in map(unit_rows, (ours, theirs)))
    few = min(count // 4, _MAX_NEIGHBOURS)
    least = np.partition(reference, -few, axis=1)[:, -few]
    kept: NDArray[np.bool_] = reference[np.arange(count), mine.argmax(axis=1)] >= least - 1e-12
    return kept
