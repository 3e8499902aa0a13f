"""Predicting the loss in nDCG from how far a ranking departs from float's.

A drop that is measured on a few hundred queries is mostly chance, as each has only a few relevant
documents. Here every document is taken to be relevant with a probability that rises with float's
score: a softmax, whose temperature is fitted to the judgments. Swapping two documents of nearly
equal scores then costs nearly nothing, and losing a clear winner costs much.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# For one query, the ids of the best documents with their scores, best first.
Scored = Mapping[str, float]

# The temperatures to try, as multiples of the usual spread of one query's scores.
_TEMPERATURES = np.geomspace(0.05, 20, 30)


def predicted_losses(
    rankings: Sequence[Sequence[str]],
    floats: Sequence[Scored],
    judgments: Sequence[Mapping[str, float]],
    top: int,
) -> NDArray[np.float64]:
    """Return what each ranking should lose at `top`, as a share of float's mean discounted gain."""
    scores = [np.array([*own.values()]) for own in floats]
    grades = [
        np.array([max(known.get(name, 0), 0) for name in own])
        for own, known in zip(floats, judgments, strict=True)
    ]

    def likelihood(temperature: float) -> float:
        pairs = zip(scores, grades, strict=True)
        return sum(own @ _log_softmax(s / temperature) / own.sum() for s, own in pairs if own.any())

    spread = float(np.mean([own.std() for own in scores])) or 1.0
    temperature = max(spread * _TEMPERATURES, key=likelihood)
    gains = []
    for ranking, scored, own in zip(rankings, floats, scores, strict=True):
        chances = dict(zip(scored, np.exp(_log_softmax(own / temperature)), strict=True))
        ours = dcg([chances.get(name, 0) for name in ranking[:top]])
        gains.append((ours, dcg([*chances.values()][:top])))
    mine, theirs = np.array(gains).T
    return np.asarray((theirs - mine) / theirs.mean())


def dcg(gains: Sequence[float]) -> float:
    return float(sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1)))


def _log_softmax(values: NDArray[Any]) -> Any:
    return values - np.logaddexp.reduce(values)
