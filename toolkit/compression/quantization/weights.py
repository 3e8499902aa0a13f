"""Rounding float weights to integers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

# Without VNNI, x86 adds two uint8 x int8 products into 16 bits: 2 * 255 * 64 is the most that fits.
LIMITS = {7: 64, 8: 127}

_BLOCK = 128
_CLIP_SHARES = (1.0, 0.92, 0.84, 0.76, 0.68, 0.6)

Rounded = tuple[NDArray[np.int8], NDArray[np.float32]]
# Weights that have been rounded already, by their initializer, with the outputs first.
RoundedWeights = Mapping[ir.Value, Rounded]


def round_weights(weights: NDArray[np.float32], bits: int, min_scales: ArrayLike = 0.0) -> Rounded:
    """Return symmetric integers and one scale for each output channel, which is the first axis."""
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
    counts = np.nan_to_num(np.abs(excess)).astype(np.intp)
    rounded -= _is_among_smallest(errors * -direction, counts) * direction
    return rounded


def _is_among_smallest(rows: NDArray[np.float32], counts: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Mark the smallest `counts` values in each row. Of equal values, the first ones are taken.

    A stable argsort would do the same, but takes several times as long as sorting the values.
    """
    bounds = np.take_along_axis(np.sort(rows, axis=1), counts, axis=1)
    chosen: NDArray[np.bool_] = rows < bounds
    missing = counts - chosen.sum(axis=1, keepdims=True)
    tied = np.flatnonzero(missing)
    is_equal = rows[tied] == bounds[tied]
    chosen[tied] |= is_equal & (is_equal.cumsum(axis=1) <= missing[tied])
    return chosen


def round_with_gptq(
    matrix: NDArray[Any], covariance: NDArray[Any], bits: int, min_scales: ArrayLike = 0.0
) -> Rounded:
    """Round a column at a time, and let the columns still to come make up for its error.

    This is GPTQ (Frantar and others, 2022), for inputs with this covariance.
    """
    limit = LIMITS[bits]
    scales = np.maximum(_clipping_scales(matrix, covariance.diagonal(), limit), min_scales)
    scales = np.maximum(scales, 1e-12).astype(np.float32)
    # The loop runs backwards, so the strongest inputs go first, with the most left to help them.
    order = np.argsort(covariance.diagonal(), kind="stable")
    factor = np.linalg.cholesky(covariance.take(order, axis=0).take(order, axis=1))
    factor = (factor / factor.diagonal()).astype(np.float32)
    exact = np.ascontiguousarray((matrix / scales[:, None]).T[order], np.float32)
    integers, errors = np.empty(exact.shape, np.int8), np.empty_like(exact)
    for end in range(len(exact), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted = exact[start:end] + factor[end:, start:end].T @ errors[end:]
        near = np.ascontiguousarray(factor[start:end, start:end].T)
        for own in reversed(range(end - start)):
            column = start + own
            value = wanted[own] + near[own, own + 1 :] @ errors[column + 1 : end]
            integers[order[column]] = rounded = np.rint(value).clip(-limit, limit)
            errors[column] = exact[column] - rounded
    return np.ascontiguousarray(integers.T), scales


def _clipping_scales(matrix: NDArray[Any], variances: NDArray[Any], limit: int) -> NDArray[Any]:
    """For each row, return the scale with the least error of clipping plus rounding."""
    sizes, variances = np.abs(matrix, dtype=np.float32), variances.astype(np.float32)
    peaks = np.float32(_CLIP_SHARES)[:, None] * sizes.max(axis=1)  # type: ignore[arg-type,index]
    errors = [
        np.maximum(sizes - peak[:, None], 0) ** 2 @ variances
        + (peak / limit) ** 2 / 12 * variances.sum()
        for peak in peaks
    ]
    best: NDArray[Any] = np.choose(np.argmin(errors, axis=0), peaks) / limit
    return best
