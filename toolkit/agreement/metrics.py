"""How well one model's output agrees with another's, for each kind of output.

Each function takes our summaries and the baseline's, sample by sample.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.agreement.summaries import NOT_COUNTED, SURE, Summary
from toolkit.bundle import OutputKind
from toolkit.tasks import SampleScores
from toolkit.tasks.common.embeddings import cosines, embedding_agreement

Summaries = Sequence[Summary]

# A class that keeps this share of its positions has not vanished. Thin lines are mostly edge.
_ENOUGH_RECALL = 0.8
_FALSE_ALARM_RATE = 0.001
# A score is high from this share of the baseline's highest, and has found nothing under this.
_HIGH_SHARE, _NOTHING_FOUND = 0.5, 0.1
# Two scores are the same if the lower is this share of the higher.
_NEAR_SHARE = 0.75
# Channels are judged together while their standard deviations are within this factor.
_SAME_SCALE = 3
MAX_SNR_DB = 150.0


def class_agreement(ours: Summaries, theirs: Summaries) -> SampleScores:
    """Score the share of positions with the same class, or less if one class is being lost."""
    shares: list[tuple[int, int]] = []
    kept: list[Counter[int]] = []
    totals: list[Counter[int]] = []
    for mine, reference in zip(ours, theirs, strict=True):
        (found, _), (wanted, weights) = mine.classes(), reference.classes()
        is_alike = len(found) == len(wanted)
        same = found == wanted if is_alike else np.zeros(len(wanted), bool)
        counted, sure = weights != NOT_COUNTED, weights == SURE
        shares.append((int((same & counted).sum()), max(int(counted.sum()), not is_alike)))
        kept.append(_tally(wanted[sure & same]))
        totals.append(_tally(wanted[sure]))
    rows = np.array(shares)
    all_kept, all_totals = _total(kept), _total(totals)
    # Among many classes, one will look bad by chance.
    z = NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / max(len(all_totals), 1))
    worst = min(all_totals, key=lambda c: _recall_bound(all_kept[c], all_totals[c], z), default=0)
    if _recall_bound(all_kept[worst], all_totals[worst], z) >= _share(rows):
        return (
            SampleScores(rows[:, 0] == 1) if (rows[:, 1] == 1).all() else SampleScores(rows, _share)
        )
    own = [(hits[worst], total[worst]) for hits, total in zip(kept, totals, strict=True)]

    def overall(drawn: NDArray[Any]) -> float:
        hits, total = drawn[:, 2:].sum(axis=0)
        return min(_share(drawn), _recall_bound(hits, total, z))

    return SampleScores(np.hstack([rows, own]), overall)


def _tally(classes: NDArray[Any]) -> Counter[int]:
    values, counts = np.unique(classes, return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))


def _total(tallies: Sequence[Counter[int]]) -> Counter[int]:
    total: Counter[int] = Counter()
    for tally in tallies:
        total.update(tally)
    return total


def _recall_bound(kept: int, total: int, z: float) -> float:
    """Return the top of Wilson's interval for one class's recall, as a share of what is enough."""
    if not total:
        return 1.0
    spread = z * math.sqrt(kept * (1 - kept / total) + z**2 / 4)
    return min(float((kept + z**2 / 2 + spread) / (total + z**2)) / _ENOUGH_RECALL, 1.0)


def _share(rows: NDArray[Any]) -> float:
    part, whole = rows[:, :2].sum(axis=0)
    return float(part / whole) if whole else 1.0


def highest_score(summaries: Summaries) -> float:
    return max(float(summary.scores().max(initial=0)) for summary in summaries)


def score_agreement(ours: Summaries, theirs: Summaries) -> SampleScores | None:
    """Score the share of the high entries of either model that are about as high in both.

    The result is None if neither model finds anything.
    """
    top = highest_score(theirs)
    threshold = _HIGH_SHARE * (top if top >= _NOTHING_FOUND else 1)
    rows = []
    for mine, reference in zip(ours, theirs, strict=True):
        lower, higher = _lower_and_higher(mine, reference)
        is_high = higher >= threshold
        rows.append(((lower[is_high] >= _NEAR_SHARE * higher[is_high]).sum(), is_high.sum()))
    counts = np.array(rows)
    return SampleScores(counts, _share) if counts.any() else None


def error_share(kind: OutputKind, ours: Summaries, theirs: Summaries) -> float:
    """Return the squared error as a share of the signal, which shows even small changes."""
    errors = value_errors(kind, ours, theirs)
    if kind.kind != "scores":
        return float(errors.shares.mean())
    return max(_score_error(ours, theirs), 10 ** (-errors.snr_db / 10))


def _score_error(ours: Summaries, theirs: Summaries) -> float:
    error = energy = 0.0
    for mine, reference in zip(ours, theirs, strict=True):
        lower, higher = _lower_and_higher(mine, reference)
        error += float(((higher - lower) ** 2).sum())
        energy += float((higher**2).sum())
    return error / energy if energy else 0.0


def _lower_and_higher(mine: Summary, reference: Summary) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the lower and the higher of each pair of scores. A missing detection scores 0."""
    pair = mine.scores(), reference.scores()
    length = max(map(len, pair))
    first, second = (np.pad(own, (0, length - len(own))) for own in pair)
    return np.minimum(first, second), np.maximum(first, second)


