"""Speed-ups whose intervals allow for the noise that was seen, so that none is claimed from it."""

from collections.abc import Mapping, Sequence
from statistics import median

from toolkit.benchmark.rounds import Candidate, Measurement
from toolkit.results.noise import Noise
from toolkit.results.statistics import NO_CHANGE, WINNING_MARGIN, Estimate, fastest, paired_ratio


def speedup_over(measurement: Measurement, reference: Measurement, noise: Noise) -> Estimate:
    """Estimate how many times faster a candidate is than another from the same rounds."""
    if measurement is reference:
        return NO_CHANGE
    ratio = paired_ratio(measurement.rates, reference.rates)
    ratio = widen_for_stalls(noise, ratio, [measurement], [reference])
    return widen_for_noise(noise, ratio, measurement.candidate, reference.candidate)


def winner_among(measurements: Mapping[int, Measurement], noise: Noise) -> int | None:
    """Return the key of the candidate that is surely faster than all the others, if one is."""
    if not measurements:
        return None
    best = fastest({key: own.rates for key, own in measurements.items()})
    others = (own for key, own in measurements.items() if key != best)
    leads = (speedup_over(measurements[best], other, noise) for other in others)
    return best if all(lead.low > WINNING_MARGIN for lead in leads) else None


def widen_for_stalls(
    noise: Noise, ratio: Estimate, above: Sequence[Measurement], below: Sequence[Measurement]
) -> Estimate:
    """On a busy machine, widen a ratio of two speeds to include that of their median calls.

    Load stalls a few calls for long, and more often in a model whose threads wait for each other.
    A copy of the reference stalls as the reference does, so it cannot show this.
    """
    if not noise.is_busy:
        return ratio
    typical = _median_speed(above) / _median_speed(below)
    low, high = typical / WINNING_MARGIN, typical * WINNING_MARGIN
    return Estimate(ratio.value, min(ratio.low, low), max(ratio.high, high))


def _median_speed(repeats: Sequence[Measurement]) -> float:
    """Return one candidate's items a second, if each of its calls took the median time."""
    candidate = repeats[0].candidate
    seconds = median(latency for own in repeats for latency in own.latencies)
    return candidate.batch * candidate.layout.instances / seconds


def widen_for_noise(noise: Noise, ratio: Estimate, one: Candidate, other: Candidate) -> Estimate:
    """Widen the ratio of two interleaved candidates by what the control and the load explain."""
    low, high = ratio.low, ratio.high
    if control := noise.control:
        low = min(low / control.deviation, ratio.value / control.largest_deviation)
        high = max(high * control.deviation, ratio.value * control.largest_deviation)
    # Load slows one runtime more than another, which a copy of the reference cannot show.
    if one.backend.name != other.backend.name:
        low, high = low / noise.possible_slowdown(), high * noise.possible_slowdown()
    # Under load, fewer threads can beat more by any factor, and lose on the idle machine.
    is_distorted = noise.is_busy and one.layout.shape != other.layout.shape
    if is_distorted or one.is_identical_to(other):
        low, high = min(low, 1.0), max(high, 1.0)
    return Estimate(ratio.value, low, high)
