"""The order in which a group's units go: by the error left after refitting its consumers.

This is Optimal Brain Surgeon (Hassibi and Stork, 1993), on whole channels or heads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.compression.calibration.moments import Moments
from toolkit.compression.pruning.groups import Group
from toolkit.compression.pruning.shrink import unit_indices
from toolkit.graph.layers import Floats, Indices

_MAX_LEVELS = 32


@dataclass(frozen=True)
class Level:
    """A group after one more step of removing units."""

    removed: Indices
    kept: Indices
    # The share of its consumers' output variance that is lost, summed over them.
    error: float
    # Each consumer's refitted columns for the units kept.
    matrices: list[Floats]


def units_per_step(group: Group) -> int:
    """Return how many units go at a time, so widths stay multiples of the kernels' blocks."""
    if group.unit > 1:
        return 1
    block = next((size for size in (16, 8, 4) if group.width >= 8 * size), 2)
    return block * max(1, round(group.width / block / _MAX_LEVELS))


class _Surgeon:
    """One consumer's weights and inverse Hessian, kept up to date as units are removed."""

    def __init__(self, matrix: Floats, moments: Moments, size: int) -> None:
        self.matrix, self._size = matrix.astype(np.float64), size
        self._inverse = np.linalg.inv(moments.damped(floor=1e-3))
        self._variance = np.vdot(self.matrix @ moments.covariance, self.matrix) + 1e-30

    def costs(self) -> Floats:
        """Return the error of removing each unit alone."""
        columns = self.matrix.T.reshape(-1, self._size, len(self.matrix))
        products = columns @ columns.transpose(0, 2, 1) / self._variance
        return _costs(_blocks(self._inverse, self._size), products)

    def shortlist(self, units: Indices) -> "_Shortlist":
        own = unit_indices(units, self._size)
        columns = self.matrix[:, own]
        gram = columns.T @ columns / self._variance
        return _Shortlist(self._inverse[np.ix_(own, own)], gram, self._size)

    def remove(self, going: Indices, staying: Indices) -> float:
        out, kept = unit_indices(going, self._size), unit_indices(staying, self._size)
        rows, lost = self._inverse[out], self.matrix[:, out]
        block = np.linalg.inv(rows[:, out])
        coupling = rows[:, kept]
        shares = block @ coupling
        self.matrix = self.matrix.take(kept, axis=1)
        self.matrix -= lost @ shares
        self._inverse = self._inverse.take(kept, axis=0).take(kept, axis=1)
        self._inverse -= coupling.T @ shares
        return float(np.vdot(lost @ block, lost) / self._variance)


@dataclass
class _Shortlist:
    """A surgeon for a few units only, cheap enough to remove them one at a time."""

    inverse: Floats
    gram: Floats
    size: int

    def costs(self, units: Indices) -> Floats:
        return _costs(*(_blocks(side, self.size)[units] for side in (self.inverse, self.gram)))

    def remove(self, unit: int) -> None:
        own = slice(unit * self.size, (unit + 1) * self.size)
        shares = np.linalg.solve(self.inverse[own, own], self.inverse[own])
        half = self.gram[:, own] - shares.T @ self.gram[own, own] / 2
        self.gram -= np.hstack([half, shares.T]) @ np.vstack([shares, half.T])
        self.inverse -= self.inverse[:, own] @ shares


def _blocks(square: Floats, size: int) -> Floats:
    units = len(square) // size
    blocks: Floats = np.einsum("uiuj->uij", square.reshape(units, size, units, size))
    return blocks


def _costs(inverses: Floats, grams: Floats) -> Floats:
    inverted = 1 / inverses if inverses.shape[1] == 1 else np.linalg.inv(inverses)
    costs: Floats = np.einsum("uij,uij->u", inverted, grams)
    return costs


def _cheapest(surgeons: Sequence[_Surgeon], count: int) -> Indices:
    """Choose `count` units to remove, one at a time.

    Of two units that copy each other, either can go at no cost, but not both.
    """
    costs = np.sum([surgeon.costs() for surgeon in surgeons], axis=0)
    units = np.argsort(costs, kind="stable")[: 3 * count if count > 1 else 1]
    if len(units) == count:
        return np.sort(units)
    lists, left = [surgeon.shortlist(units) for surgeon in surgeons], np.arange(len(units))
    for _ in range(count):
        best = int(np.sum([each.costs(left) for each in lists], axis=0).argmin())
        for each in lists:
            each.remove(left[best])
        left = np.delete(left, best)
    return np.sort(np.delete(units, left))


def _next_step(size: int, step: int) -> int:
    # The last few steps are halved, as each is a large share of what is left.
    step = step // 2 if size <= 3 * step and step % 32 == 0 else step
    return size % step or step


def eliminate(
    group: Group, matrices: Sequence[Floats], moments: Sequence[Moments]
) -> Iterator[Level]:
    """Take units away until none is left. The arguments follow `group.consumers`."""
    surgeons = [
        _Surgeon(matrix, own, group.unit * layer.window)
        for layer, matrix, own in zip(group.consumers, matrices, moments, strict=True)
    ]
    step, kept, error = units_per_step(group), np.arange(group.units), 0.0
    while len(kept):
        going = _cheapest(surgeons, _next_step(len(kept), step))
        staying = np.delete(np.arange(len(kept)), going)
        error += sum(surgeon.remove(going, staying) for surgeon in surgeons)
        removed, kept = kept[going], kept[staying]
        yield Level(removed, kept, error, [surgeon.matrix for surgeon in surgeons])
