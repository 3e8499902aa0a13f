"""Estimates with 95% intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist, fmean, stdev

CONFIDENCE = 0.95
Z = NormalDist().inv_cdf(0.975)

# Memory layout makes one process up to this much faster than another with the same model, for as
# long as it runs. No number of rounds averages that away.
WINNING_MARGIN = 1.03


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


NO_CHANGE = Estimate(1.0, 1.0, 1.0)
NO_DROP = Estimate(0.0, 0.0, 0.0)


def proportion(hits: int, total: int) -> Estimate:
    """A share in points, with Wilson's interval."""
    share, weight = hits / total, Z**2 / total
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(100 * hits / total, 100 * max(centre - half, 0), 100 * min(centre + half, 1))


def binomial_upper_bound(hits: int, total: int) -> float:
    """A share's exact one-sided 95% upper bound in points (Clopper and Pearson, 1934)."""
    if hits >= total:
        return 100.0
    log_choose = list(
        accumulate((math.log((total - k) / (k + 1)) for k in range(hits)), initial=0.0)
    )

    def at_most_hits(share: float) -> float:
        odds, none = math.log(share / (1 - share)), total * math.log1p(-share)
        return math.fsum(math.exp(ways + none + k * odds) for k, ways in enumerate(log_choose))

    return 100 * _bisect(lambda share: at_most_hits(share) > 1 - CONFIDENCE, 1e-15, 1 - 1e-15)


def samples_to_bound(points: float) -> int:
    """The fewest samples whose `binomial_upper_bound` is within `points`, if they have no hit."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-points / 100))


def paired_drop(lost: int, gained: int, total: int) -> Estimate:
    """Points lost against a baseline on the same samples, with Tango's score interval.

    `lost` samples are right only in the baseline, and `gained` ones only in the other model.
    """

    def score(drop: float) -> float:
        linear = (2 * total - lost + gained) * drop - lost - gained
        root = math.sqrt(max(linear**2 + 8 * total * gained * drop * (1 - drop), 0))
        variance = total * ((root - linear) / (2 * total) + drop * (1 - drop))
        return (lost - gained - total * drop) / math.sqrt(max(variance, 1e-18))

    drop = (lost - gained) / total
    low = _bisect(lambda value: score(value) > Z, -1, drop)
    high = _bisect(lambda value: score(value) > -Z, drop, 1)
    return Estimate(100 * (lost - gained) / total, 100 * low, 100 * high)


def paired_ratio(values: Sequence[float], references: Sequence[float]) -> Estimate:
    """The geometric mean of the ratios in each round, with Student's interval.

    Pairing by round cancels whatever slowed the whole machine at the time.
    """
    logs = [math.log(a / b) for a, b in zip(values, references, strict=True)]
    centre = fmean(logs)
    half = _student_quantile(len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    return Estimate(math.exp(centre), math.exp(centre - half), math.exp(centre + half))


def unpaired_ratio(values: Sequence[float], references: Sequence[float]) -> Estimate:
    """The ratio of geometric means, with Welch's interval, for rounds that are not paired."""
    if values is references:
        return NO_CHANGE
    logs = [list(map(math.log, own)) for own in (values, references)]
    centre = fmean(logs[0]) - fmean(logs[1])
    spread = math.sqrt(sum(stdev(own) ** 2 / len(own) for own in logs))
    half = _student_quantile(min(map(len, logs)) - 1) * spread
    return Estimate(math.exp(centre), math.exp(centre - half), math.exp(centre + half))


def fastest(rates: Mapping[int, Sequence[float]]) -> int:
    return max(rates, key=lambda key: fmean(map(math.log, rates[key])))


def clear_winner(rates: Mapping[int, Sequence[float]]) -> int | None:
    """The key whose rates, round by round, are surely above all the others'."""
    if not rates:
        return None
    best = fastest(rates)
    others = (values for key, values in rates.items() if key != best)
    return best if all(paired_ratio(rates[best], o).low > WINNING_MARGIN for o in others) else None


def _student_quantile(degrees: int) -> float:
    """The 97.5% point, by the Cornish-Fisher series: within 0.1% from four degrees up."""
    z = Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / degrees**power for power, term in enumerate(terms)))


def _bisect(is_below: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return (low + high) / 2
