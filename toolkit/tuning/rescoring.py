"""Working out what a reranker's cascade would answer and lose, from each of its stages alone."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from toolkit.bundle.cascade import Rescoring
from toolkit.tasks import Answer
from toolkit.tasks.common.retrieval import TOP, Retrieval, ranked


def rescored(short: Sequence[Answer], full: Sequence[Answer], rescoring: Rescoring) -> list[Answer]:
    """Return a cascade's answers, given those from the excerpts and those from whole documents."""
    answers = []
    for (names, scores), exact in zip(short, full, strict=True):
        known, best = dict(zip(*exact, strict=True)), names[: rescoring.count_among(len(names))]
        better = {name: known.get(name, -np.inf) for name in best}
        answers.append(ranked(dict(zip(names, scores, strict=True)) | better))
    return answers


def queries_at_risk(
    short: Sequence[Answer], candidates: Sequence[Sequence[str]], judgments: Sequence[Answer]
) -> set[int]:
    """Return the queries with a relevant candidate that a cascade might not rescore."""
    return {
        at
        for at, (answer, names, grades) in enumerate(zip(short, candidates, judgments, strict=True))
        if any(grades.get(name, 0) > 0 for name in {*names} - {*answer[0][:TOP]})
    }


def missed_points(
    short: Sequence[Answer],
    full: Mapping[int, Answer],
    judgments: Sequence[Answer],
    rescoring: Rescoring,
) -> float:
    """Estimate the points of nDCG that the first stage loses, and add one standard error.

    `full` has only the queries at risk. The others are taken to lose nothing, as all of their
    relevant documents are rescored.
    """
    losses = np.zeros(len(short))
    if full:
        exact, grades = [*full.values()], [judgments[at] for at in full]
        ours = rescored([short[at] for at in full], exact, rescoring)
        before, after = (
            Retrieval.score(own, grades)[Retrieval.metrics[0]] for own in (exact, ours)
        )
        losses[[*full]] = 100 * (before.rows - after.rows)
    return float(losses.mean() + losses.std() / math.sqrt(len(losses)))
