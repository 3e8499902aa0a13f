"""The sums that least squares needs, gathered from rows that stream past."""

import numpy as np

from toolkit.errors import InputError
from toolkit.graph.layers import Floats

_BLOCK_ROWS = 2048


class Moments:
    """The means and covariances of a layer's input rows, and of the outputs wanted of it."""

    def __init__(self) -> None:
        self.rows = 0
        self._waiting: list[tuple[Floats, Floats]] = []

    def add(self, inputs: Floats, targets: Floats | None = None) -> None:
        self._waiting.append((inputs, inputs[:, :0] if targets is None else targets))
        if sum(len(rows) for rows, _ in self._waiting) >= _BLOCK_ROWS:
            self._flush()

    def _flush(self) -> None:
        x, y = (np.concatenate(side) for side in zip(*self._waiting, strict=True))
        self._waiting = []
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            raise InputError(
                "The calibration data makes a tensor infinite or NaN.",
                "Check the data and its preprocessing.",
            )
        if not self.rows:
            # Sums about a rough mean keep their precision in float32.
            self.mean, self.target_mean = x.mean(axis=0), y.mean(axis=0)
            self._x, self._y = np.zeros(x.shape[1]), np.zeros(y.shape[1])
            self._xx, self._xy = (np.zeros((x.shape[1], z.shape[1]), np.float32) for z in (x, y))
        for rows, mean, total in ((x, self.mean, self._x), (y, self.target_mean, self._y)):
            rows -= mean
            total += rows.sum(axis=0)
        self._xx += x.T @ x
        self._xy += x.T @ y
        self.rows += len(x)

    def finish(self) -> "Moments":
        if self._waiting:
            self._flush()
        x, y = self._x / self.rows, self._y / self.rows
        self.covariance: Floats = self._xx / self.rows - np.outer(x, x)
        self.cross: Floats = self._xy / self.rows - np.outer(x, y)
        self.mean, self.target_mean = self.mean + x, self.target_mean + y
        del self._xx, self._xy
        return self

    def damped(self, floor: float = 1e-4) -> Floats:
        """Return the covariance with a ridge term, which is larger the fewer rows there are."""
        variances = np.maximum(self.covariance.diagonal(), 0)
        typical = 0.1 * np.median(variances) + 1e-4 * variances.mean() + 1e-20
        damped = self.covariance.copy()
        ridge = floor + 0.3 * (len(variances) / self.rows) ** 2
        damped[np.diag_indices_from(damped)] += ridge * (variances + typical)
        return damped

    def refitted(self, matrix: Floats) -> Floats:
        """Return the least-squares weights, which stay near `matrix` where the data say little."""
        unexplained = self.cross - self.covariance @ matrix.T
        return matrix + np.linalg.solve(self.damped(), unexplained).T

    def offsets_for(self, matrix: Floats) -> Floats:
        offsets: Floats = self.target_mean - matrix @ self.mean
        return offsets