@dataclass(frozen=True)
class ValueErrors:
    """The errors in the group of channels that is furthest off."""

    # For each sample, the squared error as a share of the signal's variance.
    shares: NDArray[np.float64]
    snr_db: float

    def sample_scores(self) -> SampleScores:
        """Score the share of the variance that is explained (R squared), so 20 dB is 99."""
        return SampleScores(self.shares, lambda drawn: max(1 - drawn.mean(), 0.0))


def value_errors(kind: OutputKind, ours: Summaries, theirs: Summaries) -> ValueErrors:
    wanted = [summary.values() for summary in theirs]
    errors = [_squared_errors(*own) for own in zip(ours, theirs, wanted, strict=True)]
    if len({len(own) for own in wanted if own.size}) != 1:
        wanted, errors = ([own.reshape(1, -1) for own in side] for side in (wanted, errors))
    present = [np.ma.masked_invalid(own) for own in wanted if own.size]
    if not present:
        is_off = np.array([float(own.sum() > 0) for own in errors])
        return ValueErrors(is_off, -MAX_SNR_DB if is_off.any() else MAX_SNR_DB)
    joined = np.ma.masked_invalid(np.hstack([own for own in wanted if own.size]))
    signal = _signal(present, joined)
    # A row for each sample, and a column for each channel.
    per_channel = np.array([np.broadcast_to(own.sum(axis=1), len(joined)) for own in errors])
    per_channel = per_channel * len(errors) / joined.shape[1]
    shares, snr = [], MAX_SNR_DB
    for group in [list(range(len(signal)))] if _has_one_scale(kind) else _scale_groups(signal):
        error, floor = per_channel[:, group].mean(axis=1), max(signal[group].mean(), 1e-30)
        shares.append(np.minimum(error / floor, 1e30))
        variance = max(float(np.ma.filled(joined[group].var(), 0)), floor)
        snr = min(snr, 10 * math.log10(variance / np.clip(error.mean(), 1e-200, 1e200)))
    return ValueErrors(max(shares, key=np.mean), max(snr, -MAX_SNR_DB))


def _has_one_scale(kind: OutputKind) -> bool:
    """Whether the channels are probabilities, among which noise in an unseen class is harmless."""
    is_probability = kind.kind in ("classes", "scores") and not kind.is_logit
    return is_probability and "values" not in kind.alternatives


def _squared_errors(mine: Summary, reference: Summary, wanted: NDArray[Any]) -> NDArray[Any]:
    if (mine.channels, mine.positions) != (reference.channels, reference.positions):
        return np.full(wanted.shape if wanted.size else (1, 1), 1e60)
    if not wanted.size:
        return np.zeros((1, 1))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num((mine.values() - wanted) ** 2, nan=1e60, posinf=1e60)
    return np.where(np.isfinite(wanted), errors, 0)


def _signal(samples: Sequence[Any], joined: Any) -> NDArray[np.float64]:
    """Return each channel's variance that depends on the input.

    A detector's boxes mostly follow a fixed grid, which a ruined model would still get right.
    """
    variance = joined.var(axis=1).filled(0)
    if len(samples) > 1 and len({own.shape for own in samples}) == 1:
        varying = np.ma.stack(samples).var(axis=0, ddof=1).mean(axis=1).filled(0)
        variance = np.clip(varying, 0.01 * variance, variance)
    # The floor keeps a channel that barely varies from magnifying rounding noise.
    floored: NDArray[np.float64] = np.maximum(variance, (1e-3 * joined.mean(axis=1).filled(0)) ** 2)
    return floored


def _scale_groups(signal: NDArray[Any]) -> list[list[int]]:
    """Group the channels by scale. Among many, a few nearly silent ones join the group above."""
    groups: list[list[int]] = []
    for channel in np.argsort(-signal, kind="stable").tolist():
        is_smaller = groups and 0 < signal[channel] * _SAME_SCALE**2 < signal[groups[-1][0]]
        if is_smaller or not groups:
            groups.append([])
        groups[-1].append(channel)
    merged = groups[:1]
    for group in groups[1:]:
        if len(group) < len(signal) // 32:
            merged[-1] += group
        else:
            merged.append(group)
    return merged


def vector_agreement(ours: Summaries, theirs: Summaries) -> SampleScores:
    """Score embeddings. A sample with several vectors finds its neighbours by their mean."""
    pairs = [(a.values().T, b.values().T) for a, b in zip(ours, theirs, strict=True)]
    if len({own.shape[1] for pair in pairs for own in pair}) > 1:
        return SampleScores(np.zeros(len(pairs)))
    alike = np.array([cosines(a, b).mean() if a.shape == b.shape else 0 for a, b in pairs])
    with np.errstate(invalid="ignore"):
        mine, reference = (np.array([pair[side].mean(axis=0) for pair in pairs]) for side in (0, 1))
    return embedding_agreement(mine, reference, alike)
