"""Scoring a language model on text: its perplexity, and how far it departs from a baseline.

Keeping every token's whole distribution would take gigabytes. So the baseline draws a few tokens
from each of its own, and another model reports its probabilities of just those. That gives an
unbiased estimate of the KL divergence.
"""

import base64
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolkit.tasks.common.task import Answer, SampleScores

_DRAWS = 8
# So many positions are normalized at once, which keeps the temporary arrays in the cache.
_BLOCK = 16


class WindowScore(NamedTuple):
    """A model's answer for one window of text. The arrays are packed as texts."""

    # The negative log-likelihood of its tokens, and their number.
    loss: float
    tokens: int
    # For each position: the likeliest token, the drawn ones, and their log-probabilities.
    best: str
    drawn: str
    log_probs: str


def _pack(values: NDArray[Any], dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _unpack(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)


def score_window(logits: NDArray[Any], ids: Sequence[int], drawn: str | None) -> WindowScore:
    """Score the logits at each of a window's tokens. `drawn` is the baseline's, if there is one."""
    logits, targets = logits[:-1], np.array(ids[1:])
    totals = np.empty(len(targets))
    chosen = np.zeros((len(targets), _DRAWS), np.int32)
    # One draw from each of eight equal parts of the probability has less variance than free draws.
    quantiles = (np.arange(_DRAWS) + np.random.default_rng(ids).random(chosen.shape)) / _DRAWS
    for start in range(0, len(targets), _BLOCK):
        block = logits[start : start + _BLOCK]
        peaks = block.max(axis=1)
        weights = np.exp(block - peaks[:, None])
        totals[start : start + _BLOCK] = peaks + np.log(weights.sum(axis=1, dtype=np.float64))
        for at, row in enumerate(() if drawn else weights.cumsum(axis=1, dtype=np.float64), start):
            chosen[at] = np.searchsorted(row, quantiles[at] * row[-1]).clip(max=len(row) - 1)
    chosen = _unpack(drawn, "<i4").reshape(chosen.shape) if drawn else chosen
    loss = float((totals - logits[np.arange(len(targets)), targets]).sum())
    log_probs = np.take_along_axis(logits, chosen, axis=1) - totals[:, None]
    packed = _pack(logits.argmax(axis=1), "<i4"), _pack(chosen, "<i4"), _pack(log_probs, "<f4")
    return WindowScore(loss, len(targets), *packed)


def perplexity(answers: Iterable[Answer]) -> SampleScores:
    """Return the perplexity, scaled so that its `points` are the usual figure."""
    rows = np.array([own[:2] for own in answers], np.float64)
    return SampleScores(rows, lambda own: np.exp(_per_token(own)) / 100, "percent higher")


def equal_top_tokens(answers: Iterable[Answer], baseline: Iterable[Answer]) -> SampleScores:
    rows = [
        ((_unpack(ours.best, "<i4") == _unpack(theirs.best, "<i4")).sum(), ours.tokens)
        for ours, theirs in _pairs(answers, baseline)
    ]
    return SampleScores(np.array(rows), _per_token)


def kl_divergence(answers: Iterable[Answer], baseline: Iterable[Answer]) -> SampleScores:
    """Return the divergence from the baseline's tokens, scaled so that its `points` are nats."""
    rows = []
    for ours, theirs in _pairs(answers, baseline):
        gaps = _unpack(ours.log_probs, "<f4").astype(np.float64) - _unpack(theirs.log_probs, "<f4")
        # The first term has a mean of zero, and cancels most of the second one's noise.
        rows.append(((np.expm1(gaps) - gaps).sum() / _DRAWS, ours.tokens))
    return SampleScores(np.array(rows), lambda own: _per_token(own) / 100, "higher")


def _pairs(
    answers: Iterable[Answer], baseline: Iterable[Answer]
) -> Iterable[tuple[WindowScore, WindowScore]]:
    return ((WindowScore(*a), WindowScore(*b)) for a, b in zip(answers, baseline, strict=True))


def _per_token(rows: NDArray[Any]) -> float:
    return float(rows[:, 0].sum() / rows[:, 1].sum())
