"""Means and variances that are gathered a block of rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Moments:
    """For each entry of a row: how many finite values it had, their mean and their spread."""

    rows: int = 0
    count: Any = 0
    mean: Any = 0.0
    # The sum of the squared distances from the mean.
    squares: Any = 0.0

    def adding(self, rows: NDArray[Any]) -> "Moments":
        """Take in more rows, by the pairwise update of Chan, Golub and LeVeque."""
        is_finite = np.isfinite(rows)
        count = is_finite.sum(axis=0)
        mean = np.where(is_finite, rows, 0).sum(axis=0) / np.maximum(count, 1)
        squares = (np.where(is_finite, rows - mean, 0) ** 2).sum(axis=0)
        total, shift = self.count + count, mean - self.mean
        weight = count / np.maximum(total, 1)
        squares += self.squares + shift**2 * self.count * weight
        return Moments(self.rows + len(rows), total, self.mean + shift * weight, squares)

    def variance(self, ddof: int = 0) -> Any:
        """Return the variances, masked where there are too few values."""
        return self.squares / np.ma.masked_less_equal(self.count - ddof, 0)

    def pooled_variance(self, entries: Sequence[int]) -> float:
        """Return the variance of all the values of these entries together."""
        count, mean = self.count[entries], self.mean[entries]
        total = max(count.sum(), 1)
        between = count @ (mean - count @ mean / total) ** 2
        return float((self.squares[entries].sum() + between) / total)
