"""Sharing a pruning ratio among the groups, by error for each unit of time saved."""

import math
from collections.abc import Iterator, Mapping, Sequence

from toolkit.bundle import Record
from toolkit.compression.costs import Term
from toolkit.compression.pruning.shrink import Cut
from toolkit.errors import InputError


class Curve(Record):
    group: str
    # Its units, those that go first at the front.
    order: tuple[int, ...]
    # The sizes that it can have, from whole downwards, and at each the error in the model's
    # answers as a share of their variance.
    sizes: tuple[int, ...]
    harms: tuple[float, ...]
    mean: tuple[float, ...]


class Survey(Record):
    curves: tuple[Curve, ...]
    terms: tuple[Term, ...]

    @property
    def max_ratio(self) -> float:
        smallest = {curve.group: curve.sizes[-1] / curve.sizes[0] for curve in self.curves}
        return 1 - _cost(self.terms, smallest)[0] / _cost(self.terms, {})[0]

    def cuts(self, ratio: float) -> dict[str, Cut]:
        cuts = {}
        for curve, level in zip(self.curves, self._levels(ratio), strict=True):
            if level:
                kept = sorted(curve.order[len(curve.order) - curve.sizes[level] :])
                cuts[curve.group] = Cut(tuple(kept), () if kept else curve.mean)
        return cuts

    def harm(self, ratio: float) -> float:
        """The error expected at this ratio, as a share of the variance of the model's answers."""
        levels = zip(self.curves, self._levels(ratio), strict=True)
        return sum(curve.harms[level] for curve, level in levels)

    def _levels(self, ratio: float) -> list[int]:
        if ratio > self.max_ratio:
            raise InputError(
                f"At most {math.floor(100 * self.max_ratio)}% of this model can be pruned.",
                "Lower --prune.",
            )
        levels, shares = [0] * len(self.curves), {curve.group: 1.0 for curve in self.curves}
        own_terms = [[t for t in self.terms if c.group in t.groups + t.needs] for c in self.curves]
        whole = _cost(self.terms, {})[0]
        while (excess := _cost(self.terms, shares)[0] - (1 - ratio) * whole) > 1e-9 * whole:
            # What a cut saves beyond the ratio earns it nothing.
            _, level, index = min(
                (price * max(flops / excess, 1), level, index)
                for index, curve in enumerate(self.curves)
                for price, flops, level in _moves(curve, levels[index], own_terms[index], shares)
            )
            curve, levels[index] = self.curves[index], level
            shares[curve.group] = curve.sizes[level] / curve.sizes[0]
        return levels


def _moves(
    curve: Curve, now: int, terms: Sequence[Term], shares: Mapping[str, float]
) -> Iterator[tuple[float, float, int]]:
    """For each smaller size: the error per time saved, the operations saved, and its level."""
    # While any of the group is left, its cost is as good as linear in its size.
    before, almost, gone = (
        _cost(terms, {**shares, curve.group: share}) for share in (shares[curve.group], 1e-12, 0)
    )
    for level in range(now + 1, len(curve.sizes)):
        part, end = (
            1 - curve.sizes[level] / curve.sizes[now],
            almost if curve.sizes[level] else gone,
        )
        flops, time = (part * (before[side] - end[side]) for side in (0, 1))
        yield (curve.harms[level] - curve.harms[now]) / (time + 1e-9), flops, level


def _cost(terms: Sequence[Term], shares: Mapping[str, float]) -> tuple[float, float]:
    flops = time = 0.0
    for term in terms:
        if all(shares.get(name, 1) for name in term.needs):
            share = math.prod(shares.get(name, 1) for name in term.groups)
            flops, time = flops + share * term.flops, time + share * term.time
    return flops, time
