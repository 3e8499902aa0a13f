"""How well one model's output agrees with another's, for each kind of output.

Each function takes our summaries and the baseline's, sample by sample. They may be on disk,
so a function passes over them again and keeps only a few numbers for each sample.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.agreement.moments import Moments
from toolkit.agreement.summaries import NOT_COUNTED, SURE, Summary
from toolkit.bundle import OutputKind
from toolkit.data.tables import in_chunks
from toolkit.tasks import SampleScores
from toolkit.tasks.common.embeddings import cosines, embedding_agreement
from toolkit.tasks.common.task import stacked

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
# The values of this many samples are unpacked at a time.
_BLOCK = 256


def class_agreement(ours: Summaries, theirs: Summaries) -> SampleScores:
    """Score the share of positions with the same class, or less if one class is being lost."""
    rows = np.empty((len(theirs), 2), np.int64)
    all_kept: Counter[int] = Counter()
    all_totals: Counter[int] = Counter()
    for index, (share, kept, sure) in enumerate(_class_matches(ours, theirs)):
        rows[index] = share
        all_kept.update(_tally(kept))
        all_totals.update(_tally(sure))
    # Among many classes, one will look bad by chance.
    z = NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / max(len(all_totals), 1))
    worst = min(all_totals, key=lambda c: _recall_bound(all_kept[c], all_totals[c], z), default=0)
    if _recall_bound(all_kept[worst], all_totals[worst], z) >= _share(rows):
        return (
            SampleScores(rows[:, 0] == 1) if (rows[:, 1] == 1).all() else SampleScores(rows, _share)
        )
    matches = _class_matches(ours, theirs)
    own = stacked(((kept == worst).sum(), (sure == worst).sum()) for _, kept, sure in matches)

    def overall(drawn: NDArray[Any]) -> float:
        hits, total = drawn[:, 2:].sum(axis=0)
        return min(_share(drawn), _recall_bound(hits, total, z))

    return SampleScores(np.hstack([rows, own]), overall)


def _class_matches(
    ours: Summaries, theirs: Summaries
) -> Iterator[tuple[tuple[int, int], NDArray[Any], NDArray[Any]]]:
    """Yield each sample's same and counted positions, the sure classes that we kept, and all."""
    for mine, reference in zip(ours, theirs, strict=True):
        (found, _), (wanted, weights) = mine.classes(), reference.classes()
        is_alike = len(found) == len(wanted)
        same = found == wanted if is_alike else np.zeros(len(wanted), bool)
        counted, sure = weights != NOT_COUNTED, weights == SURE
        share = int((same & counted).sum()), max(int(counted.sum()), not is_alike)
        yield share, wanted[sure & same], wanted[sure]


def _tally(classes: NDArray[Any]) -> dict[int, int]:
    if len(classes) < 2:
        return dict.fromkeys(classes.tolist(), 1)
    values, counts = np.unique(classes, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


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
    counts = np.empty((len(theirs), 2), np.int64)
    for index, (mine, reference) in enumerate(zip(ours, theirs, strict=True)):
        lower, higher = _lower_and_higher(mine, reference)
        is_high = higher >= threshold
        counts[index] = (lower[is_high] >= _NEAR_SHARE * higher[is_high]).sum(), is_high.sum()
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
    """Measure the errors in those samples whose values were kept, which are the first ones."""

    def pairs() -> Iterator[tuple[Summary, Summary]]:
        return takewhile(lambda pair: pair[0].packed_values, zip(ours, theirs, strict=True))

    by_size = {(own.channels, own.positions): own for _, own in pairs()}
    shapes = {values.shape for own in by_size.values() if (values := own.values()).size}
    # Samples with different numbers of channels are each taken as one channel.
    is_flat = len({channels for channels, _ in shapes}) != 1

    def arranged(values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(1, -1) if is_flat else values

    errors = (arranged(_squared_errors(a, b, b.values())).sum(axis=1) for a, b in pairs())
    if not shapes:
        is_off = stacked(float(own.sum() > 0) for own in errors)
        return ValueErrors(is_off, -MAX_SNR_DB if is_off.any() else MAX_SNR_DB)
    has_one_shape = len({math.prod(shape) for shape in shapes}) == 1
    by_channel, by_entry, positions = Moments(), Moments(), 0
    present = (arranged(values) for _, own in pairs() if (values := own.values()).size)
    for block in in_chunks(present, _BLOCK):
        joined = np.hstack(block)
        by_channel, positions = by_channel.adding(joined.T), positions + joined.shape[1]
        if has_one_shape:
            by_entry = by_entry.adding(np.stack(block))
    signal = _signal(by_channel, by_entry)
    groups = [list(range(len(signal)))] if _has_one_scale(kind) else _scale_groups(signal)
    # Each block has a row for each sample, and a column for each channel.
    rows = (np.broadcast_to(own, len(signal)) for own in errors)
    blocks = map(np.array, in_chunks(rows, _BLOCK))
    by_group = np.hstack([[block[:, group].mean(axis=1) for group in groups] for block in blocks])
    by_group *= by_group.shape[1] / positions
    shares, snr = [], MAX_SNR_DB
    for group, error in zip(groups, by_group, strict=True):
        floor = max(signal[group].mean(), 1e-30)
        shares.append(np.minimum(error / floor, 1e30))
        variance = max(by_channel.pooled_variance(group), floor)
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


def _signal(by_channel: Moments, by_entry: Moments) -> NDArray[np.float64]:
    """Return each channel's variance that depends on the input.

    A detector's boxes mostly follow a fixed grid, which a ruined model would still get right.
    """
    variance = by_channel.variance().filled(0)
    if by_entry.rows > 1:
        varying = by_entry.variance(ddof=1).mean(axis=1).filled(0)
        variance = np.clip(varying, 0.01 * variance, variance)
    # The floor keeps a channel that barely varies from magnifying rounding noise.
    floored: NDArray[np.float64] = np.maximum(variance, (1e-3 * by_channel.mean) ** 2)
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
    by_size = {(own.channels, own.positions): own for side in (ours, theirs) for own in side}
    if len({len(own.values()) for own in by_size.values()}) > 1:
        return SampleScores(np.zeros(len(theirs)))
    pairs = ((a.values().T, b.values().T) for a, b in zip(ours, theirs, strict=True))
    samples = (
        (a.mean(axis=0), b.mean(axis=0), cosines(a, b).mean() if a.shape == b.shape else 0)
        for a, b in pairs
    )
    with np.errstate(invalid="ignore"):
        return embedding_agreement(samples, len(theirs))
