"""Rounding float weights to integers."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Without VNNI, x86 adds two uint8 x int8 products into 16 bits: 2 * 255 * 64 is the most that fits.
LIMITS = {7: 64, 8: 127}


def round_weights(
    weights: NDArray[np.float32], bits: int, min_scales: ArrayLike = 0.0
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Symmetric integers and one scale for each output channel, which is the first axis."""
    limit = LIMITS[bits]
    rows = np.ascontiguousarray(weights).reshape(len(weights), -1)
    scales = np.maximum(np.abs(rows).max(axis=1) / limit, np.maximum(min_scales, 1e-12))
    scales = scales.astype(np.float32)
    window = int(np.prod(weights.shape[2:]))
    groups = (rows / scales[:, None]).reshape(-1, window if window > 1 else rows.shape[1])
    integers = np.clip(_round_keeping_sums(groups), -limit, limit)
    return integers.astype(np.int8).reshape(weights.shape), scales


def _round_keeping_sums(groups: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round so that the errors in each row cancel, by flipping the closest calls.

    The inputs under one window, or after one ReLU, rise and fall together, so errors of one sign
    would add up to a shift in the output.
    """
    rounded = np.rint(groups)
    errors = rounded - groups
    excess = np.rint(errors.sum(axis=1, keepdims=True))
    direction = np.sign(excess)
    closest_first = np.argsort(-errors * direction, axis=1, kind="stable")
    flips = np.zeros_like(rounded)
    chosen = np.arange(groups.shape[1]) < np.abs(excess)
    np.put_along_axis(flips, closest_first, chosen * direction, axis=1)
    rounded -= flips
    return rounded
