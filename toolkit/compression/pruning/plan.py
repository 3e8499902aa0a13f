"""Planning the cuts: a ratio is shared among the groups by error for each unit of time saved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import AliasChoices, Field

from toolkit.bundle import Record
from toolkit.errors import InputError


@dataclass(frozen=True)
class Cut:
    """What stays of a group."""

    units: tuple[int, ...]
    # Where nothing does: the mean output of its one consumer, which takes that layer's place.
    mean: tuple[float, ...] = ()


@dataclass(frozen=True)
class Cost:
    """A cost that shrinks in step with each of `groups`, and vanishes with any of `needs`."""

    flops: float
    time: float
    groups: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()


class Curve(Record):
    """How the model's error grows as one group shrinks."""

    group: str
    # Its units, those that go first at the front.
    order: tuple[int, ...]
    # The sizes that it can have, from whole downwards, and at each the error in the model's
    # outputs as a share of their variance. Stored analyses may have the field's older name.
    sizes: tuple[int, ...]
    errors: tuple[float, ...] = Field(validation_alias=AliasChoices("errors", "harms"))
    mean: tuple[float, ...]


class PruningAnalysis(Record):
    """The result of the sensitivity analysis, from which the cuts for any ratio follow."""

    curves: tuple[Curve, ...]
    terms: tuple[Cost, ...]

    @property
    def max_ratio(self) -> float:
        smallest = {curve.group: curve.sizes[-1] / curve.sizes[0] for curve in self.curves}
        return 1 - _total_cost(self.terms, smallest)[0] / _total_cost(self.terms, {})[0]

    def cuts(self, ratio: float) -> dict[str, Cut]:
        cuts = {}
        for curve, level in zip(self.curves, self._levels(ratio), strict=True):
            if level:
                kept = sorted(curve.order[len(curve.order) - curve.sizes[level] :])
                cuts[curve.group] = Cut(tuple(kept), () if kept else curve.mean)
        return cuts

    def estimated_error(self, ratio: float) -> float:
        """Return the error at this ratio, as a share of the variance of the model's outputs."""
        levels = zip(self.curves, self._levels(ratio), strict=True)
        return sum(curve.errors[level] for curve, level in levels)

    def _levels(self, ratio: float) -> list[int]:
        """Choose an index into each curve's sizes, taking the cheapest cut each time."""
        if ratio > self.max_ratio:
            raise InputError(
                f"At most {math.floor(100 * self.max_ratio)}% of this model can be pruned.",
                "Lower --prune.",
            )
        levels, shares = [0] * len(self.curves), {curve.group: 1.0 for curve in self.curves}
        own_terms = [[t for t in self.terms if c.group in t.groups + t.needs] for c in self.curves]
        whole = _total_cost(self.terms, {})[0]
        while (excess := _total_cost(self.terms, shares)[0] - (1 - ratio) * whole) > 1e-9 * whole:
            # What a cut saves beyond the ratio earns it nothing.
            _, level, index = min(
                (price * max(flops / excess, 1), level, index)
                for index, curve in enumerate(self.curves)
                for price, flops, level in _possible_cuts(
                    curve, levels[index], own_terms[index], shares
                )
            )
            curve, levels[index] = self.curves[index], level
            shares[curve.group] = curve.sizes[level] / curve.sizes[0]
        return levels


def _possible_cuts(
    curve: Curve, now: int, terms: Sequence[Cost], shares: Mapping[str, float]
) -> Iterator[tuple[float, float, int]]:
    """For each smaller size, yield the error per time saved, the operations saved and its level."""
    # While any of the group is left, its cost is as good as linear in its size.
    before, almost, gone = (
        _total_cost(terms, {**shares, curve.group: share})
        for share in (shares[curve.group], 1e-12, 0)
    )
    for level in range(now + 1, len(curve.sizes)):
        part, end = (
            1 - curve.sizes[level] / curve.sizes[now],
            almost if curve.sizes[level] else gone,
        )
        flops, time = (part * (before[side] - end[side]) for side in (0, 1))
        yield (curve.errors[level] - curve.errors[now]) / (time + 1e-9), flops, level


def _total_cost(terms: Sequence[Cost], shares: Mapping[str, float]) -> tuple[float, float]:
    flops = time = 0.0
    for term in terms:
        if all(shares.get(name, 1) for name in term.needs):
            share = math.prod(shares.get(name, 1) for name in term.groups)
            flops, time = flops + share * term.flops, time + share * term.time
    return flops, time
